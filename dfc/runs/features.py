"""A run's stored features: a safetensors file for each set, with a tensor for each space."""

import json
import zlib
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import torch

from dfc.errors import DfcError
from dfc.features.sets import Listing
from dfc.features.tensor_file import DamagedFile, read_about, read_tensors, write_tensors
from dfc.ood.features import Features, Head

FORMAT_VERSION = 1
_LISTING, _HEAD = ".listing", (".head.weight", ".head.bias")  # the tensors that are no space


@dataclass(frozen=True)
class Origin:
    """What a set's features were made from, so that stale ones are never used."""

    request: dict[str, Any]  # the settings that chose its images; empty for a part of the dataset
    filter: dict[str, Any] | None  # the settings that chose the frozen network, if that saw the set
    encoders: dict[str, str]  # fingerprints by role
    offers: list[str]


class FeatureStore:
    """The files in one folder. With a `scratch` folder, what is written goes there instead, and is read from there."""

    def __init__(self, folder: Path, scratch: Path | None = None) -> None:
        self.folder, self._written_to = folder, scratch or folder

    def write(self, listing: Listing, features: Features, origin: Origin) -> None:
        """Store a set, in the place of any of that name."""
        columns = {column.name: getattr(listing, column.name) for column in fields(Listing)}
        text = json.dumps(columns, default=np.ndarray.tolist)  # a tensor, since a header holds 100 MB at most
        tensors = features.spaces | {
            _LISTING: torch.frombuffer(bytearray(zlib.compress(text.encode(), 1)), dtype=torch.uint8)
        }
        if features.head is not None:
            tensors |= dict(zip(_HEAD, features.head, strict=True))
        about = {"format_version": FORMAT_VERSION, "name": listing.name, "origin": asdict(origin)}
        write_tensors(self._written_to / self.file(listing.name).name, tensors, about)

    def origin(self, name: str) -> Origin | None:
        """None for a set that is not stored."""
        if not self.file(name).exists():
            return None
        about = read_about(self.file(name))
        if about["format_version"] > FORMAT_VERSION:
            raise DfcError(f"{self.file(name)} has a format that is newer than this dfc reads. Upgrade dfc.")
        return Origin(**about["origin"]) if about["name"] == name else None  # some file systems ignore case

    def listing(self, name: str) -> Listing:
        """Its images, without reading their features."""
        packed = read_tensors(self.file(name), [_LISTING])[_LISTING]
        columns = json.loads(zlib.decompress(packed.numpy().tobytes()))
        for key, value in columns.items():
            if isinstance(value, list):
                columns[key] = np.array(value, dtype=object if isinstance(value[0], str) else np.int64)
        return Listing(**columns)

    def read(self, listing: Listing) -> Features:
        """The features of a listing that this store gave."""
        tensors = read_tensors(self.file(listing.name))
        head = Head(*(tensors[name] for name in _HEAD)) if _HEAD[0] in tensors else None
        spaces = {name: values for name, values in tensors.items() if name not in (_LISTING, *_HEAD)}
        return Features.of(spaces, labels=listing.labels, head=head, samples=listing.samples)

    def clear(self) -> None:
        """Delete the sets, and no other file."""
        for file in self.folder.glob("*.safetensors"):
            try:
                read_about(file)
            except DamagedFile:
                continue
            file.unlink()

    def file(self, name: str) -> Path:
        """Where a set is, whatever its name holds."""
        written = self._written_to / f"{quote(name, safe='')}.safetensors"
        return written if written.exists() else self.folder / written.name
