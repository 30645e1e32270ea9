"""A user's own classes, and callbacks that break a run at a chosen moment."""

import json
import os
import signal
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from torch.utils.data import DataLoader, TensorDataset

from dfc.datamodules import FolderDataModule
from dfc.features import indexed
from dfc.networks.backbone import Backbone
from dfc.ood import Detector
from tests.support import write_noise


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

    def on_train_start(self, trainer, pl_module):
        self.act("start", trainer)

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx == 1:
            self.act(f"epoch {trainer.current_epoch}", trainer)

    def on_validation_epoch_end(self, trainer, pl_module):
        self.act(f"validation {trainer.current_epoch}", trainer)

    def on_test_epoch_end(self, trainer, pl_module):
        self.act("test", trainer)

    def on_train_end(self, trainer, pl_module):
        self.act("evaluation", trainer)

    def act(self, moment, trainer):
        Path(f"pid-{trainer.global_rank}").write_text(str(os.getpid()))
        if os.environ.get("BREAK_AT") == moment:
            if "BREAK_SIGNAL" not in os.environ:
                raise OSError("broken on purpose")
            if trainer.global_rank == int(os.environ["BREAK_RANK"]):
                os.kill(os.getpid(), signal.Signals[os.environ["BREAK_SIGNAL"]])
            else:  # as in an NCCL collective, which does not notice that a peer has gone
                time.sleep(300)


class HoldOnce(Callback):
    """The first time that the second epoch begins, it makes the file `held` and waits to be stopped."""

    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == 1 and trainer.is_global_zero and not Path("held").exists():
            Path("held").touch()
            time.sleep(900)


class FirstGradient(Callback):
    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        if trainer.global_step == 0 and trainer.is_global_zero:
            gradient = torch.cat([parameter.grad.flatten() for parameter in pl_module.parameters()])
            torch.save(gradient, f"gradient-{trainer.world_size}.pt")


class SmallBatches(Callback):
    """Cuts even the tests' sets into batches for every rank, and counts the images that this rank then extracts."""

    def setup(self, trainer, pl_module, stage):
        self.seen, forward = Counter(), Backbone.normalise

        def counting(network, images):
            self.seen[network.name] += len(images)
            return forward(network, images)

        self.patches = [
            mock.patch.object(indexed, "batch_size_for", return_value=7),
            mock.patch.object(Backbone, "normalise", counting),
        ]
        for patch in self.patches:
            patch.start()

    def teardown(self, trainer, pl_module, stage):
        for patch in self.patches:
            patch.stop()
        Path(f"seen-{stage.value}-{trainer.global_rank}-of-{trainer.world_size}").write_text(json.dumps(self.seen))


class SpoilThirdEpoch(Callback):
    def on_validation_start(self, trainer, pl_module):
        if trainer.current_epoch == 2:
            with torch.no_grad():
                pl_module.network.head.weight.neg_()


class LateSet(Callback):
    """As if the first rank's download of a set had failed, and the second's had not."""

    def __init__(self):
        if os.environ.get("LOCAL_RANK") == "1":
            write_noise(Path("data/ood/late"), 5, seed=8)


class ShuffledTensors(LightningDataModule):
    """Each seed splits the same tensors otherwise, and so lists them in another order."""

    def setup(self, stage):
        images = torch.rand(90, 3, 32, 32, generator=torch.Generator().manual_seed(0))
        self.parts = [TensorDataset(images[rows], rows % 2) for rows in torch.randperm(90).split(60)]

    def train_dataloader(self):
        return DataLoader(self.parts[0], 16)

    def val_dataloader(self):
        return DataLoader(self.parts[1], 16)


class CheckedData(FolderDataModule):
    def setup(self, stage):
        if not torch.distributed.is_initialized():
            super().setup(stage)
            self.ready_before_the_group = True
        else:
            assert self.ready_before_the_group
            gloo = torch.distributed.group.WORLD._get_backend(torch.device("cpu"))
            Path("timeout").write_text(str(gloo.options._timeout))
