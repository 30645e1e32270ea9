"""Batches of pixels: decoded once into a memory-mapped file that ranks and seeds share, or streamed."""

import logging
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dfc.common.files import remove_partials, replacing
from dfc.common.locations import cache_folder
from dfc.common.progress import progress_bar
from dfc.data.cache import holding, keep_for, keep_latest, make_room, size_limit
from dfc.data.images import FileImages, Images, content_hash
from dfc.data.pixels.preprocessing import Preprocessing
from dfc.data.pixels.threads import map_in_threads

log = logging.getLogger(__name__)

_CHECKSUM_BYTES = 4
_EARLIER_STORES = 2  # of one folder at one size: other samples of it, or what it held before images were added


class Pixels:
    """Indexed by an array of positions; gives uint8 [B, 3, S, S]. This base decodes on every access."""

    def __init__(self, images: Images, preprocessing: Preprocessing) -> None:
        self.images = images
        self.preprocessing = preprocessing

    def __getitem__(self, indices: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.stack(list(self._decode(indices))))

    def _decode(self, indices: Iterable[int]) -> Iterator[np.ndarray]:
        view = self.preprocessing
        return map_in_threads(lambda index: view(self.images.open(index, view.draft_side)), indices)


class StoredPixels(Pixels):
    """The file holds a record for each image: its pixels, then their checksum.

    A process checks a record when it first reads it, so that opening even a large store reads nothing.
    """

    def __init__(self, images: Images, preprocessing: Preprocessing) -> None:
        super().__init__(images, preprocessing)
        contents = content_hash("".join(images.cache_keys).encode()).hexdigest()
        self._key = content_hash(f"{contents}{images.mapping_key}{preprocessing}".encode()).hexdigest()
        self._record_bytes = 3 * preprocessing.size**2 + _CHECKSUM_BYTES
        self._checked = np.zeros(len(images), dtype=bool)
        folder, size = cache_folder("pixels-2"), len(images) * self._record_bytes
        source = images.root if isinstance(images, FileImages) else self._key
        series = content_hash(f"{source!r}{preprocessing}".encode()).hexdigest()[:8]
        self.file: Path = folder / f"{self._key}.{series}.u8"
        with holding(self.file):
            self.file = next(folder.glob(f"{self._key}*.u8"), self.file)  # the same images may have lain elsewhere
            if not self.file.exists() or self.file.stat().st_size != size:
                keep_latest(folder.glob(f"*.{series}.u8"), _EARLIER_STORES)
                make_room(size)
                self._write()
            keep_for(self, self.file)

    def __getitem__(self, indices: np.ndarray) -> torch.Tensor:
        positions = np.asarray(indices)
        unchecked = np.unique(positions[~self._checked[positions]] % len(self.images))
        if damaged := [position for position in unchecked.tolist() if not self._is_intact(position)]:
            self._mend(damaged)
        self._checked[unchecked] = True
        size = self.preprocessing.size
        return torch.from_numpy(self._mapped[positions, :-_CHECKSUM_BYTES].reshape(*positions.shape, 3, size, size))

    def __getstate__(self) -> dict[str, Any]:
        # Pickling the map for a spawned loader worker would copy the whole store.
        return {name: value for name, value in vars(self).items() if name != "_mapped"}

    @cached_property
    def _mapped(self) -> np.ndarray:
        return np.asarray(np.memmap(self.file, np.uint8, "r", shape=(len(self.images), self._record_bytes)))

    def _checksum(self, position: int, pixels: bytes | memoryview) -> bytes:
        # Begun from the record's identity, so that a whole record in the wrong place fails too.
        start = zlib.crc32(f"{self._key}{position}".encode())
        return zlib.crc32(pixels, start).to_bytes(_CHECKSUM_BYTES, "little")

    def _is_intact(self, position: int) -> bool:
        record = self._mapped[position].data
        return self._checksum(position, record[:-_CHECKSUM_BYTES]) == record[-_CHECKSUM_BYTES:]

    def _records(self, positions: Sequence[int]) -> Iterator[bytes]:
        for position, pixels in zip(positions, self._decode(positions), strict=True):
            content = pixels.tobytes()
            yield content + self._checksum(position, content)

    def _write(self) -> None:
        remove_partials(self.file.parent, self.file.name)
        # Plain writes: through a memory map, a full disk would be a bus error.
        count = len(self.images)
        with replacing(self.file) as partial, partial.open("wb") as file, progress_bar("Decoding", count) as bar:
            for record in self._records(range(count)):
                file.write(record)
                bar.update()

    def _mend(self, positions: list[int]) -> None:
        """In place, since other processes have the file mapped. A write cut short fails its checksum again."""
        log.warning(f"{len(positions):,} image(s) were damaged in the cache, and are decoded again into {self.file}.")
        with holding(self.file), self.file.open("r+b") as file:
            for position, record in zip(positions, self._records(positions), strict=True):
                file.seek(position * self._record_bytes)
                file.write(record)
        del self._mapped  # another job may have replaced the file since it was mapped


def open_pixels(images: Images, preprocessing: Preprocessing, max_store_gb: float) -> Pixels:
    """Stored pixels if they fit in `max_store_gb` and in the cache, or else streamed ones."""
    fits = len(images) * 3 * preprocessing.size**2 <= min(max_store_gb * 1e9, size_limit())
    return StoredPixels(images, preprocessing) if fits else Pixels(images, preprocessing)
