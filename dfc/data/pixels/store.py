"""Batches of pixels: decoded once into a memory-mapped file that ranks and seeds share, or streamed."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from dfc.data.images import Images, content_hash
from dfc.data.pixels.preprocessing import Preprocessing
from dfc.data.pixels.threads import map_in_threads
from dfc.files import remove_partials, replacing
from dfc.locations import cache_root
from dfc.progress import progress_bar


class Pixels:
    """Indexed by an array of positions; gives uint8 [B, 3, S, S]. This base decodes on every access."""

    def __init__(self, images: Images, preprocessing: Preprocessing) -> None:
        self.images = images
        self.preprocessing = preprocessing

    def __getitem__(self, indices: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.stack(list(self._decode(indices))))

    def _decode(self, indices: Iterable[int]) -> Iterator[np.ndarray]:
        return map_in_threads(lambda index: self.preprocessing(self.images.open(index)), indices)


class StoredPixels(Pixels):
    def __init__(self, images: Images, preprocessing: Preprocessing) -> None:
        super().__init__(images, preprocessing)
        key = content_hash(f"{images.fingerprint}{preprocessing}".encode()).hexdigest()
        self.file: Path = cache_root() / "pixels-1" / f"{key}.u8"
        with FileLock(self.file.with_suffix(".lock")):
            if not self.file.exists() or self.file.stat().st_size != _bytes_needed(images, preprocessing):
                self._write()

    def __getitem__(self, indices: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(self._mapped[indices])

    def __getstate__(self) -> dict[str, Any]:
        # Pickling the map for a spawned loader worker would copy the whole store.
        return {name: value for name, value in vars(self).items() if name != "_mapped"}

    @cached_property
    def _mapped(self) -> np.ndarray:
        size = self.preprocessing.size
        return np.memmap(self.file, np.uint8, "r", shape=(len(self.images), 3, size, size))

    def _write(self) -> None:
        remove_partials(self.file.parent, self.file.name)
        # Plain writes: through a memory map, a full disk would be a bus error.
        count = len(self.images)
        with replacing(self.file) as partial, partial.open("wb") as file, progress_bar("Decoding", count) as bar:
            for pixels in self._decode(range(count)):
                file.write(pixels.tobytes())
                bar.update()


def open_pixels(images: Images, preprocessing: Preprocessing, max_store_gb: float) -> Pixels:
    fits = _bytes_needed(images, preprocessing) <= max_store_gb * 1e9
    return StoredPixels(images, preprocessing) if fits else Pixels(images, preprocessing)


def _bytes_needed(images: Images, preprocessing: Preprocessing) -> int:
    return len(images) * 3 * preprocessing.size**2
