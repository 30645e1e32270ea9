"""An ordered set of readable images, whether they are files or rows of an array."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from dfc.data.pixels.choosing import choose_mapping
from dfc.data.pixels.decoding import decode, profile_of, read_image, to_rgb
from dfc.data.pixels.mapping import UNMAPPED_WITHOUT_TAGS, PixelMapping, follows_tags, is_mapped
from dfc.data.pixels.profiles import ORDINARY, Profile
from dfc.data.pixels.raster import Raster, UnreadableImage, bands_last
from dfc.data.pixels.threads import map_in_threads
from dfc.errors import DfcError


def content_hash(content: bytes = b"") -> hashlib.blake2b:
    """The hash behind every digest and fingerprint."""
    return hashlib.blake2b(content, digest_size=16)


def texts(values: object) -> np.ndarray:
    """An object array, since NumPy's fixed-width strings take the longest name's room for every name."""
    return np.array(values, dtype=object)


@dataclass(frozen=True, eq=False)
class Images(ABC):
    """Names, digests and sizes, known without opening any image again."""

    names: np.ndarray  # [N] the path relative to the dataset's folder, or the array index
    digests: np.ndarray  # [N] 32 hex digits that depend on the content alone
    sizes: np.ndarray  # [N, 2] width and height, upright
    locations: np.ndarray  # [N] where the subclass finds each image
    mapping: PixelMapping | None = field(default=None, kw_only=True)  # `open` applies it to the images that it fits
    profiles: dict[Any, Profile] = field(default_factory=dict, kw_only=True, repr=False)  # by location, where known

    def __len__(self) -> int:
        return len(self.names)

    def take(self, indices: np.ndarray) -> Self:
        return replace(
            self,
            names=self.names[indices],
            digests=self.digests[indices],
            sizes=self.sizes[indices],
            locations=self.locations[indices],
        )

    @property
    def fingerprint(self) -> str:
        return content_hash("".join(self.digests).encode()).hexdigest()

    @property
    def mapping_key(self) -> str:
        """What a cache of their pixels or features is keyed by, beside their `cache_keys`."""
        return repr(self.mapping) if is_mapped(self.mapping) else ""

    @property
    def cache_keys(self) -> np.ndarray:
        """[N] the digests, but others for files that their tags change, since those have two readings."""
        return self.digests

    @property
    def are_changed_by_tags(self) -> bool:
        """Whether any of them is read otherwise than its stored values are."""
        return bool((self.cache_keys != self.digests).any())

    def choose_mapping(
        self, bands: Sequence[int] | None = None, value_range: Sequence[float] | None = None
    ) -> PixelMapping | None:
        """The pixel mapping for a model that learns from these images. What the user gave is kept."""
        return choose_mapping({name: self.profile(row) for row, name in enumerate(self.names)}, bands, value_range)

    def mapped(self, mapping: PixelMapping | None, *, are_foreign: bool = False) -> tuple[Self, np.ndarray, dict]:
        """The images that fit `mapping`, with it; their positions; and by name, why the others do not.

        Images that `are_foreign`, as an out-of-domain set's photographs, also stay if they need no mapping.
        """
        faults = {}
        for row in range(len(self)):
            profile = self.profile(row)
            fault = mapping.misfit(profile.type) if mapping and is_mapped(mapping) else profile.fault
            if fault and (profile.fault or not are_foreign):
                faults[row] = fault
        kept = np.delete(np.arange(len(self)), list(faults))
        return replace(self.take(kept), mapping=mapping), kept, {self.names[row]: why for row, why in faults.items()}

    def profile(self, index: int) -> Profile:
        """The type and the range of an image's values."""
        return self.profiles.get(self.locations[index], ORDINARY)

    def _mapping_for(self, index: int) -> PixelMapping | None:
        if self.mapping and is_mapped(self.mapping) and not self.mapping.misfit(self.profile(index).type):
            return self.mapping
        return None if follows_tags(self.mapping) else UNMAPPED_WITHOUT_TAGS

    @abstractmethod
    def open(self, index: int, draft_side: int | None = None) -> Image.Image:
        """The upright 8-bit RGB image at its own size, or halved down to `draft_side`."""

    def path(self, index: int) -> Path | None:
        return None


@dataclass(frozen=True, eq=False)
class FileImages(Images):
    """Files below one folder."""

    root: Path

    def path(self, index: int) -> Path:
        return self.root / self.locations[index]

    @cached_property
    def cache_keys(self) -> np.ndarray:
        keys = self.digests.copy()
        for row in self._rows_with_tags() if follows_tags(self.mapping) else ():
            keys[row] = content_hash(f"{keys[row]} by its tags".encode()).hexdigest()
        return keys

    def mapped(self, mapping: PixelMapping | None, *, are_foreign: bool = False) -> tuple[Self, np.ndarray, dict]:
        images = self
        if follows_tags(self.mapping) and not follows_tags(mapping):  # the scan followed them
            rows = [row for row in self._rows_with_tags() if self.profile(row).type != ORDINARY.type]
            earlier = zip(self.locations[rows], map_in_threads(self._profile_without_tags, rows), strict=True)
            images = replace(self, profiles=self.profiles | dict(earlier))
        return super(FileImages, images).mapped(mapping, are_foreign=are_foreign)

    def _rows_with_tags(self) -> list[int]:
        return [row for row in range(len(self)) if self.profile(row).depends_on_tags]

    def _profile_without_tags(self, index: int) -> Profile:
        try:
            return profile_of(decode(self.path(index), tags=False))[0]
        except UnreadableImage as error:
            raise DfcError(f"{self.path(index)} cannot be read as this model reads files: {error}") from error

    def open(self, index: int, draft_side: int | None = None) -> Image.Image:
        try:
            return read_image(self.path(index), draft_side, self._mapping_for(index), clips=True)
        except UnreadableImage as error:
            raise DfcError(f"{self.path(index)} was readable when the run began but is not now: {error}") from error


@dataclass(frozen=True, eq=False)
class ArrayImages(Images):
    """The rows of one array."""

    array: np.ndarray  # [rows, H, W] or [rows, H, W, C]

    @classmethod
    def of(cls, array: np.ndarray) -> Self:
        form = f"{array.dtype}{array.shape[1:]}".encode()
        return cls(
            names=texts([str(row) for row in range(len(array))]),
            digests=texts([content_hash(form + image.tobytes()).hexdigest() for image in array]),
            sizes=np.tile([array.shape[2], array.shape[1]], (len(array), 1)),
            locations=np.arange(len(array)),
            array=array,
        )

    def open(self, index: int, draft_side: int | None = None) -> Image.Image:
        return to_rgb(self._raster(index), draft_side, self._mapping_for(index))

    def profile(self, index: int) -> Profile:
        is_ordinary = self.array.dtype == np.uint8 and self.array.shape[3:] in ((), (1,), (3,))
        if not is_ordinary and self.locations[index] not in self.profiles:
            self.profiles[self.locations[index]] = profile_of(self._raster(index))[0]
        return super().profile(index)

    def _raster(self, index: int) -> Raster:
        return Raster(bands_last(self.array[self.locations[index]]), self._white)

    @cached_property
    def _white(self) -> int | None:
        # Judged from all the rows: one dark image says nothing about the depth.
        return 65535 if self.array.dtype.kind in "iu" and self.array.itemsize > 1 and self.array.max() > 255 else None


@dataclass(frozen=True, eq=False)
class FeatureRows(ArrayImages):
    """A user's rows of features, which stand in for images and have no pixels to check."""
