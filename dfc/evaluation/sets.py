"""The sets of images that a run is evaluated on."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Generic, Self, TypeVar

import numpy as np

from dfc.data.images import content_hash
from dfc.data.pixels.store import Pixels
from dfc.data.sources.ood_sets import KNOWN_SETS
from dfc.data.splits.scenes import scene_numbers
from dfc.data.splits.stratified import Splits
from dfc.errors import DfcError
from dfc.evaluation.settings import PART_NAMES, EvaluationSettings
from dfc.features.sets import ImageSet, Listing
from dfc.locations import data_root

log = logging.getLogger(__name__)

Members = TypeVar("Members", bound=Listing)

_BANK_FACTOR = 4  # a sample's training bank, in multiples of its other sets


class Unavailable(DfcError):
    """An out-of-domain set cannot be had."""


@dataclass(frozen=True)
class Sets(Generic[Members]):
    """The dataset's parts that have images, and the whole out-of-domain sets that can be had."""

    classes: list[str]
    parts: Mapping[str, Members]
    outside: Mapping[str, Members] = field(default_factory=dict)
    tuning: Members | None = None

    def with_outside(self, settings: EvaluationSettings, load: Callable[[str], Members]) -> Self:
        """Add the sets that `load` finds; it raises Unavailable for the others."""
        found = {}
        for name in settings.outside_names:
            try:
                found[name] = load(name)
            except Unavailable as error:
                if name in settings.folders:  # the user's own path is more likely mistyped than optional
                    raise
                hint = "" if name in KNOWN_SETS else f" Put its images in {data_root() / 'ood' / name}."
                is_tuning = name == settings.tuning_set
                effect = "Detectors keep their default settings" if is_tuning else "The run goes on without it"
                log.warning(f"The out-of-domain set {name} is not available: {error}{hint} {effect}.")
        tuning = found.pop(settings.tuning_set, None) if settings.tuning_set else None
        sets = replace(self, outside=found, tuning=tuning)
        for name, members in list(found.items()):
            if shared := len(members) - len(sets.tested_rows(name)):
                log.warning(f"{shared:,} images of {name} are also in {settings.tuning_set}, and are not tested.")
            if shared == len(members):
                del found[name]
        return sets

    def tested_rows(self, name: str) -> np.ndarray:
        """The images of an out-of-domain set that do not also tune."""
        tuned_on = set() if self.tuning is None else set(self.tuning.digests)
        return np.flatnonzero([digest not in tuned_on for digest in self.outside[name].digests])

    def sample_limits(self, settings: EvaluationSettings) -> dict[str, int]:
        """By set: the most images that curves and the collapse meter read, which are the same for both."""
        limit = settings.curve_images
        limits = {"train": max(_BANK_FACTOR * limit, settings.k + 1), "val": limit, "adjacent_val": limit}
        if self.tuning is not None:
            limits |= dict.fromkeys(self.outside, max(1, limit // max(1, len(self.outside))))
            limits[self.tuning.name] = limit
        return limits

    def samples(self, settings: EvaluationSettings) -> Self:
        """Those images. The out-of-domain test sets serve the collapse meter alone, and choose nothing."""
        limits = self.sample_limits(settings)
        parts = {name: members.at_most(limits[name]) for name, members in self.parts.items() if name in limits}
        if self.tuning is None:
            return replace(self, parts=parts, outside={})
        outside = {
            name: whole.take(self.tested_rows(name)).at_most(limits[name]) for name, whole in self.outside.items()
        }
        return replace(self, parts=parts, outside=outside, tuning=self.tuning.at_most(limits[self.tuning.name]))

    @property
    def all(self) -> list[Members]:
        return [*self.parts.values(), *self.outside.values(), *filter(None, [self.tuning])]

    @property
    def outside_fingerprint(self) -> str:
        """Of the images that tune and test from outside the dataset, which a set's name does not fix."""
        named = {**self.outside, **({"": self.tuning} if self.tuning else {})}
        contents = [(name, named[name].fingerprint) for name in sorted(named)]
        return content_hash(repr(contents).encode()).hexdigest()


def part_indices(splits: Splits) -> dict[str, np.ndarray]:
    """The parts that have images. `test` is in-distribution; a target domain's images are `target`."""
    members = {part: splits.indices(part) for part in PART_NAMES}
    in_target = splits.in_target(members["test"])
    members |= {"test": members["test"][~in_target], "target": members["test"][in_target]}
    return {name: indices for name, indices in members.items() if len(indices)}


def dataset_parts(splits: Splits, domains: np.ndarray, decoded: Pixels | None = None) -> dict[str, ImageSet]:
    """Those parts, ready for an encoder."""
    columns = {"labels": splits.labels, "domains": domains, "scenes": scene_numbers(splits.collection)}
    whole = ImageSet.of("", splits.collection.images, decoded, **columns)
    return {name: replace(whole.take(indices), name=name) for name, indices in part_indices(splits).items()}


def outside_set(settings: EvaluationSettings, name: str) -> ImageSet:
    """An out-of-domain set, ready for an encoder."""
    try:
        return ImageSet.of(name, settings.load_outside(name))
    except DfcError as error:
        raise Unavailable(str(error)) from error
