"""The final evaluation, on test images. It asks for features, and does not know where they come from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, Generic

import numpy as np
import pandas as pd
import torch

from dfc.data.collection import fixed_sample
from dfc.evaluation import meter
from dfc.evaluation.accuracy import accuracy_tables, is_correct
from dfc.evaluation.extraction import detector_device
from dfc.evaluation.outcome import Outcome
from dfc.evaluation.sets import AnySet, Sets
from dfc.evaluation.settings import EvaluationSettings
from dfc.evaluation.shift_table import CHANGE, SITE, TARGET, UNCHANGED, Shifted, accuracy_by_shift, detection_by_shift
from dfc.ood.features import Features
from dfc.ood.results import IN_DOMAIN_SET, IN_TARGET, SHIFT_PREFIX, TARGET_PREFIX, Scores, compare, compare_classes
from dfc.ood.suite import Suite

_READ_AGAIN = ("train", "val", "calibration", "test", "target")  # other sets are held one at a time


class _Scorer:
    """Scores sets with a fitted suite, and keeps their rows of scores.parquet."""

    def __init__(self, suite: Suite) -> None:
        self._suite, self.tables = suite, list[pd.DataFrame]()

    def __call__(self, name: str, features: Features) -> Scores:
        scores = self._suite.score(features)
        columns: Mapping[str, object] = {detector: values.numpy() for detector, values in scores.items()}
        self.tables.append(pd.DataFrame({"set": name, "sample": features.samples, **columns}))
        return scores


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

    def classify(self, settings: EvaluationSettings) -> Outcome:
        """Accuracy alone."""
        outcome = self._accuracy()
        if self.sets.shifted:
            tested = self.read(self.sets.parts.get("test") or self.sets.parts["target"])
            known = [("test", UNCHANGED, tested)]
            outcome.shift = accuracy_by_shift([self._judge(*each) for each in chain(known, self._shifted(settings))])
        return outcome

    def detect(self, suite: Suite, settings: EvaluationSettings, control: meter.Bounds) -> Outcome:
        """Accuracy and detection. `control` is the meter's reading of the untrained network."""
        sets, limits = self.sets, self.sets.sample_limits(settings)

        def sample(name: str, features: Features) -> Features:
            return features[fixed_sample(len(features), limits[name])]

        train, val = self.read(sets.parts["train"]), self.read(sets.parts["val"])
        tuning = None if sets.tuning is None else self.read(sets.tuning)
        suite.fit(train, val, tuning)
        scorer = _Scorer(suite)

        tested = self.read(sets.parts["test"])
        known = self._judge("test", UNCHANGED, tested)._replace(scores=scorer("test", tested))
        scores, unseen = {}, []
        for image_set in filter(None, [sets.parts.get(IN_DOMAIN_SET), *sets.outside.values()]):
            name, features = image_set.name, self.read(image_set)
            if name in sets.outside and tuning is not None:
                features = features[sets.tested_rows(name)]
                unseen.append(sample(name, features))
            scores[name] = scorer(name, features)
        shifted = [
            self._judge(name, kind, features)._replace(scores=scorer(SHIFT_PREFIX + name, features))
            for name, kind, features in chain(self._shifted(settings), self._targets())
        ]

        outcome = self._accuracy()
        results = [compare(known.scores, scores, known.is_correct), *self._in_targets(shifted, scorer)]
        outcome.results = pd.concat(results, ignore_index=True)
        if IN_DOMAIN_SET in scores and self._class_of:
            classes = [self._class_of.get(name, "") for name in sets.parts[IN_DOMAIN_SET].samples]
            outcome.held_out = compare_classes(known.scores, scores[IN_DOMAIN_SET], classes, known.is_correct)
        if shifted:
            calibration = suite.score(self.read(sets.parts["calibration"])) if "calibration" in sets.parts else None
            outcome.shift = detection_by_shift(known, shifted, scores, calibration, settings.false_alarm_rate)
        outcome.scores = pd.concat(scorer.tables, ignore_index=True)
        if tuning is not None and sets.tuning is not None:
            seen = sample(sets.tuning.name, tuning)
            bounds = meter.read_meter(sample("train", train), sample("val", val), seen, unseen)
            outcome.collapse = meter.as_table(bounds | control)
        outcome.details |= {"not_applicable": suite.not_applicable, "detectors": suite.hyperparameters()}
        return outcome

    def _accuracy(self) -> Outcome:
        details: dict[str, Any] = self.sets.details | {"not_applicable": [], "detectors": {}, "guard": None}
        return Outcome(*accuracy_tables(self.sets, self.read), details=details)

    def _judge(self, name: str, kind: str, features: Features) -> Shifted:
        return Shifted(name, kind, is_correct(features, self.sets, self.read), {})

    def _shifted(self, settings: EvaluationSettings) -> Iterator[tuple[str, str, Features]]:
        """The name, the kind and the features of each shifted set that was asked for."""
        for name, image_set in self.sets.shifted.items():
            yield name.removeprefix(SHIFT_PREFIX), SITE if name in settings.sites else CHANGE, self.read(image_set)

    def _targets(self) -> Iterator[tuple[str, str, Features]]:
        """The same for each target domain, if the frozen network has seen it."""
        for domain, features in self._by_domain("target").items():
            if "domain" in features.offers:
                yield domain, TARGET, features

    def _in_targets(self, shifted: Sequence[Shifted], scorer: _Scorer) -> Iterator[pd.DataFrame]:
        """Rows of results that set each target domain's unknown classes against its own known images."""
        unknown = self._by_domain("target_adjacent")
        for known in shifted:
            if known.kind == TARGET and known.name in unknown:
                name = TARGET_PREFIX + known.name
                rows = compare(known.scores, {name: scorer(name, unknown[known.name])}, known.is_correct)
                yield rows.assign(ood_kind=IN_TARGET)

    def _by_domain(self, part: str) -> dict[str, Features]:
        if part not in self.sets.parts:
            return {}
        features, domains = self.read(self.sets.parts[part]), self.sets.parts[part].domains
        assert domains is not None
        return {domain: features[np.flatnonzero(domains == domain)] for domain in sorted(set(domains))}
