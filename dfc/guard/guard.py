"""The guard."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from dfc.data.pixels.preprocessing import Preprocessing
from dfc.guard import inputs, storage
from dfc.guard.contents import Contents
from dfc.guard.networks import Device, choose_device
from dfc.guard.scoring import judge_images
from dfc.guard.verdicts import Verdict
from dfc.networks import dinov2
from dfc.networks.classifier import Classifier, ForeignClassifier, as_classifier
from dfc.ood.conformal import check_enough

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Guard:
    """Says of each image whether it is of a known class, of an unknown one, or of the wrong kind altogether.

    Images from the source that it was calibrated on raise an alarm at no more than `false_alarm_rate`, on average.
    """

    def __init__(self, contents: Contents) -> None:
        """Use `fit` or `load`."""
        self._contents = contents
        contents.judge.cpu()

    @property
    def classes(self) -> list[str]:
        return list(self._contents.classes)

    @property
    def false_alarm_rate(self) -> float:
        return self._contents.false_alarm_rate

    @property
    def calibration_images(self) -> int:
        return len(self._contents.judge.calibration)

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
        filter_model: str = dinov2.NAME,
        filter_weights: str | None = None,
        filter_image_size: int = 224,
        thumbnails: bool = False,
        classifier: nn.Module | None = None,
        unseen: str | Path | None = None,
        classes: Sequence[str] | None = None,
        image_size: int = 224,
        crop_fraction: float = 1.0,
        mean: Sequence[float] = _IMAGENET_MEAN,
        std: Sequence[float] = _IMAGENET_STD,
        device: Device = None,
    ) -> Self:
        """Fit on a flat folder, or on labelled images in any form that `--data.path` takes.

        To guard your own `classifier`, which maps normalised images to logits, give its `image_size`,
        `crop_fraction`, `mean` and `std`, and its `classes` if their order is not alphabetical. If it was trained on
        `images`, the promise needs `unseen`: images of the same classes that it never trained on.
        """
        from dfc.features.domain_encoder import DomainEncoder
        from dfc.guard.fitting import fit_contents, read_parts

        encoder = DomainEncoder(filter_model, filter_image_size, filter_weights)
        reading = {"image_root": image_root, "group_column": group_column, "group_pattern": group_pattern}
        parts = read_parts(images, unseen, false_alarm_rate, seed, **reading)
        own: tuple[Classifier, Preprocessing] | None = None
        if classifier is not None:
            network = as_classifier(classifier)
            if isinstance(network, ForeignClassifier):
                network = ForeignClassifier(classifier, mean, std)
            own = (network, Preprocessing(image_size, "crop", crop_fraction))
        chosen = choose_device(device, classifier)
        return cls(
            fit_contents(parts, encoder, own, classes, rate=false_alarm_rate, thumbnails=thumbnails, device=chosen)
        )

    @classmethod
    def load(cls, path: str | Path, *, classifier: nn.Module | None = None, device: Device = None) -> Self:
        """`path` is a guard's folder, or a run's. A guard fitted around your own `classifier` needs it again."""
        return cls(storage.load(Path(path).expanduser(), classifier, device))

    def save(self, path: str | Path) -> None:
        storage.save(self._contents, Path(path).expanduser())

    def __call__(self, images: inputs.Input, *, false_alarm_rate: float | None = None) -> Any:
        """A Verdict for one path, PIL image or array; a list of them for a folder, a batch or an iterable."""
        verdicts = list(self.stream(images, false_alarm_rate=false_alarm_rate))
        return verdicts[0] if inputs.is_single(images) else verdicts

    def stream(self, images: inputs.Input, *, false_alarm_rate: float | None = None) -> Iterator[Verdict]:
        """Verdicts in order, for any number of images, in bounded memory."""
        return (verdict for verdict, _ in judge_images(self._contents, images, self._contents.rate(false_alarm_rate)))

    def calibrate(self, images: inputs.Input, *, false_alarm_rate: float | None = None) -> Self:
        """A copy whose promise holds for the source of `images`, which must all be of known classes."""
        rate = self.false_alarm_rate if false_alarm_rate is None else false_alarm_rate
        scores = [
            verdict.score for verdict, _ in judge_images(self._contents, images, rate) if verdict.score is not None
        ]
        check_enough(len(scores), rate)
        judge = copy.deepcopy(self._contents.judge)
        judge.calibration = torch.tensor(scores, dtype=torch.float64)
        return type(self)(replace(self._contents, judge=judge, false_alarm_rate=rate))

    def export(self, path: str | Path, *, false_alarm_rate: float | None = None) -> None:
        """Write one ONNX graph, preprocessing included."""
        from dfc.guard.export import export_onnx

        export_onnx(self._contents, Path(path).expanduser(), self._contents.rate(false_alarm_rate))
