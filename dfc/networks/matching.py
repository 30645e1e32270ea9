"""Whether a file's tensors are a network's: all of its body, and nothing else but a head."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from torch import Tensor

from dfc.errors import DfcError

# Classification heads under their usual names, and the token that only masked pretraining reads.
SPARE = re.compile(r"(fc|heads?|head_dist|classifier|last_linear|AuxLogits)\.|(.*\.)?mask_token$")


def check_match(
    path: Path,
    name: str,
    loaded: Mapping[str, Tensor],
    *,
    missing: Iterable[str] = (),
    unexpected: Iterable[str] = (),
    misshapen: Iterable[str] = (),
) -> None:
    """Refuse the file at `path`, from which the network `name` is to take `loaded`, unless all is well."""
    faults: dict[str, Collection[str]] = {
        # BatchNorm's counter is no weight, and old files lack it.
        "missing": [key for key in missing if not key.endswith("num_batches_tracked")],
        "with no place in the network": [key for key in unexpected if not SPARE.match(key)],
        "of another shape or type": list(misshapen),
    }
    if found := [_count(keys, fault) for fault, keys in faults.items() if keys]:
        raise DfcError(
            f"The weights in {path} do not fit {name}: {'; '.join(found)}. Name the model that they were saved from."
        )
    if broken := [key for key, tensor in loaded.items() if not tensor.isfinite().all()]:
        raise DfcError(
            f"The weights in {path} are unusable: {_count(broken, 'with NaN or infinite values')}. "
            "Their training may have diverged; take an earlier checkpoint."
        )


def _count(keys: Collection[str], fault: str) -> str:
    return f"{len(keys)} tensor{'s' * (len(keys) != 1)} {fault} (such as {min(keys)!r})"
