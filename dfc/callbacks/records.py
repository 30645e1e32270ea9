"""A classifier's view of the run's images, as the records that detectors read."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from dfc.data.collection import fixed_sample
from dfc.data.pixels.store import Pixels
from dfc.data.sources.ood_sets import KNOWN_SETS, load_ood_folder, load_ood_set
from dfc.data.splits.stratified import PARTS
from dfc.datamodules.base import ImageDataModule
from dfc.errors import DfcError
from dfc.features.domain_encoder import DomainEncoder
from dfc.features.extraction import encode
from dfc.locations import data_root
from dfc.networks.classifier import Classifier
from dfc.ood.record import Features, Head

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ImageSet:
    name: str
    pixels: Pixels
    indices: np.ndarray
    labels: np.ndarray | None = None  # by position in `pixels`

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def samples(self) -> np.ndarray:
        return self.pixels.images.names[self.indices]

    def at_most(self, limit: int) -> "ImageSet":
        return replace(self, indices=self.indices[fixed_sample(len(self), limit)])


def dataset_sets(data: ImageDataModule) -> dict[str, ImageSet]:
    """The parts that have images. `test` is in-distribution; a target domain's images are `target`."""
    members = {part: data.splits.indices(part) for part in PARTS if part != "unused"}
    in_target = data.splits.in_target(members["test"])
    members |= {"test": members["test"][~in_target], "target": members["test"][in_target]}
    pixels, labels = data.evaluation_pixels, data.splits.labels
    return {name: ImageSet(name, pixels, indices, labels) for name, indices in members.items() if len(indices)}


def outside_sets(
    data: ImageDataModule, names: Sequence[str], folders: Mapping[str, str], tuning: str | None, max_images: int | None
) -> tuple[dict[str, ImageSet], ImageSet | None]:
    """The out-of-domain test sets that can be had, less any image that tunes; and the tuning set."""
    if taken := {*PARTS, "target"} & {*names, *folders}:
        raise DfcError(f"An out-of-domain set cannot be called {sorted(taken)}, like a part of the dataset.")
    found = {}
    for name in dict.fromkeys([*names, *folders, *filter(None, [tuning])]):
        try:
            if name in folders:
                images = load_ood_folder(Path(folders[name]).expanduser(), max_images)
            else:
                images = load_ood_set(name, max_images)
        except DfcError as error:
            if name in folders:  # the user's own path is more likely mistyped than optional
                raise
            hint = "" if name in KNOWN_SETS else f" Put its images in {data_root() / 'ood' / name}."
            effect = "Detectors keep their default settings" if name == tuning else "The run goes on without it"
            log.warning(f"The out-of-domain set {name} is not available: {error}{hint} {effect}.")
        else:
            found[name] = ImageSet(name, data.pixels_of(images), np.arange(len(images)))
    tuning_set = found.pop(tuning, None) if tuning else None
    tuned_on = set() if tuning_set is None else set(tuning_set.pixels.images.digests)
    tests = {}
    for name, members in found.items():
        fresh = np.flatnonzero([digest not in tuned_on for digest in members.pixels.images.digests])
        if len(fresh) < len(members):
            log.warning(f"{len(members) - len(fresh):,} images of {name} are also in {tuning}, and are not tested.")
        if len(fresh):
            tests[name] = replace(members, indices=fresh)
    return tests, tuning_set


@dataclass(frozen=True)
class Recorder:
    """Calls are collective: every rank must make the same ones, and each gets the whole record."""

    classifier: Classifier
    domain_encoder: DomainEncoder | None
    device: torch.device

    def __call__(self, members: ImageSet, *, with_domain: bool = True) -> Features:
        encoding = encode(self.classifier, members.pixels, members.indices, self.device, members.name)
        if not encoding.features.sum(dim=1).isfinite().all():
            raise DfcError("Training has diverged: the network's features are not finite. Lower --model.lr.")
        domain_features = None
        if with_domain and self.domain_encoder is not None:
            domain_features = self.domain_encoder(
                members.pixels.images.take(members.indices), self.device, members.name
            )
        record = Features(
            encoding.features,
            encoding.logits,
            domain_features,
            labels=None if members.labels is None else torch.from_numpy(members.labels[members.indices]),
            head=Head.of(self.classifier.linear_head()),
            variants=encoding.variants or {},
        )
        # Detector statistics need float64, which Apple's GPUs lack.
        return record.to(self.device if self.device.type == "cuda" else "cpu")
