"""A guard on disk: guard.json, and the safetensors file that it names. Nothing is pickled.

The tensors are written first, under a name of their own, so replacing guard.json switches guards in one step.
"""

import hashlib
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from dfc.errors import DfcError
from dfc.features.encoder import Device, choose_device
from dfc.files import refuse_foreign, write_file
from dfc.guard.descriptions import States, describe, rebuild
from dfc.guard.gallery import Gallery
from dfc.guard.layered_judge import LayeredJudge
from dfc.guard.memory import Memory
from dfc.guard.state import GuardState
from dfc.guard.trial import Trial
from dfc.guard.version1_judge import Version1Judge
from dfc.locations import turn_at
from dfc.ood.detectors.fused import DOMAIN_TERM, Fused
from dfc.ood.suite import make_detector
from dfc.runs.folder import RunFolder

FORMAT_VERSION = 2
_DESCRIPTION = "guard.json"


def holds_guard(folder: Path) -> bool:
    """Whether there is a guard in that very folder."""
    return (folder / _DESCRIPTION).is_file()


def check_destination(folder: Path) -> None:
    """Refuse a place where a guard would replace a user's file, or would never be found."""
    if (run := RunFolder(folder)).exists:
        raise DfcError(f"{folder} is a run, whose own guard is {run.guard}. Save there to replace it, or elsewhere.")
    if folder.exists() and not folder.is_dir():
        raise DfcError(f"{folder} is a file, and a guard is a folder. Choose another name.")
    refuse_foreign(folder / _DESCRIPTION, b'"tensors_sha256"', "a guard's description")


def save(contents: GuardState, folder: Path) -> None:
    """Replace any guard that is there."""
    check_destination(folder)
    gallery = contents.gallery
    encoders, states = (None, {}) if contents.encoders is None else describe(contents.encoders, contents.recipe)
    states["judge"] = contents.judge.state_dict()
    states["gallery"] = {name: value for name, value in vars(gallery).items() if isinstance(value, Tensor)}
    rehearsal = {} if contents.rehearsal is None else vars(contents.rehearsal)
    states["rehearsal"] = {name: value for name, value in rehearsal.items() if isinstance(value, Tensor)}
    states["memory"] = {} if contents.memory is None else contents.memory.state
    content = safetensors.torch.save(_joined(states))
    digest = hashlib.sha256(content).hexdigest()
    description = {
        "format_version": FORMAT_VERSION,
        "tensors_sha256": digest,
        "classes": contents.classes,
        "false_alarm_rate": float(contents.false_alarm_rate),
        "encoders": encoders,
        "terms": dict(contents.judge.terms),
        "gallery": {"root": gallery.root, "names": gallery.names, "labels": gallery.labels},
        "rehearsal": {name: value for name, value in rehearsal.items() if not isinstance(value, Tensor)},
    }
    description["checksum"] = _checksum(description)
    tensor_file = _tensor_file(folder, digest)
    # Two saves take turns, or each could delete the tensors that the other's description names.
    with turn_at(folder):
        write_file(tensor_file, content)
        write_file(folder / _DESCRIPTION, json.dumps(description, indent=1))
        for earlier in set(folder.glob(f"guard-{'[0-9a-f]' * 12}.safetensors")) - {tensor_file}:
            earlier.unlink()


def load(folder: Path, module: nn.Module | None = None, device: Device = None) -> GuardState:
    """`folder` is a guard's, or a run's."""
    if (run := RunFolder(folder)).exists:
        folder = run.guard
    if folder.is_file():
        raise DfcError(f"{folder} is a file, and this needs a guard's folder. An exported guard can only score.")
    if not holds_guard(folder):
        raise DfcError(f"{folder} is not a guard: it has no {_DESCRIPTION}.")
    chosen = choose_device(device, module)
    try:
        description = _read_description(folder)
        content = _tensor_file(folder, description["tensors_sha256"]).read_bytes()
        if hashlib.sha256(content).hexdigest() != description["tensors_sha256"]:
            raise ValueError("its tensors do not match their checksum")
        with torch.random.fork_rng(devices=[]):  # building networks would use up the caller's random numbers
            contents = _build(description, _by_part(safetensors.torch.load(content)), module, chosen)
    except (ValueError, KeyError, TypeError, IndexError, RuntimeError, FileNotFoundError) as error:
        cause = f"{type(error).__name__}: {str(error)[:300]}"
        raise DfcError(f"The guard in {folder} is damaged ({cause}). Copy the whole folder again.") from error
    if contents.encoders is not None:
        contents.encoders.to(chosen)
    return contents


def _read_description(folder: Path) -> dict[str, Any]:
    description = json.loads((folder / _DESCRIPTION).read_bytes())
    if (version := description["format_version"]) > FORMAT_VERSION:
        raise DfcError(f"{folder} has format version {version}, which is newer than this dfc reads. Upgrade dfc.")
    if version == 1:
        return _from_version_1(description)
    if description.pop("checksum") != _checksum(description):
        raise ValueError(f"{_DESCRIPTION} does not match its checksum")
    return description


def _from_version_1(description: dict[str, Any]) -> dict[str, Any]:
    """Version 1 listed the networks' preprocessing by position. Its tensors have today's names."""
    networks = {"domain": {"name": description["domain_network"], "architecture": None}}
    if description["classifier"] is not None:
        networks["classifier"] = description["classifier"]
    views = dict(zip(networks, description["preprocessing"], strict=True))
    return description | {
        "encoders": {role: {"network": networks[role], "preprocessing": views[role]} for role in views}
    }


def _build(description: dict[str, Any], states: States, module: nn.Module | None, device: torch.device) -> GuardState:
    described = description["encoders"]
    if described is None and module is not None:
        raise DfcError("This guard was fitted on arrays; load it without `classifier`.")
    encoders = None if described is None else rebuild(described, states, module)
    recipe = (described or {}).get("classifier", {}).get("network", {}).get("recipe")
    kind = Version1Judge if DOMAIN_TERM in description["terms"] else LayeredJudge
    judge = kind(Fused(description["terms"], make_detector))
    judge.load_state_dict(states["judge"])
    gallery = Gallery(**(description["gallery"] | states["gallery"]))
    rehearsal = Trial(**(description["rehearsal"] | states["rehearsal"])) if description.get("rehearsal") else None
    classes, rate = description["classes"], description["false_alarm_rate"]
    memory = Memory(states["memory"]) if states["memory"] else None
    return GuardState(encoders, judge, classes, gallery, rate, device, recipe, rehearsal, memory)


def _joined(states: States) -> dict[str, Tensor]:
    tensors = {}
    for part, state in states.items():
        for name, tensor in state.items():
            tensors[f"{part}.{name}"] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
    return tensors


def _by_part(tensors: dict[str, Tensor]) -> States:
    states: States = defaultdict(dict)
    for key, tensor in tensors.items():
        part, _, name = key.partition(".")
        states[part][name] = tensor
    return states


def _checksum(description: dict[str, Any]) -> str:
    as_read = json.loads(json.dumps(description))  # so that tuples and numeric keys count as they will be read
    return hashlib.sha256(json.dumps(as_read).encode()).hexdigest()


def _tensor_file(folder: Path, digest: str) -> Path:
    return folder / f"guard-{bytes.fromhex(digest).hex()[:12]}.safetensors"
