"""The guard, as users and the command line call it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

import pandas as pd
from torch import nn

from dfc.common.files import check_exists
from dfc.data.pixels.changes import TOLERANCES
from dfc.data.pixels.preprocessing import shows_whole
from dfc.errors import DfcError
from dfc.features.encoder import Device, DomainEncoder, Encoders, choose_device
from dfc.guard import storage
from dfc.guard.accepting import Acceptance, check_max_error
from dfc.guard.calibrate import calibrate
from dfc.guard.discover import discover
from dfc.guard.evaluate import evaluate, summary, usable_rates
from dfc.guard.fit import FitOptions, check_size, fit_prepared, prepare_for_fit, read_images
from dfc.guard.inputs import Encoded, read_any, read_labelled, read_rejected
from dfc.guard.junk import JunkChoice, check_choice
from dfc.guard.monitor import Monitor
from dfc.guard.own_classifier import encoder_around
from dfc.guard.report_card import report_card, with_cautions
from dfc.guard.score import is_one_input, judge_batches
from dfc.guard.speeds import at_speed, speed_line, speed_named
from dfc.guard.state import GuardState
from dfc.guard.tolerance import tolerances_named
from dfc.guard.tuning import LARGEST_TUNED_SIZE, Untuned, check_tunable, fit_tuned
from dfc.guard.update import update, with_todays_blank_rule
from dfc.guard.verdicts import Verdict
from dfc.networks import dinov2
from dfc.ood.conformal import images_needed
from dfc.prepare.mapping import chosen_mapping
from dfc.runs.weights import is_checkpoint, resolve_network

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Guard:
    """Says of each image whether it is of a known class, of an unknown one, or of the wrong kind altogether.

    Images from the source that it was calibrated on raise an alarm at no more than `false_alarm_rate`, on average.
    Make one with `fit`, `fit_features` or `load`. No method changes a guard: `update` and `calibrate` give a new one.

    Example:
        guard = Guard.fit("my_images")
        if guard("frame.jpg").is_alarm:
            print("Have a look at this one.")
    """

    def __init__(self, state: GuardState, versions: storage.Versions | None = None) -> None:
        """Use `fit`, `fit_features` or `load`."""
        self.state = state  # internal, but the review pages read it
        self._versions = {} if versions is None else versions  # shared with the guards that derive from this one

    @property
    def classes(self) -> list[str]:
        """The labels that it can give; none for a domain filter alone."""
        return list(self.state.classes)

    @property
    def false_alarm_rate(self) -> float:
        """The rate that it scores at unless told another."""
        return self.state.false_alarm_rate

    @property
    def calibration_images(self) -> int:
        """How many distinct scenes its promise rests on."""
        return len(self.state.scorer.calibration)

    @property
    def report_card(self) -> str:
        """Its accuracy, its false-alarm rate, a forecast of what it will catch, and its speed, measured now."""
        return "\n".join([*report_card(self.state), *speed_line(self.state)])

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
        bands: Sequence[int] | None = None,
        value_range: Sequence[float] | None = None,
        filter_model: str = dinov2.NAME,
        filter_weights: str | None = None,
        filter_image_size: int | None = None,
        thumbnails: bool = False,
        classifier: nn.Module | None = None,
        unseen: str | Path | None = None,
        images_are_unseen: bool = False,
        classes: Sequence[str] | None = None,
        image_size: int = 224,
        crop_fraction: float | None = None,
        mean: Sequence[float] = _IMAGENET_MEAN,
        std: Sequence[float] = _IMAGENET_STD,
        device: Device = None,
        per_class: bool = False,
        speed: str = "exact",
        tune: bool = False,
        junk: JunkChoice = "alarm",
        tolerate: str | Collection[str] | None = TOLERANCES,
    ) -> Self:
        """Fit a guard on images, with no examples of what it should reject. Nothing is trained unless you `tune`.

        Blank frames, foreign images and doubtful labels are listed, and are not learnt.

        Args:
            images: A folder for each class, a table, an image list or an .npz. A flat folder gives a domain filter.
            false_alarm_rate: The share of known images that may raise an alarm.
            seed: Chooses which images calibrate.
            image_root: Where the paths in a table or list start. By default that file's folder.
            group_column: The table's column that names the patient, slide or scene, whose images count once.
            group_pattern: The same, as a regular expression on each image's path.
            group_near_duplicates: Find related images, such as frames of one part, and count each set once.
            whole_images: Squash the whole image rather than crop its centre. By default, unless all are square.
            bands: The red, green and blue bands of multi-band images, counted from 1; or one band for grey.
            value_range: The pixel values that are black and white. By default the images' own, unless they are 8-bit.
            filter_model: The frozen network: any timm or Hugging Face image model, or a finished run.
            filter_weights: A local weights file for it.
            filter_image_size: Its input side in pixels. By default the speed's, but at most 168 if you `tune`.
            thumbnails: Store small copies of the training images, for review pages on other machines.
            classifier: Your own network, which maps normalised images to logits. The labels stay its own.
            unseen: Images of the same classes that the networks were never trained on. They calibrate the guard.
            images_are_unseen: State that the networks were never trained on `images`, in place of giving `unseen`.
            classes: The class names, in the order of the classifier's outputs.
            image_size: The classifier's input side in pixels.
            crop_fraction: The share of the shorter side that the classifier's central crop keeps.
            mean: The classifier's normalisation, for values from 0 to 1.
            std: The standard deviations of that normalisation.
            device: Where the networks run. By default the classifier's device, or else a GPU if there is one.
            per_class: Hold the rate for each class that has enough images. Fewer unknown images are caught.
            speed: `exact`, `balanced` or `fast`. The faster ones catch less, and need the extra `onnx`.
            tune: First adapt the network to the classes, with the method `lora`. That takes minutes on a CPU, and
                scoring costs no more afterwards. If validation shows harm, the frozen network is kept.
            junk: What becomes of blank frames and plainly foreign images. As an `alarm` they count towards the rate.
                `drop` says that they are no part of the source, and `genuine` that they are ordinary images. Blank
                frames stay alarms even then, unless they are too many for the rate.
            tolerate: The small changes that should raise no alarm: any of `light`, `blur`, `compression`, `noise` and
                `zoom`, or `none`. Leave out a change that is itself the defect that you look for.

        Returns:
            The calibrated guard.

        Raises:
            DfcError: If there are too few scenes for the rate, if junk would use the rate up, or if a trained network
                comes with neither `unseen` nor `images_are_unseen`.

        Example:
            Guard.fit("my_images", false_alarm_rate=0.02).save("my_guard")
        """
        images_needed(false_alarm_rate)
        check_choice(junk)
        tolerates = tolerances_named(tolerate)
        pace, chosen = speed_named(speed), choose_device(device, classifier)
        name, weights = resolve_network(str(filter_model), filter_weights, named=filter_model != dinov2.NAME)
        is_trained = is_checkpoint(weights)
        if (classifier is not None or is_trained) and unseen is None and not images_are_unseen:
            raise DfcError(
                "A network is too sure of the images that it was trained on, so they cannot set a false-alarm rate. "
                "Give `unseen` images (--unseen), or state that it was never trained on these with "
                "`images_are_unseen=True` (--images-are-unseen)."
            )
        if tune and (classifier is not None or unseen is not None):
            raise DfcError("`tune` trains a network of its own on `images`, so leave out `classifier` and `unseen`.")
        reading = {"image_root": image_root, "group_column": group_column, "group_pattern": group_pattern}
        sets = [read_images(images, reading, [str(name) for name in (() if classes is None else classes)])]
        sets += [] if unseen is None else [read_images(unseen, reading, sets[0].classes)]
        mapping = chosen_mapping(sets[0], bands, value_range, is_given=classifier is not None)
        sets = [found.mapped(mapping) for found in sets]
        check_size(sets, false_alarm_rate)

        whole = shows_whole(sets[0].images.sizes, whole_images)
        usual_size = min(pace.image_size, LARGEST_TUNED_SIZE) if tune else pace.image_size
        size = usual_size if filter_image_size is None else filter_image_size
        own = None if classifier is None else encoder_around(classifier, image_size, crop_fraction, mean, std, whole)
        exact = DomainEncoder.pretrained(name, size, weights, whole=whole)
        exact.preprocessing = replace(exact.preprocessing, mapping=mapping)
        if tune:
            check_tunable(exact, sets[0].classes)
        encoders = Encoders(domain=at_speed(exact, pace, is_alone=own is None), classifier=own)
        options = FitOptions(
            rate=false_alarm_rate,
            seed=seed,
            per_class=per_class,
            groups_scenes=group_near_duplicates,
            junk=junk,
            tolerates=tolerates,
            thumbnails=thumbnails,
            has_classifier=own is not None,
            is_tuned=is_trained,
            keeps_labels=True,
            classes=classes,
        )
        batch, *others = (Encoded.of_images(found, encoders, chosen) for found in sets)
        prepared = prepare_for_fit(batch, next(iter(others), None), options)
        if tune:
            return cls(with_cautions(fit_tuned(prepared, options, Untuned(exact, weights, encoders), pace, chosen)))
        return cls(with_cautions(fit_prepared(prepared, options, encoders, chosen)))

    @classmethod
    def fit_features(
        cls,
        features: Any,
        labels: Any = None,
        *,
        false_alarm_rate: float = 0.05,
        seed: int = 0,
        groups: Any = None,
        group_near_duplicates: bool = True,
        per_class: bool = False,
        junk: JunkChoice = "alarm",
    ) -> Self:
        """Fit a guard on the features of any network. It is then called on such arrays.

        Args:
            features: A NumPy or torch array [images, width], from a network that was not trained on these images.
            labels: Names or numbers, which come back as text. Without them it is a domain filter.
            false_alarm_rate: The share of known rows that may raise an alarm.
            seed: Chooses which rows calibrate.
            groups: For each row, its patient, slide or scene. The rows of a group count once.
            group_near_duplicates: Find related rows, and count each set once.
            per_class: Hold the rate for each class that has enough rows.
            junk: As in `fit`.

        Returns:
            The calibrated guard.

        Raises:
            DfcError: If the arrays do not fit together, are not finite, or are too few for the rate.

        Example:
            guard = Guard.fit_features(embeddings, labels)
            alarms = [verdict.is_alarm for verdict in guard(new_embeddings)]
        """
        check_choice(junk)
        batch = Encoded.of_rows(features, labels, groups)
        if batch.frozen.shape[1] < 2:
            raise DfcError("`features` needs a width of at least 2, since a guard compares their directions.")
        check_size([batch.found], false_alarm_rate)
        options = FitOptions(
            rate=false_alarm_rate, seed=seed, per_class=per_class, groups_scenes=group_near_duplicates, junk=junk
        )
        return cls(with_cautions(fit_prepared(prepare_for_fit(batch, None, options), options)))

    @classmethod
    def load(
        cls,
        path: str | Path,
        *,
        classifier: nn.Module | None = None,
        device: Device = None,
        allow: Collection[str] = (),
        training_images: str | Path | None = None,
    ) -> Self:
        """Open a saved guard. It imports no code of anyone else's unless you allow it.

        Args:
            path: A guard's folder, or a run's.
            classifier: Your own network, for a guard that was fitted around it.
            device: Where the networks run. By default the classifier's device, or else a GPU if there is one.
            allow: Your own classes, or their packages, that a run's guard may import to build its network.
            training_images: A folder in which to look for the training images, which review pages show.

        Returns:
            The guard.

        Raises:
            DfcError: If it is damaged, is of a newer format, or needs a class that is not allowed.

        Example:
            guard = Guard.load("runs/mine", allow=["my_package.Net"])
        """
        versions: storage.Versions = {}
        allowed = [allow] if isinstance(allow, str) else allow
        state = storage.load(Path(path).expanduser(), classifier, device, allowed, versions)
        if training_images is not None:
            check_exists(folder := Path(training_images).expanduser().absolute())
            state = replace(state, gallery=state.gallery.found_in(folder))
        return cls(state, versions)

    @staticmethod
    def check_destination(path: str | Path, *, overwrite: bool = True) -> None:
        """Check that a guard can be saved in a folder, before any work is done.

        Args:
            path: The folder.
            overwrite: As in `save`.

        Raises:
            DfcError: If `save` would refuse that folder.

        Example:
            Guard.check_destination("my_guard", overwrite=False)
        """
        storage.check_destination(Path(path).expanduser(), overwrite=overwrite)

    def save(self, path: str | Path, *, overwrite: bool = True) -> None:
        """Write it into a folder, in one step. It holds no names of files or folders.

        Args:
            path: The folder.
            overwrite: Replace a guard that is there. Other files are never replaced.

        Raises:
            DfcError: If the folder cannot be used. Also if this guard was loaded from that folder, and someone else
                has saved another guard there since.

        Example:
            guard.save("my_guard")
        """
        storage.save(self.state, Path(path).expanduser(), overwrite=overwrite, versions=self._versions)

    def __call__(
        self, images: Any, *, false_alarm_rate: float | None = None, min_confidence: float | None = None
    ) -> Any:
        """Judge images.

        Args:
            images: A path, a folder, a video, encoded bytes, a binary file, a PIL image, an RGB array, or an iterable
                of those. A guard of features takes one row or several.
            false_alarm_rate: In place of the guard's own.
            min_confidence: An image that raises no alarm is `unsure` if its label has less confidence than this.

        Returns:
            A `Verdict` for one image, and a list of them for a folder or a batch.

        Raises:
            DfcError: If the rate needs more calibration images than it has.

        Example:
            alarms = [verdict.path for verdict in guard("new_images") if verdict.is_alarm]
        """
        verdicts = list(self.stream(images, false_alarm_rate=false_alarm_rate, min_confidence=min_confidence))
        return verdicts[0] if is_one_input(self.state, images) else verdicts

    def stream(
        self, images: Any, *, false_alarm_rate: float | None = None, min_confidence: float | None = None
    ) -> Iterator[Verdict]:
        """Judge any number of images in bounded memory.

        Args:
            images: As for calling the guard.
            false_alarm_rate: In place of the guard's own.
            min_confidence: An image that raises no alarm is `unsure` if its label has less confidence than this.

        Returns:
            The verdicts, in order.

        Raises:
            DfcError: If the rate needs more calibration images than it has.

        Example:
            for verdict in guard.stream(camera):
                print(verdict.verdict, verdict.label)
        """
        batches = judge_batches(self.state.unsure_below(min_confidence), images, self.state.rate(false_alarm_rate))
        return (one.verdict for one in chain.from_iterable(batches))

    def monitor(self, *, false_alarm_rate: float | None = None, min_confidence: float | None = None) -> Monitor:
        """Make something to call in the guard's place, which also watches for drift and for a frozen camera.

        Args:
            false_alarm_rate: In place of the guard's own.
            min_confidence: An image that raises no alarm is `unsure` if its label has less confidence than this.

        Returns:
            A monitor, for use on one thread.

        Raises:
            DfcError: If the rate needs more calibration images than it has.

        Example:
            monitor = guard.monitor()
            for verdict in monitor.stream(camera):
                if monitor.drift_at or monitor.frozen_at:
                    print(monitor.summary)
        """
        return Monitor(self.state.unsure_below(min_confidence), false_alarm_rate)

    def discover(self, images: Any, *, false_discovery_rate: float = 0.1) -> pd.DataFrame:
        """Judge a batch together, and group its new images into candidate classes.

        Args:
            images: As for calling the guard.
            false_discovery_rate: On average, at most this share of the images found are of known classes.

        Returns:
            The rows of discover.csv: `path`, `verdict`, `label`, `p_value` and `group`.

        Raises:
            DfcError: If the batch's source has changed, if the rate is not between 0 and 1, or if the guard is of
                format version 1.

        Example:
            new = guard.discover("monday").dropna(subset="group")
        """
        return discover(self.state, images, false_discovery_rate).table()

    def update(
        self,
        images: Any = None,
        labels: Any = None,
        *,
        reject: Any = None,
        groups: Any = None,
        image_root: str | Path | None = None,
        group_column: str | None = None,
        group_pattern: str | None = None,
        group_near_duplicates: bool | None = None,
        junk: JunkChoice = "alarm",
    ) -> Self:
        """Learn more classes or examples, or what to reject, with neither training nor the old images.

        Args:
            images: Labelled images, in any form that `fit` takes; or rows of features.
            labels: For rows of features.
            reject: Images to catch more like, in any form that the guard can be called on, or a table. They need no
                class names, and may be of several kinds.
            groups: For rows of features, as in `fit_features`.
            image_root: As in `fit`.
            group_column: As in `fit`.
            group_pattern: As in `fit`.
            group_near_duplicates: As in `fit`. By default as the guard was fitted.
            junk: Images that are foreign to the others are learnt only if this is `genuine`.

        Returns:
            A new guard, calibrated again.

        Raises:
            DfcError: If none of the images can be learnt.

        Example:
            guard.update("labels.csv").save("new_guard")
        """
        check_choice(junk)
        reading = {"image_root": image_root, "group_column": group_column, "group_pattern": group_pattern}
        state = self._grouping(group_near_duplicates)
        state.calibration_features()
        if images is None and reject is None:
            raise DfcError("Give labelled images to learn, or images to reject (--reject), or both.")
        labelled = None if images is None else read_labelled(state, images, labels, groups, reading)
        rejected = None if reject is None else read_rejected(state, reject, image_root)
        return type(self)(update(state, labelled, rejected, junk), self._versions)

    def calibrate(
        self,
        images: Any,
        labels: Any = None,
        *,
        false_alarm_rate: float | None = None,
        groups: Any = None,
        image_root: str | Path | None = None,
        group_column: str | None = None,
        group_pattern: str | None = None,
        group_near_duplicates: bool | None = None,
        junk: JunkChoice = "alarm",
    ) -> Self:
        """Move the guard to the source of some images, such as a new site or camera.

        If the source has changed, it learns a part of the images and calibrates on the rest. If not, or if they are
        too few, only its threshold moves. Rates for each class, taught classes and rejected images are kept.

        Args:
            images: As for calling the guard, or a table, and all of known classes. The labels of a table, or of
                folders that are named after the classes, are used. Only labels can show or mend the accuracy.
            labels: For rows of features.
            false_alarm_rate: The new guard's. By default this one's.
            groups: For rows of features, as in `fit_features`.
            image_root: As in `fit`.
            group_column: As in `fit`.
            group_pattern: As in `fit`.
            group_near_duplicates: As in `fit`. By default as the guard was fitted.
            junk: As in `fit`. "genuine" also states that images without labels are all of known classes.

        Returns:
            A new guard.

        Raises:
            DfcError: If there are too few scenes, or if junk would use the rate up. Without labels, also if the whole
                batch is foreign, or if a part of it seems to be of a new class.

        Example:
            guard.calibrate("new_camera").save("site_guard")
        """
        rate = self.false_alarm_rate if false_alarm_rate is None else false_alarm_rate
        images_needed(rate)
        check_choice(junk)
        reading = {"image_root": image_root, "group_column": group_column, "group_pattern": group_pattern}
        state = self._grouping(group_near_duplicates)
        if junk == "drop" or not state.accepts_blanks:
            state = with_todays_blank_rule(state)
        return type(self)(
            calibrate(state, read_any(state, images, labels, groups, reading), rate, junk), self._versions
        )

    def evaluate(
        self,
        images: Any = None,
        labels: Any = None,
        *,
        known: Sequence[str] | None = None,
        image_root: str | Path | None = None,
        max_error: float | None = None,
    ) -> pd.DataFrame:
        """Measure accuracy, false alarms and catches, for each class and at several rates.

        Args:
            images: Labelled images, in any form that `fit` takes; or rows of features. Classes that the guard does
                not know count as unknown. With no images, this gives the forecast behind the report card.
            labels: For rows of features.
            known: For a guard with one class or none, the classes that it should accept. By default its own class,
                or else one with a name such as `good` or `normal`.
            image_root: As in `fit`.
            max_error: Look for the least confidence at which at most this share of the accepted images is wrong.

        Returns:
            The rows of evaluation.csv, in percent, with 95% intervals. With images, `attrs` holds the `summary` in
            words, the records of `accepted` and `confusion`, and the `min_confidence` that was found, or None.

        Raises:
            DfcError: If the guard has learnt all of these images, or cannot tell which classes it should accept.

        Example:
            guard.evaluate("labelled_images").query("rate == 0.05")
        """
        check_max_error(max_error, has_images=images is not None)
        result = evaluate(self.state, images, labels, known, {"image_root": image_root})
        table = result.table(usable_rates(self.state))
        if images is not None:
            accepting = Acceptance.of(result, self.false_alarm_rate, max_error)
            table.attrs = {"summary": "\n".join(summary(self.state, result, accepting)), **accepting.as_records()}
        return table

    def export(
        self, path: str | Path, *, false_alarm_rate: float | None = None, min_confidence: float | None = None
    ) -> None:
        """Write one ONNX graph, preprocessing included, which `ExportedGuard` scores without torch.

        Args:
            path: The file.
            false_alarm_rate: The export's fixed rate. By default the guard's own.
            min_confidence: An image that raises no alarm is `unsure` if its label has less confidence than this.

        Raises:
            DfcError: If the extra `onnx` is missing, or if the file exists and is not an exported guard.

        Example:
            guard.export("guard.onnx")
        """
        from dfc.guard.export import export_onnx

        export_onnx(self.state.unsure_below(min_confidence), Path(path).expanduser(), self.state.rate(false_alarm_rate))

    def _grouping(self, is_wanted: bool | None) -> GuardState:
        return self.state if is_wanted is None else replace(self.state, groups_scenes=is_wanted)
