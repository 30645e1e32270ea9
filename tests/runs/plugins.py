"""A user's own classes, and callbacks that break a run at a chosen moment."""

import os
import signal
from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningModule

from dfc.ood import Detector


class Length(Detector):
    def forward(self, batch):
        return batch.features.norm(dim=1)


class OwnModule(LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(4), torch.nn.Flatten(), torch.nn.Linear(48, 4))

    def forward(self, images):
        return self.layers(images)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self(batch.images), batch.labels)

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


class Break(Callback):
    """Acts at the moment named in BREAK_AT, so that the broken and the unbroken run have the same settings."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx == 1:
            self.act(f"epoch {trainer.current_epoch}", trainer)

    def on_train_end(self, trainer, pl_module):
        self.act("evaluation", trainer)

    def act(self, moment, trainer):
        Path(f"pid-{trainer.global_rank}").write_text(str(os.getpid()))
        if os.environ.get("BREAK_AT") == moment:
            if "BREAK_SIGNAL" not in os.environ:
                raise OSError("broken on purpose")
            if trainer.global_rank == int(os.environ["BREAK_RANK"]):
                os.kill(os.getpid(), signal.Signals[os.environ["BREAK_SIGNAL"]])


class FirstGradient(Callback):
    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        if trainer.global_step == 0 and trainer.is_global_zero:
            gradient = torch.cat([parameter.grad.flatten() for parameter in pl_module.parameters()])
            torch.save(gradient, f"gradient-{trainer.world_size}.pt")
