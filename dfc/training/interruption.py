"""What makes a run safe to kill and exact to resume."""

import os
import signal
import threading

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from dfc.training import internals


def end_on_sigterm() -> None:
    """Lightning's handler exits with 0 or hangs DDP. Every epoch is saved, so ending at once loses little."""
    if threading.current_thread() is threading.main_thread():
        # The default acts even inside a collective, but the kernel withholds it from a container's first process.
        signal.signal(signal.SIGTERM, signal.SIG_DFL if os.getpid() != 1 else lambda number, _: os._exit(128 + number))


class Interruptible(Callback):
    """Lets SIGTERM end the run, and makes each epoch depend on the checkpoint and the seed alone."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        internals.after_signal_handlers(trainer, end_on_sigterm)
        internals.resume_at_next_epoch(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Restored moments keep the memory format that they were saved in, and fused Adam pairs elements by address.
        for optimizer in trainer.optimizers:
            for parameter, state in optimizer.state.items():
                for name, value in state.items():
                    if isinstance(value, torch.Tensor) and value.ndim > 1 and value.shape == parameter.shape:
                        state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Random numbers depend on the epoch alone, so a resumed run draws what an unbroken one would.
        entropy = [self.seed, trainer.current_epoch, trainer.global_rank]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
