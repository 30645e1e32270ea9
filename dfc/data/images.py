"""An ordered set of readable images, whether they are files or rows of an array."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from dfc.data.pixels.decoding import UnreadableImage, read_image, to_8_bits, to_rgb, white_level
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

    def open(self, index: int, draft_side: int | None = None) -> Image.Image:
        try:
            return read_image(self.path(index), draft_side)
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
        return to_rgb(to_8_bits(self.array[self.locations[index]], self._white), draft_side)

    @cached_property
    def _white(self) -> int:
        # Judged from all the rows: one dark image says nothing about the depth.
        return white_level(self.array)
