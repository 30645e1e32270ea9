"""Frozen features by image content, in shards that are written once and never changed.

No shard is ever edited, so concurrent runs need no lock, and the cache works on a network file system.
"""

import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from dfc.errors import DfcError
from dfc.features.tensor_file import DamagedFile, read_about, read_tensors, write_tensors
from dfc.locations import cache_folder
from dfc.ood.record import Spaces

Rows = dict[str, dict[str, np.ndarray]]  # image digest -> space -> its row


def rows_by_digest(digests: Sequence[str], spaces: Spaces) -> Rows:
    """The same features, image by image."""
    arrays = {name: values.numpy() for name, values in spaces.items()}
    return {digest: {name: array[row] for name, array in arrays.items()} for row, digest in enumerate(digests)}


class FeatureCache:
    """The features of one encoder, which `key` stands for."""

    def __init__(self, key: str) -> None:
        self.key, self.folder = key, cache_folder("features-2") / key
        self._rows: dict[Path, dict[str, int]] = {}  # shard -> digest -> row

    def read(self, digests: Iterable[str]) -> Rows:
        """The features of those images that the cache has."""
        wanted = set(digests)
        found: Rows = {}
        for shard in sorted(self.folder.glob("*.safetensors")):
            try:
                if hits := list(wanted & self._rows_of(shard).keys()):
                    rows = [self._rows[shard][digest] for digest in hits]
                    found |= rows_by_digest(hits, {name: part[rows] for name, part in read_tensors(shard).items()})
                    wanted.difference_update(hits)
            except DamagedFile:
                shard.unlink(missing_ok=True)  # its images are simply computed again
        return found

    def write(self, digests: Sequence[str], spaces: Spaces) -> None:
        """Add a shard."""
        try:
            write_tensors(self.folder / f"{uuid.uuid4().hex}.safetensors", spaces, list(digests))
        except DfcError as error:
            raise DfcError(f"{error} This is the cache: set DFC_CACHE to a writable folder with room.") from error

    def _rows_of(self, shard: Path) -> dict[str, int]:
        if shard not in self._rows:
            self._rows[shard] = {digest: row for row, digest in enumerate(read_about(shard))}
        return self._rows[shard]
