"""An ordered set of readable images, whether they are files or rows of an array."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image


class Images(ABC):
    names: np.ndarray  # [N] str objects: the path relative to the dataset's folder, or the array index
    digests: np.ndarray  # [N] str objects: 32 hex digits that depend on the content alone
    sizes: np.ndarray  # [N, 2] int: width and height as `open` gives them

    def __len__(self) -> int:
        return len(self.names)

    @abstractmethod
    def open(self, index: int) -> Image.Image:
        """The upright 8-bit RGB image at its own size. Safe to call from several threads."""

    @abstractmethod
    def take(self, indices: np.ndarray) -> Self:
        """The images at `indices`, in that order."""

    @abstractmethod
    def path(self, index: int) -> Path | None:
        """The image's own file, if it has one."""
