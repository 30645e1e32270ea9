"""A LightningModule and DataModules as Lightning's tutorials write them, knowing nothing of dfc."""

from pathlib import Path

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchvision import transforms
from torchvision.datasets import ImageFolder

NORMALISE = transforms.Normalize([0.3, 0.4, 0.5], [0.2, 0.25, 0.3])


class Plain(LightningModule):
    def __init__(self, classes: int = 5, channels: int = 3):
        super().__init__()
        self.save_hyperparameters()
        body = [nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(16 * channels, 24), nn.Tanh()]
        self.layers = nn.Sequential(*body, nn.Linear(24, classes), nn.LogSoftmax(dim=1))

    def forward(self, images):
        return self.layers(images)

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return functional.nll_loss(self(images), labels)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", functional.nll_loss(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.03)


class Opinionated(Plain):
    """Counts its steps before training starts, and brings its own checkpoint."""

    def __init__(self, weights: str = "DEFAULT", cache: Path = Path("cache")):
        assert weights == "DEFAULT"
        super().__init__()
        self.save_hyperparameters()

    def configure_callbacks(self):
        return [ModelCheckpoint(monitor="val_loss", mode="max", save_weights_only=True, filename="bare")]

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches > 0
        return super().configure_optimizers()


class Folders(LightningDataModule):
    """Its split is drawn anew in every `setup`."""

    def __init__(self, root: str):
        super().__init__()
        self.root = root

    def setup(self, stage):
        steps = [transforms.Resize(32), transforms.CenterCrop(28), transforms.ToTensor(), NORMALISE]
        self.parts = random_split(ImageFolder(self.root, transforms.Compose(steps)), [0.6, 0.2, 0.2])

    def train_dataloader(self):
        return DataLoader(self.parts[0], 16, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.parts[1], 16)

    def test_dataloader(self):
        return DataLoader(self.parts[2], 16)


class GreyTensors(LightningDataModule):
    """Twelve classes, each a bright cell of a 4 × 4 grid, and no test loader."""

    def __init__(self, scale: float = 1.0):
        super().__init__()
        labels = torch.arange(480) % 12
        cells = functional.one_hot(labels, 16).view(-1, 1, 4, 4).repeat_interleave(8, 2).repeat_interleave(8, 3)
        self.images = 0.6 * cells + 0.4 * torch.rand(480, 1, 32, 32, generator=torch.Generator().manual_seed(0))
        self.parts = [TensorDataset(scale * self.images[rows], labels[rows]) for rows in (slice(360), slice(360, None))]

    def train_dataloader(self):
        return DataLoader(self.parts[0], 16, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.parts[1], 16)
