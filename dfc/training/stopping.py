"""Why training stopped: an early stop is final, and a time limit is only a pause."""

import logging
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Timer

from dfc.errors import DfcError

log = logging.getLogger(__name__)


class Stopping(Callback):
    """A time limit that is a run's only bound is its length, and cuts nothing short."""

    def __init__(self) -> None:
        self.is_cut_short = False
        self.is_mid_epoch = False  # cut short in an epoch, which is then not saved, as after a kill
        self._stopped_early = False

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        is_at_last_step = trainer.global_step == trainer.max_steps
        checkpoint["stopped_early"] = trainer.should_stop and not is_at_last_step and not _is_out_of_time(trainer)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._stopped_early = checkpoint.get("stopped_early", False)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._stopped_early:
            log.info("This run has stopped early, so it trains no further.")
            trainer.should_stop = True
        if _has_length(trainer):
            for timer in _timers(trainer):
                timer.load_state_dict({})  # each command has the whole time

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.should_stop or not _has_length(trainer) or trainer.global_step == trainer.max_steps:
            return
        is_at_end = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        self.is_cut_short = trainer.strategy.broadcast(_is_out_of_time(trainer)) and not is_at_end
        self.is_mid_epoch = self.is_cut_short and not trainer.is_last_batch
        if self.is_mid_epoch and trainer.current_epoch == 0:
            raise DfcError("--trainer.max_time ran out in the first epoch, before anything was saved. Increase it.")


def _timers(trainer: Trainer) -> list[Timer]:
    return [callback for callback in trainer.callbacks if isinstance(callback, Timer)]  # type: ignore[attr-defined]


def _is_out_of_time(trainer: Trainer) -> bool:
    remaining = (timer.time_remaining() for timer in _timers(trainer))
    return any(seconds is not None and seconds <= 0 for seconds in remaining)


def _has_length(trainer: Trainer) -> bool:
    return trainer.max_epochs not in (None, -1) or trainer.max_steps != -1
