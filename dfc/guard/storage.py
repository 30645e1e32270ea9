"""A guard on disk: guard.json, and the safetensors file that it names. Nothing is pickled.

The tensors are written first, under a name of their own, so replacing guard.json switches guards in one step.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from dfc.common.files import refuse_foreign, write_file
from dfc.common.locations import turn_at
from dfc.errors import DfcError
from dfc.features.encoder import Device, choose_device
from dfc.guard import legacy
from dfc.guard.blank import stored_rule
from dfc.guard.gallery import Gallery
from dfc.guard.networks import States, build_encoders, describe_encoders
from dfc.guard.results import EvaluationResult
from dfc.guard.scorer import Scorer
from dfc.guard.state import Examples, GuardState
from dfc.ood.detectors.fused import DOMAIN_TERM, Fused
from dfc.ood.features import Features
from dfc.ood.suite import make_detector
from dfc.runs.folder import RunFolder

FORMAT_VERSION = 4
_DESCRIPTION = "guard.json"
_SETTINGS = (
    "classes",
    "fitted_classes",
    "false_alarm_rate",
    "per_class",
    "groups_scenes",
    "is_tuned",
    "uncovered",
    "fixed_alarms",
    "junk_shares",
    "tolerates",
    "site",
)

Versions = dict[Path, str]  # for the folder that a guard was loaded from, the digest of what it last saw there


def holds_guard(folder: Path) -> bool:
    """Whether there is a guard in that very folder."""
    return (folder / _DESCRIPTION).is_file()


def check_destination(folder: Path, *, overwrite: bool = True) -> None:
    """Refuse a place where a guard would replace a user's file, or would never be found."""
    if (run := RunFolder(folder)).exists:
        raise DfcError(f"{folder} is a run, whose own guard is {run.guard}. Save there to replace it, or elsewhere.")
    if folder.exists() and not folder.is_dir():
        raise DfcError(f"{folder} is a file, and a guard is a folder. Choose another name.")
    refuse_foreign(folder / _DESCRIPTION, b'"tensors_sha256"', "a guard's description")
    if holds_guard(folder) and not overwrite:
        raise DfcError(f"{folder} already holds a guard. Choose another --out, or add --overwrite.")


def save(state: GuardState, folder: Path, *, overwrite: bool = True, versions: Versions | None = None) -> None:
    """Write it. A guard that has changed since `versions` noted it is not replaced, since that change would be lost."""
    check_destination(folder, overwrite=overwrite)
    gallery, versions = state.gallery.with_digests(), {} if versions is None else versions
    encoders, states = (None, {}) if state.encoders is None else describe_encoders(state.encoders, state.model_config)
    forecast = {} if state.forecast is None else vars(state.forecast)
    states["scorer"], states["gallery"], states["forecast"] = state.scorer.state_dict(), vars(gallery), forecast
    states["learnt"] = state.learnt._asdict() | {"features": None}  # the scorer has those
    states["calibration"] = {} if state.calibration is None else _packed(state.calibration, state.scorer)
    content = safetensors.torch.save(_joined(states))
    digest = hashlib.sha256(content).hexdigest()
    description = {
        "format_version": FORMAT_VERSION,
        "tensors_sha256": digest,
        **{name: getattr(state, name) for name in _SETTINGS},
        "false_alarm_rate": float(state.false_alarm_rate),
        "blank_rule": asdict(state.blank_rule),
        "encoders": encoders,
        "terms": state.scorer.fused.terms,
        "gallery": {"digests": gallery.digests, "labels": gallery.labels},
        "forecast": {name: forecast[name] for name in ("names", "alone") if forecast},
    }
    text = json.dumps(description | {"checksum": _checksum(description)}, indent=1).encode()
    with turn_at(folder):  # or each of two saves could delete the tensors that the other's description names
        check_destination(folder, overwrite=overwrite)
        if holds_guard(folder) and versions.get(folder.resolve()) not in (None, _version(_read(folder))):
            raise DfcError(
                f"The guard in {folder} was changed by someone else after this one was loaded from there, and saving "
                "would lose that change. Load it again and repeat yours, or save elsewhere."
            )
        write_file(_tensor_file(folder, digest), content)
        write_file(folder / _DESCRIPTION, text)
        if folder.resolve() in versions:
            versions[folder.resolve()] = _version(text)
        for earlier in set(folder.glob(f"guard-{'[0-9a-f]' * 12}.safetensors")) - {_tensor_file(folder, digest)}:
            earlier.unlink()
    gallery.note_paths()


