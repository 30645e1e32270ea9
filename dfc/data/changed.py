"""A set of images as they would be after a small change. They are made when they are opened, and cached like any."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from dfc.data.images import Images, content_hash, texts
from dfc.data.pixels import changes


@dataclass(frozen=True, eq=False)
class ChangedImages(Images):
    """`locations` are rows of `originals`."""

    originals: Images
    change: Callable[[Image.Image, np.random.Generator], Image.Image]
    draft_side: int | None = None

    @classmethod
    def shifted(cls, originals: Images, shift: str) -> Self:
        """Each image under one of the `SHIFTS`."""
        return cls._of(originals, np.arange(len(originals)), [shift] * len(originals), _Shift(shift))

    @classmethod
    def varied(cls, originals: Images, rows: np.ndarray, kinds: Collection[str], side: int) -> Self:
        """A random copy for each of the `rows`, which may repeat, for a network that sees `side` pixels."""
        recipes = [f"{sorted(kinds)} {side} {place}" for place in range(len(rows))]
        return cls._of(originals, rows, recipes, _Variation(tuple(kinds), 2 * side), 2 * side)

    @classmethod
    def _of(
        cls, originals: Images, rows: np.ndarray, recipes: list[str], change: Callable, draft_side: int | None = None
    ) -> Self:
        pairs = zip(originals.cache_keys[rows], recipes, strict=True)
        digests = texts([content_hash(f"{digest} {how} {_code()}".encode()).hexdigest() for digest, how in pairs])
        columns = originals.names[rows], digests, originals.sizes[rows], rows
        return cls(*columns, originals, change, draft_side, mapping=originals.mapping)

    def open(self, index: int, draft_side: int | None = None) -> Image.Image:
        image = self.originals.open(self.locations[index], self.draft_side)
        # Drawn by position, so that the same pictures in another file format get the same changes.
        return self.change(image, np.random.default_rng(index))


@dataclass(frozen=True)
class _Shift:
    name: str

    def __call__(self, image: Image.Image, _: np.random.Generator) -> Image.Image:
        return changes.SHIFTS[self.name](image)


@dataclass(frozen=True)
class _Variation:
    kinds: tuple[str, ...]
    side: int  # a larger image is reduced first, since changing pixels that the network never sees is wasted time

    def __call__(self, image: Image.Image, random: np.random.Generator) -> Image.Image:
        return changes.varied(image.reduce(max(1, min(image.size) // self.side)), self.kinds, random)


@cache
def _code() -> str:
    """So that a cache never serves the result of another release's changes."""
    return content_hash(Path(changes.__file__).read_bytes()).hexdigest()
