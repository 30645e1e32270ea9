"""A safetensors file with a JSON description, both under checksums."""

import json
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dfc.common.files import replacing
from dfc.errors import DfcError


class DamagedFile(DfcError):
    """The file is missing, cut short or changed since it was written."""


def write_tensors(path: Path, tensors: Mapping[str, Tensor], about: Any) -> None:
    """Write the file whole. `about` is anything that JSON can hold."""
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    header = json.dumps({"about": about, "checksums": {name: _checksum(value) for name, value in on_host.items()}})
    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors may make a file that its owner alone can read
        try:
            save_file(on_host, partial, {"dfc": header, "crc32": str(zlib.crc32(header.encode()))})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        partial.chmod(mode)


def read_about(path: Path) -> Any:
    """The description alone, which is quick whatever the file's size."""
    with _opened(path) as (_, header):
        return header["about"]


def read_tensors(path: Path, names: Collection[str] | None = None) -> dict[str, Tensor]:
    """Those tensors, or all."""
    with _opened(path) as (file, header):
        tensors = {name: file.get_tensor(name) for name in header["checksums"] if names is None or name in names}
        if any(_checksum(tensor) != header["checksums"][name] for name, tensor in tensors.items()):
            raise ValueError("its tensors do not match their checksum")
        return tensors


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if str(zlib.crc32(metadata.get("dfc", "").encode())) != metadata.get("crc32"):
                raise ValueError("its description does not match its checksum")
            yield file, json.loads(metadata["dfc"])
    except (SafetensorError, FileNotFoundError, ValueError) as error:
        raise DamagedFile(f"{path} is damaged ({error}).") from error


def _checksum(tensor: Tensor) -> int:
    form = zlib.crc32(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    return zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, form)
