"""What makes a run safe to kill and exact to resume."""

import signal
import threading

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer


class Interruptible(Callback):
    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Random numbers depend on the epoch alone, so a resumed run draws what an unbroken one would.
        entropy = [self.seed, trainer.current_epoch, trainer.global_rank]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning's handler exits with 0 or hangs DDP. Every epoch is saved, so ending at once loses little.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    on_sanity_check_start = on_validation_start = on_test_start = on_train_start
