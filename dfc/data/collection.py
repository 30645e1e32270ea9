"""A dataset as read from disk, before any split."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from dfc.data.images import Images
from dfc.data.pixels.mapping import PixelMapping
from dfc.errors import DfcError


@dataclass(frozen=True, eq=False)
class Collection:
    """Every array has one entry per image."""

    images: Images
    labels: np.ndarray  # class names
    given_splits: np.ndarray | None = None  # "train", "val" or "test", where the data's own split is kept
    groups: np.ndarray | None = None  # "" is no group
    domains: np.ndarray | None = None
    # [N, 2]: the image's place in its domain's listing, and that listing's length, unreadable files included.
    domain_places: np.ndarray | None = None
    skipped: dict[str, str] = field(default_factory=dict)  # file -> why it is left out

    @property
    def classes(self) -> list[str]:
        return sorted(set(self.labels))

    def take(self, indices: np.ndarray) -> Self:
        columns = {name: value[indices] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, images=self.images.take(indices), **columns)

    def skipping(self, reasons: dict[str, str]) -> Self:
        """With more files noted as skipped. A file that is noted already keeps its reason."""
        return replace(self, skipped=self.skipped | reasons | self.skipped)

    def choose_mapping(
        self, bands: Sequence[int] | None = None, value_range: Sequence[float] | None = None
    ) -> PixelMapping | None:
        """The pixel mapping for these images, chosen without any given validation and test images."""
        is_split = self.given_splits is not None and "train" in self.given_splits
        training = self.images.take(np.flatnonzero(self.given_splits == "train")) if is_split else self.images
        return training.choose_mapping(bands, value_range)

    def mapped(self, mapping: PixelMapping | None) -> Self:
        """With its images seen through `mapping`. Those that do not fit it are skipped, but never a whole class."""
        images, kept, misfits = self.images.mapped(mapping)
        if lost := sorted(set(self.labels) - set(self.labels[kept])):
            which = f"of the classes {lost} " if len(kept) else ""
            raise DfcError(f"No image {which}can be used. {describe_skipped(misfits, most=3)}")
        return replace(self.take(kept), images=images, skipped=self.skipped | misfits)

    def sample(self, limit: int | None) -> Self:
        """About `limit` images, the same for every seed, with every class, split and domain in its proportion."""
        if limit is None or limit >= len(self.images):
            return self
        columns = [column for column in (self.labels, self.given_splits, self.domains) if column is not None]
        share = limit / len(self.images)
        kept = [
            rows[fixed_sample(len(rows), max(1, round(share * len(rows))))]
            for rows in positions_by_key(zip(*columns, strict=True)).values()
        ]
        return self.take(np.sort(np.concatenate(kept)))


def fixed_sample(count: int, limit: int | None) -> np.ndarray:
    """Sorted indices. A smaller sample lies inside a larger one, so the two share cached features."""
    return np.sort(np.random.RandomState(0).permutation(count)[:limit])


def positions_by_key(keys: Iterable[object]) -> dict[object, np.ndarray]:
    """Where each distinct key occurs, in order of first occurrence."""
    positions: dict[object, list[int]] = {}
    for position, key in enumerate(keys):
        positions.setdefault(key, []).append(position)
    return {key: np.array(rows) for key, rows in positions.items()}


def describe_skipped(skipped: dict[str, str], most: int = 10) -> str:
    """A heading, and a few files with their reasons, of every reason in turn; or nothing, if there are none."""
    names = list(skipped)
    turns = [(turn, row) for rows in positions_by_key(skipped.values()).values() for turn, row in enumerate(rows)]
    lines = [f"  {names[row]}: {skipped[names[row]]}" for row in sorted(row for _, row in sorted(turns)[:most])]
    if len(skipped) > len(lines):
        lines.append(f"  and {len(skipped) - len(lines):,} more")
    return "\n".join([f"Skipped {len(skipped):,} file(s):", *lines]) if skipped else ""
