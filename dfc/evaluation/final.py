"""The final evaluation, on test images. It asks for features, and does not know where they come from."""

from collections.abc import Callable, Mapping
from typing import Any, Generic

import pandas as pd
import torch

from dfc.data.collection import fixed_sample
from dfc.evaluation import meter
from dfc.evaluation.accuracy import accuracy_tables, is_correct
from dfc.evaluation.extraction import detector_device
from dfc.evaluation.outcome import Outcome
from dfc.evaluation.sets import AnySet, Sets
from dfc.evaluation.settings import EvaluationSettings
from dfc.ood.features import Features
from dfc.ood.results import IN_DOMAIN_SET, Scores, compare, compare_classes
from dfc.ood.suite import Suite

_READ_AGAIN = ("train", "val", "calibration", "test")  # other sets are held one at a time


class FinalEvaluation(Generic[AnySet]):
    """Each set is read once; accuracy, detectors, the collapse meter and the guard share it."""

    def __init__(
        self,
        sets: Sets[AnySet],
        source: Callable[[AnySet], Features],
        device: torch.device,
        class_of: Mapping[str, str],
    ) -> None:
        """`class_of` has the class of each of the dataset's images, by its name."""
        self.sets, self._source, self._class_of = sets, source, class_of
        self._device = detector_device(device)
        self._kept: dict[str, Features] = {}

    def read(self, image_set: AnySet) -> Features:
        """A whole set's features, where the detectors work."""
        features = self._kept.get(image_set.name) or self._source(image_set).to(self._device)
        if image_set.name in _READ_AGAIN:
            self._kept[image_set.name] = features
        return features

    def classify(self) -> Outcome:
        """Accuracy alone."""
        details: dict[str, Any] = self.sets.details | {"not_applicable": [], "detectors": {}, "guard": None}
        return Outcome(*accuracy_tables(self.sets, self.read), details=details)

    def detect(self, suite: Suite, settings: EvaluationSettings, control: meter.Bounds) -> Outcome:
        """Accuracy and detection. `control` is the meter's reading of the untrained network."""
        sets, limits = self.sets, self.sets.sample_limits(settings)

        def sample(name: str, features: Features) -> Features:
            return features[fixed_sample(len(features), limits[name])]

        train, val = self.read(sets.parts["train"]), self.read(sets.parts["val"])
        tuning = None if sets.tuning is None else self.read(sets.tuning)
        suite.fit(train, val, tuning)

        scores, tables, unseen = {}, [], []
        in_dataset = [sets.parts[name] for name in ("test", IN_DOMAIN_SET) if name in sets.parts]
        for image_set in [*in_dataset, *sets.outside.values()]:
            name, features = image_set.name, self.read(image_set)
            if name in sets.outside and tuning is not None:
                features = features[sets.tested_rows(name)]
                unseen.append(sample(name, features))
            scores[name] = suite.score(features)
            tables.append(_score_table(name, features, scores[name]))

        outcome = self.classify()
        known, correct = scores.pop("test"), is_correct(sets, self.read)
        outcome.results = compare(known, scores, correct)
        if IN_DOMAIN_SET in scores and self._class_of:
            classes = [self._class_of.get(name, "") for name in sets.parts[IN_DOMAIN_SET].samples]
            outcome.held_out = compare_classes(known, scores[IN_DOMAIN_SET], classes, correct)
        outcome.scores = pd.concat(tables, ignore_index=True)
        if tuning is not None and sets.tuning is not None:
            seen = sample(sets.tuning.name, tuning)
            bounds = meter.read_meter(sample("train", train), sample("val", val), seen, unseen)
            outcome.collapse = meter.as_table(bounds | control)
        outcome.details |= {"not_applicable": suite.not_applicable, "detectors": suite.hyperparameters()}
        return outcome


def _score_table(name: str, features: Features, scores: Scores) -> pd.DataFrame:
    columns: Mapping[str, object] = {detector: values.numpy() for detector, values in scores.items()}
    return pd.DataFrame({"set": name, "sample": features.samples, **columns})