def load(
    folder: Path,
    module: nn.Module | None = None,
    device: Device = None,
    allow: Collection[str] = (),
    versions: Versions | None = None,
) -> GuardState:
    """`folder` is a guard's, or a run's. `allow` names the user's own classes that may be imported."""
    if (run := RunFolder(folder)).exists:
        folder = run.guard
    if folder.is_file():
        raise DfcError(f"{folder} is a file, and this needs a guard's folder. An exported guard can only score.")
    if not holds_guard(folder):
        if run.exists:
            raise DfcError(
                f"The run {run.path} has no guard. A sweep saves none by default. To make one, run `lightning test` on "
                "its checkpoint with --ood.save_guard true."
            )
        raise DfcError(f"{folder} is not a guard: it has no {_DESCRIPTION}.")
    chosen = choose_device(device, module)
    try:
        text, description, states = _read_both(folder)
        with torch.random.fork_rng(devices=[]):  # building networks would use up the caller's random numbers
            state = _build(description, states, module, chosen, allow)
    except (ValueError, KeyError, TypeError, IndexError, RuntimeError, FileNotFoundError) as error:
        cause = f"{type(error).__name__}: {str(error)[:300]}"
        raise DfcError(f"The guard in {folder} is damaged ({cause}). Copy the whole folder again.") from error
    if versions is not None:
        versions[folder.resolve()] = _version(text)
    return state


def _read(folder: Path) -> bytes:
    return (folder / _DESCRIPTION).read_bytes()


def _version(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()


def _read_both(folder: Path) -> tuple[bytes, dict[str, Any], States]:
    """Reading takes no lock, so that a read-only machine can. If a save comes in between, it starts again."""
    for tries_left in reversed(range(10)):
        description = json.loads(text := _read(folder))
        if (version := description["format_version"]) > FORMAT_VERSION:
            raise DfcError(f"{folder} has format version {version}, which is newer than this dfc reads. Upgrade dfc.")
        if version > 1 and description.pop("checksum") != _checksum(description):
            raise ValueError(f"{_DESCRIPTION} does not match its checksum")
        try:
            content = _tensor_file(folder, description["tensors_sha256"]).read_bytes()
            break
        except FileNotFoundError:
            if not tries_left:
                raise
    if hashlib.sha256(content).hexdigest() != description["tensors_sha256"]:
        raise ValueError("its tensors do not match their checksum")
    states = _by_part(safetensors.torch.load(content))
    if version < FORMAT_VERSION:
        legacy.upgrade(description, states)
    return text, description, states


def _build(
    description: dict[str, Any], states: States, module: nn.Module | None, device: torch.device, allow: Collection[str]
) -> GuardState:
    described = description["encoders"]
    if described is None and module is not None:
        raise DfcError("This guard was fitted on arrays; load it without `classifier`.")
    kind = legacy.Version1Scorer if DOMAIN_TERM in description["terms"] else Scorer
    scorer = kind(Fused(description["terms"], make_detector))
    scorer.load_state_dict(states["scorer"])
    return GuardState(
        **{name: description[name] for name in _SETTINGS},
        blank_rule=stored_rule(description["blank_rule"]),
        learnt=Examples(scorer.geometry.landmark_features(), **states["learnt"]),
        calibration=_unpacked(states["calibration"]) if states["calibration"] else None,
        gallery=Gallery(**description["gallery"], **states["gallery"]),
        scorer=scorer,
        forecast=EvaluationResult(**description["forecast"], **states["forecast"]) if states["forecast"] else None,
        encoders=described and build_encoders(described, states, module, allow).to(device),
        device=device,
        model_config=(described or {}).get("classifier", {}).get("network", {}).get("recipe"),
    )


def _packed(images: Features, scorer: Scorer) -> dict[str, Tensor]:
    """In half precision, about their centre, since a user's features may have any size."""
    packed = {} if images.labels is None else {"labels": images.labels}
    for space in {"domain", *scorer.fused.needs} & images.spaces.keys():
        values = images.space(space).float()
        centre = values.mean(dim=0)
        scale = (values - centre).abs().amax(dim=0).clamp(min=1e-30)
        parts = {"centre": centre, "scale": scale, "values": ((values - centre) / scale).half()}
        packed |= {f"{space}.{name}": tensor for name, tensor in parts.items()}
    return packed


def _unpacked(packed: dict[str, Tensor]) -> Features:
    names = [key.removesuffix(".values") for key in packed if key.endswith(".values")]
    spaces = {name: packed[f"{name}.values"] * packed[f"{name}.scale"] + packed[f"{name}.centre"] for name in names}
    return Features.of(spaces, labels=packed.get("labels"))


def _joined(states: States) -> dict[str, Tensor]:
    tensors = {}
    for part, state in states.items():
        for name, value in state.items():
            if isinstance(value, Tensor):
                tensors[f"{part}.{name}"] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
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
