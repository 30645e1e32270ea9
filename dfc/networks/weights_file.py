"""Reading tensors out of whatever people save them in, without running any code from the file."""

import logging
import pickle
import zipfile
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file
from torch import Tensor

from dfc.errors import DfcError
from dfc.networks.adapters import has_peft_adapters, merge_adapters, peft_refusal

log = logging.getLogger(__name__)

_WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "network", "weights")


@dataclass(frozen=True)
class WeightsFile:
    """A file's tensors by name, taken out of their wrapper, and with LoRA's adapters merged."""

    path: Path
    tensors: dict[str, Tensor]
    wrapper: str  # the entry that held them, if any
    blueprint: dict[str, Any] | None  # the network, if this is one of dfc's checkpoints

    @classmethod
    def read(cls, path: Path) -> Self:
        """Large files are mapped, so that reading one for its blueprint alone is cheap."""
        content = _load(path)
        if not isinstance(content, Mapping):
            content = {}
        wrapper = next((key for key in _WRAPPERS if isinstance(content.get(key), Mapping)), "")
        tensors = _flatten(content[wrapper] if wrapper else content)
        if not tensors:
            raise DfcError(
                f"{path} holds no named tensors. A pickled model is not opened, since that would run its code: "
                "save `model.state_dict()` instead."
            )
        if has_peft_adapters(tensors):
            raise peft_refusal(path)
        network = content.get("network")
        is_ours = isinstance(network, dict) and isinstance(network.get("backbone"), str)
        return cls(path, merge_adapters(tensors), wrapper, network if is_ours else None)

    def tensors_for(self, names: Collection[str]) -> dict[str, Tensor]:
        """The tensors of the network that has these `names`, without the prefix that the file gives them."""
        prefix = self.prefix_of(names)
        tensors = self._under(prefix)
        inferred = [f"inside {self.wrapper!r}"] if self.wrapper else []
        if prefix:
            inferred.append(f"under the prefix {prefix!r}")
        if others := [key for key in self.tensors if not key.startswith(prefix)]:
            inferred.append(f"leaving out {len(others)} others such as {others[0]!r}")
        if inferred:
            log.info(f"Reading {self.path}: {len(tensors)} tensors {', '.join(inferred)}.")
        return tensors

    def _under(self, prefix: str) -> dict[str, Tensor]:
        return {key.removeprefix(prefix): value for key, value in self.tensors.items() if key.startswith(prefix)}

    def prefix_of(self, names: Collection[str]) -> str:
        """What the file puts before the `names` of a network's tensors."""
        sizes: Counter[str] = Counter()
        matches: Counter[str] = Counter()
        for key in self.tensors:
            for prefix in ["", *(key[: at + 1] for at, character in enumerate(key) if character == ".")]:
                sizes[prefix] += 1
                matches[prefix] += key.removeprefix(prefix) in names
        # One block of a network can repeat the names of the whole, as a ResNet's do `conv1` and `bn1`.
        candidates = [prefix for prefix in sizes if 2 * sizes[prefix] >= min(len(names), len(self.tensors))]
        most = max(matches[prefix] for prefix in candidates)
        if not most:  # a layout that the library may still know how to rename
            return max((prefix for prefix in sizes if sizes[prefix] == len(self.tensors)), key=len)
        chosen, *rivals = (prefix for prefix in candidates if matches[prefix] == most)
        for rival in rivals:
            if not _are_equal(self._under(chosen), self._under(rival)):
                raise DfcError(
                    f"{self.path} holds two different networks that would fit, under {chosen!r} and {rival!r}. "
                    "Save the one that you mean in a file of its own."
                )
        return chosen


class _Inert:
    """Stands in for every class and function that a checkpoint names: its paths, settings and NumPy numbers."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def _load(path: Path) -> object:
    try:
        with path.open("rb") as file:
            if file.read(9)[8:] == b"{":  # the hub's cache keeps files under their hashes, so the suffix may be gone
                return load_file(path)
        is_zip = zipfile.is_zipfile(path)  # files from before torch 1.6 are not
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
        with torch.serialization.safe_globals([(_Inert, name) for name in foreign]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except OSError as error:
        raise DfcError(f"{path} is damaged, or cannot be read: {error}") from error
    except pickle.UnpicklingError as error:
        raise DfcError(
            f"{path} is damaged, or holds objects that cannot be read without running code from it. "
            "Save `model.state_dict()` alone."
        ) from error
    except Exception as error:  # torch passes on whatever its zip reader and unpickler raise
        raise DfcError(f"{path} is damaged, or is not a file of weights.") from error


def _flatten(content: Mapping, prefix: str = "") -> dict[str, Tensor]:
    """Dotted names, so that an unknown wrapper becomes one more prefix."""
    tensors: dict[str, Tensor] = {}
    for key, value in content.items():
        if isinstance(value, Mapping):
            tensors |= _flatten(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor):
            tensors[f"{prefix}{key}".replace("_orig_mod.", "")] = value  # torch.compile adds it at any depth
    return tensors


def _are_equal(one: dict[str, Tensor], other: dict[str, Tensor]) -> bool:
    return all(torch.equal(one[key], other[key]) for key in one.keys() & other.keys())
