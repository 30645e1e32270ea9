"""The guard."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import pandas as pd
from torch import nn

from dfc.data.pixels.preprocessing import Preprocessing, shows_whole
from dfc.errors import DfcError
from dfc.features.encoder import ClassifierEncoder, Device, DomainEncoder, Encoders, choose_device
from dfc.guard import from_images, storage
from dfc.guard.calibrating import calibrated
from dfc.guard.discovering import discover
from dfc.guard.evaluating import trial_of, usable_rates
from dfc.guard.fitting import PARTS, Plan
from dfc.guard.from_arrays import fit_on_arrays
from dfc.guard.monitor import Monitor
from dfc.guard.parts import deal
from dfc.guard.report_card import report_card
from dfc.guard.scoring import is_one_input, judge_inputs
from dfc.guard.speeds import at_speed, speed_named
from dfc.guard.state import GuardState
from dfc.guard.timing import speed_line
from dfc.guard.updating import updated
from dfc.guard.verdicts import Verdict
from dfc.networks import dinov2
from dfc.networks.classifier import ForeignClassifier, as_classifier
from dfc.ood.conformal import images_needed
from dfc.runs.weights import resolve_network

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Guard:
    """Says of each image whether it is of a known class, of an unknown one, or of the wrong kind altogether.

    Images from the source that it was calibrated on raise an alarm at no more than `false_alarm_rate`, on average.
    """

    def __init__(self, contents: GuardState) -> None:
        """Use `fit`, `fit_features` or `load`."""
        self._contents = contents
        contents.judge.cpu()

    @property
    def classes(self) -> list[str]:
        """The labels that it can give; none for a domain filter alone."""
        return list(self._contents.classes)

    @property
    def false_alarm_rate(self) -> float:
        """The rate that it scores at unless told another."""
        return self._contents.false_alarm_rate

    @property
    def calibration_images(self) -> int:
        """How many distinct scenes its promise rests on."""
        return len(self._contents.judge.calibration)

    @property
    def report_card(self) -> str:
        """Its accuracy, its false-alarm rate, a forecast of what it will catch, and its speed, measured now."""
        return "\n".join([*report_card(self._contents), *speed_line(self._contents)])

    @classmethod
    def fit(
        cls,
        images: str | Path,
        *,
        false_alarm_rate: float = 0.05,
        seed: int = 0,
        image_root: str | Path | None = None,
        group_column: str | None = None,
        group_pattern: str | None = None,
        group_near_duplicates: bool = True,
        whole_images: bool | None = None,
        filter_model: str = dinov2.NAME,
        filter_weights: str | None = None,
        filter_image_size: int | None = None,
        thumbnails: bool = False,
        classifier: nn.Module | None = None,
        unseen: str | Path | None = None,
        classes: Sequence[str] | None = None,
        image_size: int = 224,
        crop_fraction: float | None = None,
        mean: Sequence[float] = _IMAGENET_MEAN,
        std: Sequence[float] = _IMAGENET_STD,
        device: Device = None,
        per_class: bool = False,
        speed: str = "exact",
    ) -> Self:
        """Fit on a flat folder, or on labelled images in any form that `--data.path` takes.

        Networks see `whole_images`, squashed, unless all are square; false crops the centre, as `crop_fraction` does.
        To guard your own `classifier`, which maps normalised images to logits, give its `image_size`, `mean` and
        `std`, and its `classes` in the order of its outputs. If it was trained on `images`, the promise needs
        `unseen`: images of the same classes that it never trained on. With `per_class`, the rate also holds for each
        class that has enough images, and fewer unknown ones are caught. The `speed` is `exact`, `balanced` or `fast`;
        it sets `filter_image_size` unless you do.
        """
        images_needed(false_alarm_rate)
        pace = speed_named(speed)
        if image_size < 1 or not 0 < (1 if crop_fraction is None else crop_fraction) <= 1:
            raise DfcError("`image_size` must be at least 1, and `crop_fraction` above 0 and at most 1.")
        chosen = choose_device(device, classifier)
        name, weights = resolve_network(str(filter_model), filter_weights, named=filter_model != dinov2.NAME)

        reading: dict[str, Any] = {
            "image_root": image_root,
            "group_column": group_column,
            "group_pattern": group_pattern,
        }
        trained_on, held_back = from_images.read_images(images, grouped=group_near_duplicates, **reading), None
        if unseen is not None:
            held_back = from_images.read_images(unseen, grouped=group_near_duplicates, **reading)
            held_back = from_images.never_trained_on(held_back, trained_on, grouped=group_near_duplicates)
        parts = deal(trained_on, held_back, false_alarm_rate, seed)

        whole, own = shows_whole(trained_on.images.sizes, whole_images), None
        if classifier is not None:
            network = as_classifier(classifier)
            if isinstance(network, ForeignClassifier):
                network = ForeignClassifier(classifier, mean, std)
            is_squashed = whole and crop_fraction is None
            view = Preprocessing(image_size, "squash" if is_squashed else "crop", crop_fraction or 1.0)
            own = ClassifierEncoder(network, view)
        size = pace.image_size if filter_image_size is None else filter_image_size
        domain = at_speed(DomainEncoder.pretrained(name, size, weights, whole=whole), pace, is_alone=own is None)
        dealt = PARTS if unseen is None else PARTS[1:]
        plan = Plan(
            classes=[],
            rate=false_alarm_rate,
            has_classifier=own is not None,
            thumbnails=thumbnails,
            keeps_labels=True,
            per_class=per_class,
            dealt=dealt,
        )
        return cls(from_images.fit_on_images(parts, Encoders(domain=domain, classifier=own), classes, plan, chosen))

    @classmethod
    def fit_features(
        cls,
        features: Any,
        labels: Any = None,
        *,
        false_alarm_rate: float = 0.05,
        seed: int = 0,
        groups: Any = None,
        per_class: bool = False,
    ) -> Self:
        """Fit on a NumPy or torch array [images, width] from any network. The guard is then called on such arrays.

        `labels` are names or numbers, and come back as text; without them it is a domain filter. Rows of one of the
        `groups`, such as a patient, count once. The network must not have been trained on these images.

            guard = Guard.fit_features(embeddings, labels)
            alarms = [verdict.is_alarm for verdict in guard(new_embeddings)]
        """
        return cls(fit_on_arrays(features, labels, groups, false_alarm_rate, seed, per_class))

    @classmethod
    def load(cls, path: str | Path, *, classifier: nn.Module | None = None, device: Device = None) -> Self:
        """`path` is a guard's folder, or a run's. A guard fitted around your own `classifier` needs it again."""
        return cls(storage.load(Path(path).expanduser(), classifier, device))

    def save(self, path: str | Path) -> None:
        """Write it into a folder, in the place of any guard there."""
        storage.save(self._contents, Path(path).expanduser())

    def __call__(self, images: Any, *, false_alarm_rate: float | None = None) -> Any:
        """A Verdict for one path, PIL image, array or row of features; a list of them for a folder or a batch."""
        verdicts = list(self.stream(images, false_alarm_rate=false_alarm_rate))
        return verdicts[0] if is_one_input(self._contents, images) else verdicts

    def stream(self, images: Any, *, false_alarm_rate: float | None = None) -> Iterator[Verdict]:
        """Verdicts in order, for any number of images, in bounded memory."""
        return (one.verdict for one in judge_inputs(self._contents, images, self._contents.rate(false_alarm_rate)))

    def monitor(self, *, false_alarm_rate: float | None = None) -> Monitor:
        """Something to call in the guard's place, which also watches the images for drift.

        monitor = guard.monitor()
        for frame in camera:
            verdict = monitor(frame)
            if monitor.drift_at is not None:
                print(monitor.summary)
        """
        return Monitor(self._contents, false_alarm_rate)

    def discover(self, images: Any, *, false_discovery_rate: float = 0.1) -> pd.DataFrame:
        """Judge a batch together, and group its new images into candidate classes. Gives the rows of discover.csv.

        On average, at most `false_discovery_rate` of the images found are of known classes.
        """
        return discover(self._contents, images, false_discovery_rate).table()

    def update(
        self,
        images: Any,
        labels: Any = None,
        *,
        groups: Any = None,
        image_root: str | Path | None = None,
        group_column: str | None = None,
        group_pattern: str | None = None,
    ) -> Self:
        """A copy that has also learnt these classes or examples, with neither training nor the old images.

        `images` are labelled, in any form that `fit` takes, or are rows of features with their `labels` and `groups`.
        """
        reading = {"image_root": image_root, "group_column": group_column, "group_pattern": group_pattern}
        return type(self)(updated(self._contents, images, labels, groups, **reading))

    def calibrate(self, images: Any, *, false_alarm_rate: float | None = None) -> Self:
        """A copy whose promise holds for the source of `images`, which must all be of known classes."""
        rate = self.false_alarm_rate if false_alarm_rate is None else false_alarm_rate
        return type(self)(calibrated(self._contents, images, rate))

    def evaluate(self, images: Any = None, labels: Any = None) -> pd.DataFrame:
        """Accuracy, false alarms and catches in percent, for each class and at several rates.

        `images` are labelled, in any form that `fit` takes, or are rows of features with their `labels`. Classes that
        the guard does not know count as unknown. With no images, this is the forecast behind the report card.
        """
        return trial_of(self._contents, images, labels).table(usable_rates(self._contents))

    def export(self, path: str | Path, *, false_alarm_rate: float | None = None) -> None:
        """Write one ONNX graph, preprocessing included, which `ExportedGuard` scores without torch."""
        from dfc.guard.export import export_onnx

        export_onnx(self._contents, Path(path).expanduser(), self._contents.rate(false_alarm_rate))
