"""The sets of images that a run is evaluated on."""

import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeVar

import numpy as np

from dfc.common.locations import data_root
from dfc.data.collection import describe_skipped
from dfc.data.images import content_hash
from dfc.data.manifest import Manifest
from dfc.data.pixels.mapping import PixelMapping
from dfc.data.pixels.store import Pixels
from dfc.data.readers.user_data import read_user_data
from dfc.errors import DfcError
from dfc.evaluation.settings import PART_NAMES, EvaluationSettings
from dfc.evaluation.shifted import site_fingerprint
from dfc.features.sets import ImageSet, Listing
from dfc.ood.results import SHIFT_PREFIX

log = logging.getLogger(__name__)

AnySet = TypeVar("AnySet", bound=Listing)

_BANK_FACTOR = 4  # a sample's training bank, in multiples of its other sets


class Unavailable(DfcError):
    """An out-of-domain set is neither on the disk nor downloadable."""


@dataclass(frozen=True)
class Sets(Generic[AnySet]):
    """The dataset's parts that have images, the whole out-of-domain sets that are available, and shifted sets."""

    classes: list[str]
    parts: Mapping[str, AnySet]
    outside: Mapping[str, AnySet] = field(default_factory=dict)
    tuning: AnySet | None = None
    found: Mapping[str, str] | None = None  # fingerprints of all the sets that were available, if any were looked for
    shifted: Mapping[str, AnySet] = field(default_factory=dict)  # named changes and other sites

    def __post_init__(self) -> None:
        domains = self.parts["target"].domains if "target" in self.parts else None
        if domains is not None and (taken := [name for name in set(domains) if SHIFT_PREFIX + name in self.shifted]):
            raise DfcError(f"{taken[0]} is the name of both a target domain and a shifted set. Rename one of them.")

    def with_outside(self, settings: EvaluationSettings, found: Mapping[str, AnySet]) -> Self:
        """Add those sets. One that holds nothing but tuning images is left out."""
        outside = {name: image_set for name, image_set in found.items() if name != settings.tuning_set}
        fingerprints = _fingerprints(settings, found)
        sets = replace(self, outside=outside, tuning=found.get(settings.tuning_set or ""), found=fingerprints)
        for name, image_set in list(outside.items()):
            if shared := len(image_set) - len(sets.tested_rows(name)):
                log.warning(f"{shared:,} images of {name} are also in {settings.tuning_set}, and are not tested.")
            if shared == len(image_set):
                del outside[name]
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
        parts = {name: image_set.at_most(limits[name]) for name, image_set in self.parts.items() if name in limits}
        if self.tuning is None:
            return replace(self, parts=parts, outside={})
        outside = {
            name: whole.take(self.tested_rows(name)).at_most(limits[name]) for name, whole in self.outside.items()
        }
        return replace(self, parts=parts, outside=outside, tuning=self.tuning.at_most(limits[self.tuning.name]))

    @property
    def all(self) -> list[AnySet]:
        return [*self.parts.values(), *self.outside.values(), *filter(None, [self.tuning]), *self.shifted.values()]

    @property
    def details(self) -> dict[str, Any]:
        """For the run's record. The fingerprint is of the images that tune and test, which names do not fix."""
        named = {**self.outside, **({"": self.tuning} if self.tuning else {})}
        contents = [(name, named[name].fingerprint) for name in sorted(named)]
        return {
            "ood_sets": list(self.outside),
            "tuning_set": self.tuning and self.tuning.name,
            "ood_fingerprint": "" if self.found is None else content_hash(repr(contents).encode()).hexdigest(),
            "set_fingerprints": dict(self.found or {}) | self.site_fingerprints,
        }

    @property
    def site_fingerprints(self) -> dict[str, str]:
        """By the names of their sets."""
        return {name: listing.site_fingerprint for name, listing in self.shifted.items() if listing.site_fingerprint}


def part_indices(splits: Manifest) -> dict[str, np.ndarray]:
    """The parts that have images. `test` is in-distribution.

    A target domain's test images are `target`, and all its images of held-out classes are `target_adjacent`.
    """
    parts = {part: splits.indices(part) for part in PART_NAMES}
    in_target = splits.in_target(parts["test"])
    parts |= {"test": parts["test"][~in_target], "target": parts["test"][in_target]}
    unknown = np.flatnonzero(splits.labels < 0)
    parts["target_adjacent"] = unknown[splits.in_target(unknown)]
    return {name: indices for name, indices in parts.items() if len(indices)}


