"""Frozen features by image content, in shards that are written once and never changed.

No shard is ever edited, so concurrent runs need no lock, and the cache works on a network file system.
"""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from dfc.common.locations import cache_folder
from dfc.data.cache import make_room, mark_used
from dfc.errors import DfcError
from dfc.features.tensor_file import DamagedFile, read_about, read_tensors, write_tensors
from dfc.ood.features import Spaces


class Shard(NamedTuple):
    """The features of some images."""

    digests: Sequence[str]
    spaces: Spaces


class FeatureCache:
    """The features of one encoder, which `key` stands for."""

    def __init__(self, key: str) -> None:
        self.key, self.folder = key, cache_folder("features-2") / key
        self._rows: dict[Path, dict[str, int]] = {}  # shard -> digest -> row

    def read(self, digests: Iterable[str]) -> Iterator[Shard]:
        """The features of those images that the cache has, one file at a time."""
        wanted = set(digests)
        for shard in sorted(self.folder.glob("*.safetensors")):
            try:
                if hits := list(wanted & self._rows_of(shard).keys()):
                    mark_used(shard)
                    rows = [self._rows[shard][digest] for digest in hits]
                    yield Shard(hits, {name: part[rows] for name, part in read_tensors(shard).items()})
                    wanted.difference_update(hits)
            except DamagedFile:
                shard.unlink(missing_ok=True)  # its images are simply computed again

    def write(self, digests: Sequence[str], spaces: Spaces) -> None:
        """Add a shard."""
        make_room(sum(values.nbytes for values in spaces.values()))
        try:
            write_tensors(self.folder / f"{uuid.uuid4().hex}.safetensors", spaces, list(digests))
        except DfcError as error:
            raise DfcError(f"{error} This is the cache: set DFC_CACHE to a writable folder with room.") from error

    def _rows_of(self, shard: Path) -> dict[str, int]:
        if shard not in self._rows:
            self._rows[shard] = {digest: row for row, digest in enumerate(read_about(shard))}
        return self._rows[shard]
