"""best.ckpt and last.ckpt, written whole."""

import io
import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from dfc.common.files import write_file
from dfc.errors import DfcError
from dfc.runs.checkpoints import FORMAT_VERSION
from dfc.runs.record import IN_CHECKPOINTS
from dfc.training.run_keeper import RunKeeper
from dfc.training.stopping import Stopping

log = logging.getLogger(__name__)

_MONITOR = "val/accuracy"


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own save is atomic only when the temporary folder is on the same file system."""

    _is_readable = False  # checked at the first save, rather than found after training

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        content = io.BytesIO()  # through memory, because torch reports a full disk as a fault of its own
        torch.save(checkpoint, content)
        if not self._is_readable:
            content.seek(0)
            if objects := torch.serialization.get_unsafe_globals_in_checkpoint(content):
                raise DfcError(
                    f"A checkpoint would hold {', '.join(objects)}, and could not be read without running code. Leave "
                    "such arguments out, as with save_hyperparameters(ignore=[...])."
                )
            self._is_readable = True
        write_file(Path(path), content.getbuffer())


class BestAndLast(Checkpoint):
    """Saves after every epoch. Checkpoints key its state by this class's name.

    The best has the highest accuracy, and the later of equals wins, as in OpenOOD. If one of the user's own
    ModelCheckpoints has a monitor, the best is the one that it would choose.
    """

    monitor = _MONITOR

    def __init__(self, run: RunKeeper, stopping: Stopping) -> None:
        self.run, self._stopping = run, stopping
        self._chooser: ModelCheckpoint | None = None
        self._sign = 1
        self.best_score = -math.inf  # times the sign, so that higher is better
        self.best_epoch: int | None = None
        self._validated_step: int | None = None

    @property
    def best_model_path(self) -> str:
        """Empty until there is one."""
        return str(self.run.folder.best_checkpoint) if self.best_epoch is not None else ""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        own = [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]
        for callback in own:  # their default folder would be shared by all runs of a root
            callback.dirpath = callback.dirpath or str(self.run.folder.own_checkpoints.absolute())
        self._chooser = next((callback for callback in own if callback.monitor), None)
        if self._chooser is not None:
            self.monitor, self._sign = str(self._chooser.monitor), -1 if self._chooser.mode == "min" else 1

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.strategy.broadcast(self.run.folder.best_checkpoint.exists()):  # continued in a new folder
            self.best_score, self.best_epoch = -math.inf, None
        if 0 in (trainer.max_epochs, trainer.max_steps):  # no epoch will end, and the weights as they are get tested
            trainer.save_checkpoint(self.run.folder.best_checkpoint, weights_only=False)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._validated_step = trainer.global_step
            if not trainer.is_last_batch and not trainer.should_stop:  # by the epoch's end these weights are gone
                self._keep_if_best(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._stopping.is_mid_epoch:
            # Best first: a kill between the two saves repeats the epoch, rather than losing its weights.
            self._keep_if_best(trainer)
            trainer.save_checkpoint(self.run.folder.last_checkpoint, weights_only=False)

    def _keep_if_best(self, trainer: Trainer) -> None:
        metrics, score = trainer.callback_metrics, -math.inf  # a collective, which rank 0's bar may have begun
        is_fresh = self._validated_step == trainer.global_step or not trainer.enable_validation
        if is_fresh and self.monitor in metrics:
            score = self._sign * trainer.strategy.broadcast(metrics[self.monitor].item())
        wins_ties = self._chooser is None or self.best_score == -math.inf
        if score > self.best_score or (wins_ties and score == self.best_score):
            self.best_score, self.best_epoch = score, trainer.current_epoch
            trainer.save_checkpoint(self.run.folder.best_checkpoint, weights_only=False)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        identity = {key: getattr(self.run.record, key) for key in IN_CHECKPOINTS}
        checkpoint["dfc"] = {"format_version": FORMAT_VERSION, "config": self.run.settings.text, **identity}

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        rule = f"the {'highest' if self._sign > 0 else 'lowest'} {self.monitor}"
        if 0 in (trainer.max_epochs, trainer.max_steps):
            rule = "no training"
        elif self.best_score == -math.inf:
            rule = "the last epoch"
            log.info(
                f"Nothing logged {self.monitor}, so the last epoch is tested. To choose by another metric, "
                "add a ModelCheckpoint with a `monitor`."
            )
        self.run.record = replace(self.run.record, best_epoch=self.best_epoch, checkpoint_chosen_by=rule)

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score, "best_epoch": self.best_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_score, self.best_epoch = state_dict["best_score"], state_dict["best_epoch"]
