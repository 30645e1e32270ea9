"""Training progress for a log file. Lightning's bar redraws by step count: a flood on a GPU, and silence on a CPU."""

import math
import time
from datetime import timedelta
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar

from dfc.common.progress import LOG_FILE_INTERVAL


class ProgressLines(ProgressBar):
    """A line for the first step, one every few seconds after it, and one with each epoch's metrics."""

    _enabled = True
    _last_line = -math.inf

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started = time.monotonic()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if time.monotonic() - self._last_line >= LOG_FILE_INTERVAL:
            self._write(f"step {batch_idx + 1} of {trainer.num_training_batches}")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write(
            ", ".join(["done", *(f"{name} {value:.4g}" for name, value in trainer.progress_bar_metrics.items())])
        )

    def _write(self, news: str) -> None:
        self._last_line = time.monotonic()
        if self._enabled:
            elapsed = timedelta(seconds=round(self._last_line - self._started))
            print(f"[{elapsed}] Epoch {self.trainer.current_epoch}: {news}", flush=True)
