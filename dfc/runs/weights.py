"""A finished run, or one of its checkpoints, as the start of training or as the filter."""

import logging
import re
from pathlib import Path

from dfc.errors import DfcError
from dfc.networks.names import is_built_in
from dfc.networks.weights_file import WeightsFile
from dfc.runs.folder import RunFolder

log = logging.getLogger(__name__)


def resolve_network(name: str, weights: str | None, *, named: bool) -> tuple[str, str | None]:
    """The backbone's name and weights, with a run or a dfc checkpoint in either place replaced by what it holds.

    `named` says that the user chose `name`, so that a checkpoint of another backbone is refused rather than obeyed.
    """
    if not is_built_in(name) or Path(name).is_file():
        checkpoint = _checkpoint_at(name)
        if trained := _backbone_in(checkpoint):
            if weights is not None and _checkpoint_at(weights).resolve() != checkpoint.resolve():
                raise DfcError(f"{name} brings its own weights, but {weights} was given too. Give one of them.")
            log.info(f"Using the backbone of {checkpoint}, a {trained}.")
            return trained, str(checkpoint)
        if checkpoint.is_file():
            raise DfcError(
                f"{name} does not say which backbone it holds. Name the model, and give this as its weights."
            )
    if weights is None:
        return name, None
    checkpoint = _checkpoint_at(weights)
    trained = _backbone_in(checkpoint)
    if trained is None:  # a run of the user's own module still stands for its checkpoint
        return name, weights if checkpoint == Path(weights).expanduser() else str(checkpoint)
    if not _means(name, trained):
        if named:
            raise DfcError(f"{weights} holds a {trained}, not a {name}. Leave out the model's name, or correct it.")
        log.info(f"Using the backbone of {checkpoint}, a {trained}, in place of {name}.")
    return trained, str(checkpoint)


def is_checkpoint(weights: str | None) -> bool:
    """Whether weights from `resolve_network` were trained by dfc."""
    return weights is not None and _backbone_in(Path(weights).expanduser()) is not None


def _checkpoint_at(location: str) -> Path:
    """A run's best checkpoint; any other path as it is."""
    path = Path(location).expanduser()
    run = RunFolder(path)
    if not run.exists:
        return path
    best = run.best_checkpoint
    if not run.is_trained:
        raise DfcError(f"The run in {path} has not finished. Resume it, or name one of its checkpoints.")
    if not best.is_file():
        raise DfcError(f"The run in {path} has no checkpoint at {best}. Name the run that trained the network.")
    return best


def _backbone_in(file: Path) -> str | None:
    if not file.is_file() or file.suffix == ".safetensors":
        return None
    try:
        blueprint = WeightsFile.read(file).blueprint
    except DfcError:  # loading it will say what is wrong
        return None
    return blueprint["backbone"] if blueprint else None


def _means(name: str, trained: str) -> bool:
    """`resnet18`, `resnet18.a1_in1k` and `hf-hub:timm/resnet18.a1_in1k` do not contradict a run of the last two."""
    name, trained = (re.sub(r"^(hf[-_]hub:)?(timm/)?", "", spelling) for spelling in (name, trained))
    return name in (trained, trained.partition(".")[0])