def dataset_parts(splits: Manifest, domains: np.ndarray, decoded: Pixels | None = None) -> dict[str, ImageSet]:
    """Those parts, ready for an encoder."""
    columns = {"labels": splits.labels, "domains": domains, "scenes": splits.scenes, "flags": splits.flags}
    whole = ImageSet.of("", splits.collection.images, decoded, **columns)
    return {name: replace(whole.take(indices), name=name) for name, indices in part_indices(splits).items()}


def outside_set(
    settings: EvaluationSettings, name: str, dataset_digests: Collection[str], mapping: PixelMapping | None
) -> ImageSet:
    """An out-of-domain set, ready for an encoder, without any copies of the dataset's own images."""
    try:
        images, _, misfits = settings.load_outside(name).mapped(mapping, are_foreign=True)
    except DfcError as error:
        raise Unavailable(str(error)) from error
    if not len(images):
        raise Unavailable(f"No image of the out-of-domain set {name} can be used. {describe_skipped(misfits, most=3)}")
    if misfits:
        log.warning(f"{name}: {describe_skipped(misfits)}")
    kept = np.flatnonzero([digest not in dataset_digests for digest in images.digests])
    if not len(kept):
        raise Unavailable(f"All the images of the out-of-domain set {name} are copies of the dataset's own.")
    if copies := len(images) - len(kept):
        log.warning(f"{copies:,} images of {name} are copies of the dataset's own, and are left out.")
    return ImageSet.of(name, images.take(kept))


def find_outside(
    settings: EvaluationSettings, load: Callable[[str], AnySet], *, again: bool = False
) -> dict[str, AnySet]:
    """The sets that `load` finds. It raises Unavailable for the others, which one warning names."""
    found, causes = {}, {}
    for name in settings.outside_names:
        try:
            found[name] = load(name)
        except Unavailable as error:
            if name in settings.folders:  # the user's own path is more likely mistyped than optional
                raise Unavailable(f"--ood.folders.{name}: {error}") from error
            causes[name] = str(error)
    if causes:
        names, them = (f"sets {', '.join(causes)} are", "them") if len(causes) > 1 else (f"set {min(causes)} is", "it")
        untuned = ", and detectors keep their default settings" if settings.tuning_set in causes else ""
        log.warning(
            f"The out-of-domain {names} {'still ' * again}not available. The run continues without {them}{untuned}. "
            f"Put a set's images in {data_root().absolute() / 'ood' / '<name>'}. {next(iter(causes.values()))}"
        )
    return found


def sets_at_hand(
    settings: EvaluationSettings, dataset_digests: Collection[str], mapping: PixelMapping | None, *, fetch: bool
) -> dict[str, str]:
    """Fingerprints of the sets that are available now. Without `fetch`, only those on the disk count."""

    def load(name: str) -> ImageSet:
        return outside_set(settings, name, dataset_digests, mapping)

    sites = {}
    for name in filter(settings.is_at_hand, settings.sites):
        with suppress(DfcError):
            sites[name] = site_fingerprint(read_user_data(settings.sites[name]))
    if fetch and all(map(settings.is_at_hand, settings.folders)):
        return _fingerprints(settings, find_outside(settings, load, again=True)) | sites
    found = {}
    for name in filter(settings.is_at_hand, settings.outside_names):
        with suppress(Unavailable):
            found[name] = load(name)
    return _fingerprints(settings, found) | sites


def _fingerprints(settings: EvaluationSettings, found: Mapping[str, Listing]) -> dict[str, str]:
    """By name. It is empty for a set that holds nothing but tuning images, which gives the results of a missing one."""
    tuning = found.get(settings.tuning_set or "")
    tuned_on = set() if tuning is None else set(tuning.digests)
    tested = [name for name in found if found[name] is tuning or not tuned_on.issuperset(found[name].digests)]
    return {name: found[name].fingerprint if name in tested else "" for name in found}
