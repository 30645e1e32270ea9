"""Frozen features by image content, in shards that are written once and never changed.

No shard is ever edited, so concurrent runs need no lock, and the cache works on a network file system.
"""

import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from dfc.files import write_file
from dfc.locations import cache_root


class FeatureCache:
    def __init__(self, key: str) -> None:
        self.folder = cache_root() / "features-1" / key
        self._rows: dict[Path, dict[str, int]] = {}  # shard -> digest -> row

    def read(self, digests: Iterable[str]) -> dict[str, np.ndarray]:
        """The features of those images that the cache has."""
        wanted = set(digests)
        found: dict[str, np.ndarray] = {}
        for shard in sorted(self.folder.glob("*.safetensors")):
            try:
                if hits := wanted & self._rows_of(shard).keys():
                    with safe_open(shard, "np") as content:
                        features = content.get_tensor("features")[[self._rows[shard][digest] for digest in hits]]
                    found |= dict(zip(hits, features, strict=True))
                    wanted -= hits
            except (SafetensorError, FileNotFoundError):
                shard.unlink(missing_ok=True)  # damaged from outside; its images are simply computed again
        return found

    def write(self, digests: Sequence[str], features: np.ndarray) -> None:
        keys = np.frombuffer(bytes.fromhex("".join(digests)), np.uint8).reshape(len(digests), -1)
        write_file(self.folder / f"{uuid.uuid4().hex}.safetensors", save({"digests": keys, "features": features}))

    def _rows_of(self, shard: Path) -> dict[str, int]:
        if shard not in self._rows:
            with safe_open(shard, "np") as content:
                self._rows[shard] = {key.tobytes().hex(): row for row, key in enumerate(content.get_tensor("digests"))}
        return self._rows[shard]
