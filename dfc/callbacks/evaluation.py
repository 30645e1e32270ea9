"""The two evaluations: curves from validation images, and the final one on test images."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from dfc.callbacks.outcome import Outcome
from dfc.callbacks.records import ImageSet, Recorder
from dfc.data.images import content_hash
from dfc.ood.accuracy import knn_vote
from dfc.ood.collapse import Bound, read_domain
from dfc.ood.record import Features, required
from dfc.ood.results import IN_DOMAIN_SET, compare, summarise
from dfc.ood.suite import Suite

Bounds = dict[str, dict[str, Bound]]  # features -> reader -> bound
_BANK_FACTOR = 4  # a curve's training bank, in multiples of its other sets


@dataclass(frozen=True)
class Sets:
    parts: Mapping[str, ImageSet]
    outside: Mapping[str, ImageSet]
    tuning: ImageSet | None

    def for_curves(self, limit: int, least_training: int) -> "Sets":
        """Fixed samples. The out-of-domain test sets serve the collapse meter alone, and choose nothing."""
        limits = {"train": max(_BANK_FACTOR * limit, least_training), "val": limit, "adjacent_val": limit}
        parts = {name: self.parts[name].at_most(most) for name, most in limits.items() if name in self.parts}
        if self.tuning is None:
            return Sets(parts, {}, None)
        each = max(1, limit // max(1, len(self.outside)))
        outside = {name: members.at_most(each) for name, members in self.outside.items()}
        return Sets(parts, outside, self.tuning.at_most(limit))

    @property
    def outside_fingerprint(self) -> str:
        """Of the images that tune and test from outside the dataset, which a set's name does not fix."""
        named = sorted([*self.outside.items(), *([("", self.tuning)] if self.tuning else [])])
        contents = [(name, members.pixels.images.fingerprint) for name, members in named]
        return content_hash(repr(contents).encode()).hexdigest()

    @property
    def images(self) -> int:
        return sum(map(len, [*self.parts.values(), *self.outside.values(), self.tuning or ()]))


def curve_point(sets: Sets, recorder: Recorder, suite: Suite) -> dict[str, float]:
    """Detectors keep their defaults, because the tuning set is what the out-of-domain curve is drawn on."""
    train, val = recorder(sets.parts["train"]), recorder(sets.parts["val"])
    outside = {IN_DOMAIN_SET: recorder(sets.parts["adjacent_val"])} if "adjacent_val" in sets.parts else {}
    metrics = {}
    if sets.tuning is not None:
        outside["tuning"] = tuning = recorder(sets.tuning)
        metrics = flat_bounds(collapse_bounds(train, val, tuning, list(map(recorder, sets.outside.values()))))
    suite.fit(train, val)
    results = compare(suite.score(val), {name: suite.score(record) for name, record in outside.items()})
    return metrics | {f"val_ood/{key}": value for key, value in summarise(results).items()}


def untrained_bounds(sets: Sets, recorder: Recorder) -> Bounds:
    """The collapse meter's control, read before the first update."""
    if sets.tuning is None or not sets.outside:
        return {}
    members = [sets.parts["train"], sets.parts["val"], sets.tuning, *sets.outside.values()]
    train, val, tuning, *unseen = (recorder(images, with_domain=False) for images in members)
    bounds = collapse_bounds(train, val, tuning, unseen)
    return {"untrained": bounds["classifier"]} if bounds else {}


def collapse_bounds(train: Features, val: Features, seen: Features, unseen: list[Features]) -> Bounds:
    if not unseen or len(val) < 2:
        return {}
    spaces = {"classifier": None, **{name: name for name in train.variants}}
    if train.domain_features is not None:
        spaces["dinov2"] = "domain"
    bounds = {}
    for name, space in spaces.items():
        bank, inside, outside, *others = (
            (r.reading(space) if space else r).features for r in (train, val, seen, *unseen)
        )
        bounds[name] = read_domain(bank, inside, outside, torch.cat(others))
    return bounds


def flat_bounds(bounds: Bounds) -> dict[str, float]:
    return {f"collapse/{name}/{reader}": b.bits for name, readers in bounds.items() for reader, b in readers.items()}


class FinalEvaluation:
    """Each image passes each network once; accuracy, detectors, the collapse meter and the guard share the pass."""

    def __init__(self, sets: Sets, recorder: Recorder, domains: np.ndarray) -> None:
        self.sets, self.recorder, self.domains = sets, recorder, domains
        self._parts: dict[str, Features] = {}

    def part(self, name: str) -> Features:
        if name not in self._parts:
            self._parts[name] = self.recorder(self.sets.parts[name], with_domain=name != "target")
        return self._parts[name]

    def accuracy(self) -> pd.DataFrame:
        rows = []
        for name, split in {"val": "val", "test": "test", "target": "test"}.items():
            if name in self.sets.parts:
                record = self.part(name)
                hits = pd.Series(self._predict(record).eq(required(record.labels, "labels")).cpu().numpy())
                for domain, own in hits.groupby(self.domains[self.sets.parts[name].indices]):
                    rows.append({"domain": domain, "split": split, "n": len(own), "accuracy": 100 * own.mean()})
        return pd.DataFrame(rows)

    def detect(self, suite: Suite, small: Sets, control: Bounds) -> Outcome:
        """`small` names the samples that the collapse meter reads, which are those of its curves and its control."""
        train, val = self.part("train"), self.part("val")
        tuning = None if self.sets.tuning is None else self.recorder(self.sets.tuning)
        suite.fit(train, val, tuning)
        tested = {name: self.sets.parts[name] for name in ("test", IN_DOMAIN_SET) if name in self.sets.parts}
        tested |= self.sets.outside
        scores, unseen = {}, []
        for name, members in tested.items():  # one set's features at a time
            record = self.part(name) if name == "test" else self.recorder(members)
            scores[name] = suite.score(record)
            if name in small.outside:
                unseen.append(_narrow(record, members, small.outside[name]))

        outcome = Outcome(self.accuracy())
        outcome.results = compare(scores["test"], {name: rest for name, rest in scores.items() if name != "test"})
        tables = [
            pd.DataFrame({"set": name, "sample": tested[name].samples} | {key: v.numpy() for key, v in by.items()})
            for name, by in scores.items()
        ]
        outcome.scores = pd.concat(tables, ignore_index=True)
        outcome.details = {
            "ood_sets": list(self.sets.outside),
            "tuning_set": self.sets.tuning and self.sets.tuning.name,
            "ood_fingerprint": self.sets.outside_fingerprint,
            "not_applicable": suite.not_applicable,
            "detectors": suite.hyperparameters(),
        }
        if tuning is not None and self.sets.tuning and small.tuning:
            bank, inside = (_narrow(self.part(p), self.sets.parts[p], small.parts[p]) for p in ("train", "val"))
            bounds = collapse_bounds(bank, inside, _narrow(tuning, self.sets.tuning, small.tuning), unseen) | control
            rows = [
                {"features": name, "reader": reader, **bound._asdict()}
                for name, readers in bounds.items()
                for reader, bound in readers.items()
            ]
            outcome.collapse = pd.DataFrame(rows) if rows else None
        return outcome

    def _predict(self, record: Features) -> torch.Tensor:
        if record.logits is not None:
            return record.logits.argmax(dim=1)
        train = self.part("train")
        return knn_vote(train.features, required(train.labels, "labels"), record.features)


def _narrow(record: Features, whole: ImageSet, sample: ImageSet) -> Features:
    return record[torch.from_numpy(np.searchsorted(whole.indices, sample.indices))]
