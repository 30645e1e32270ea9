"""Reading a checkpoint: checked, and without unpickling code."""

import io
import zipfile
from argparse import Namespace
from pathlib import Path, PosixPath, PurePosixPath, PureWindowsPath, WindowsPath
from typing import Any

import torch

from dfc.common.files import write_file
from dfc.errors import DfcError
from dfc.runs.settings import Settings

FORMAT_VERSION = 1
_TRAINING_STATE = ("optimizer_states", "lr_schedulers", "current_model_state")  # the last is that before averaging

# `save_hyperparameters` stores these as it gets them. Building one runs no code, and Lightning's loading needs it too.
torch.serialization.add_safe_globals([Namespace, PosixPath, PurePosixPath, PureWindowsPath, WindowsPath])


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Any Lightning checkpoint. dfc's own have their config and identity under `dfc`."""
    if not Path(path).is_file():
        raise DfcError(f"There is no checkpoint at {path}.")
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes a checksum for each tensor, and never reads it
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch passes on whatever its zip reader and unpickler raise
        raise DfcError(f"{path} is damaged, or is not a checkpoint ({type(error).__name__}).") from error
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise DfcError(f"{path} is not a Lightning checkpoint.")
    if (version := checkpoint.get("dfc", {}).get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
        raise DfcError(f"{path} has format version {version}, which is newer than this dfc reads. Upgrade dfc.")
    return checkpoint


def drop_training_state(path: Path) -> None:
    """Keep all of a checkpoint but what only further training needs."""
    content = io.BytesIO()
    torch.save({key: value for key, value in read_checkpoint(path).items() if key not in _TRAINING_STATE}, content)
    write_file(path, content.getbuffer())


def settings_in(checkpoint: dict[str, Any] | None) -> Settings | None:
    """The config that one of dfc's own checkpoints was saved under."""
    return Settings(checkpoint["dfc"]["config"]) if checkpoint and "dfc" in checkpoint else None
