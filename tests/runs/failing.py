"""One rank's error, with the waits that NCCL would add to it."""

import atexit
import time
from pathlib import Path

from lightning.pytorch import Callback


class FailAsUnderNccl(Callback):
    """The peers notice nothing, and the failed rank blocks at exit, where Lightning destroys its group."""

    def __init__(self, rank: int = 0):
        self.rank = rank

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx == 1:
            atexit.register(time.sleep, 300)
            if trainer.global_rank == self.rank:
                Path("failed").touch()
                raise (OSError if self.rank else RuntimeError)("no room on purpose")  # a message, and a traceback
            time.sleep(300)
