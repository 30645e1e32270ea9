"""best.ckpt and last.ckpt: written whole, and read without unpickling code."""

import io
import math
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from dfc.errors import DfcError
from dfc.files import write_file
from dfc.training.run_folder import RunFolder

FORMAT_VERSION = 1
MONITOR = "val/accuracy"


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    if not Path(path).is_file():
        raise DfcError(f"There is no checkpoint at {path}.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch passes on whatever its zip reader and unpickler raise
        raise DfcError(f"{path} is damaged, or is not a checkpoint ({type(error).__name__}).") from error
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise DfcError(f"{path} is not a Lightning checkpoint.")
    if (version := checkpoint.get("dfc", {}).get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
        raise DfcError(f"{path} has format version {version}, which is newer than this dfc reads. Upgrade dfc.")
    return checkpoint


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own save is atomic only when the temporary folder is on the same file system."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        content = io.BytesIO()  # through memory, because torch reports a full disk as a fault of its own
        torch.save(checkpoint, content)
        write_file(Path(path), content.getbuffer())


class BestAndLast(Checkpoint):
    """Saves after every epoch. Among equal accuracies the later one wins, as in OpenOOD."""

    monitor = MONITOR

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.best_score = -math.inf
        self.best_epoch: int | None = None
        self._validated_step: int | None = None

    @property
    def best_model_path(self) -> str:
        return str(self.run.best_checkpoint) if self.best_epoch is not None else ""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.strategy.broadcast(self.run.best_checkpoint.exists()):  # continued in a new folder
            self.best_score, self.best_epoch = -math.inf, None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._validated_step = trainer.global_step
            if not trainer.is_last_batch and not trainer.should_stop:  # by the epoch's end these weights are gone
                self._keep_if_best(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Best first: a kill between the two saves repeats the epoch, rather than losing its weights.
        self._keep_if_best(trainer)
        trainer.save_checkpoint(self.run.last_checkpoint, weights_only=False)

    def _keep_if_best(self, trainer: Trainer) -> None:
        metrics, score = trainer.callback_metrics, -math.inf  # a collective, which rank 0's bar may have begun
        if self._validated_step == trainer.global_step and MONITOR in metrics:
            score = trainer.strategy.broadcast(metrics[MONITOR].item())
        if score >= self.best_score:
            self.best_score, self.best_epoch = score, trainer.current_epoch
            trainer.save_checkpoint(self.run.best_checkpoint, weights_only=False)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["dfc"] = {"format_version": FORMAT_VERSION, "config": self.run.config, **self.run.identity}

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.run.record["best_epoch"] = self.best_epoch

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score, "best_epoch": self.best_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_score, self.best_epoch = state_dict["best_score"], state_dict["best_epoch"]
