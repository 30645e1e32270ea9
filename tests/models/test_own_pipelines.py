"""What a user's module or DataModule does to images and labels is repeated in evaluation, or refused."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import LightningDataModule, Trainer
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from dfc import DfcError
from dfc.callbacks import OODEvaluation
from dfc.datamodules import FolderDataModule
from dfc.datamodules.own import image_data
from dfc.models import ClassifierModule
from tests.runs import own
from tests.support import write_classes

pytestmark = pytest.mark.filterwarnings("ignore")
TO_TENSOR = transforms.ToTensor()


class Given(LightningDataModule):
    def __init__(self, train, val):
        super().__init__()
        self.train, self.val = train, val

    def train_dataloader(self):
        return DataLoader(self.train, 16, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, 16)


class Table(Dataset):
    """As people write one around a CSV file, with a resize that dfc does not know."""

    def __init__(self, root, order=(0, 1, 2)):
        files = sorted(Path(root).glob("*/*.png"))
        self.frame = pd.DataFrame({"file": [str(file.relative_to(root)) for file in files]})
        self.frame["label"] = pd.factorize(pd.Series([file.parent.name for file in files]))[0]
        self.folder, self.order = root, list(order)

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, row):
        image = Image.open(Path(self.folder, self.frame["file"][row])).resize((21, 21), Image.Resampling.NEAREST)
        return TO_TENSOR(np.asarray(image)[..., self.order]), self.frame["label"][row]


@pytest.fixture(autouse=True)
def _images(_isolated):
    write_classes("train", each=12)
    write_classes("val", each=12, seed=1)


def folders(kind=Given, **options):
    return kind(*(ImageFolder(root, TO_TENSOR, **options) for root in ("train", "val")))


def fit(module, datamodule):
    callback = OODEvaluation(enabled=False)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = Trainer(max_epochs=1, accelerator="cpu", callbacks=[callback], num_sanity_val_steps=0, **quiet)
    trainer.fit(module, datamodule=datamodule)
    return callback.outcome


class NormalisesInHook(own.Plain):
    def on_after_batch_transfer(self, batch, _):
        return own.NORMALISE(batch[0]), batch[1]


class NormalisesInStep(own.Plain):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.layers(own.NORMALISE(batch[0])).mean())


class NormalisesWithWhatAnEpochPrepares(own.Plain):
    def on_validation_epoch_start(self):
        self.normalise = own.NORMALISE

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.layers(self.normalise(batch[0])).mean())


class FailsInTheTrial(own.Plain):
    def validation_step(self, batch, batch_idx):
        self(batch[0] * self.optimizers().missing)


class NormalisesInModulesForward(ClassifierModule):
    def __init__(self):
        super().__init__(backbone="test_resnet", pretrained=False)

    def forward(self, images):
        return self.network(own.NORMALISE(images))


class DataNormalisesInHook(Given):
    def on_before_batch_transfer(self, batch, _):
        return own.NORMALISE(batch[0]), batch[1]


class FolderNormalisesInHook(FolderDataModule):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        batch = super().on_after_batch_transfer(batch, dataloader_idx)
        batch.images = own.NORMALISE(batch.images)
        return batch


class AugmentsInHook(own.Plain):
    """And validates on mirrored images too."""

    def __init__(self):
        super().__init__(classes=3)
        self.validated = []

    def on_after_batch_transfer(self, batch, _):
        return (1.1 * batch[0].flip(2), batch[1]) if self.trainer.training else batch

    def validation_step(self, batch, batch_idx):
        self.validated += batch[1].tolist()
        self.log("val_loss", (self(batch[0].flip(3)) + self(batch[0])).mean())


class DataAugmentsInHook(Given):
    def on_after_batch_transfer(self, batch, _):
        return (1.1 * batch[0], batch[1]) if self.trainer.training else batch


def dfcs(kind=FolderDataModule):
    return kind(path="train", image_size=32, batch_size=8)


@pytest.mark.parametrize(
    ("module", "data", "cause"),
    [
        (NormalisesInHook, folders, "on_after_batch_transfer"),
        (NormalisesInStep, folders, "validation_step"),
        (NormalisesInStep, dfcs, "validation_step"),
        (NormalisesWithWhatAnEpochPrepares, dfcs, "validation_step"),
        (NormalisesInModulesForward, dfcs, "module's forward"),
        (own.Plain, lambda: folders(DataNormalisesInHook), "on_before_batch_transfer"),
        (own.Plain, lambda: dfcs(FolderNormalisesInHook), "on_after_batch_transfer"),
    ],
)
def test_normalising_outside_forward_is_refused_before_training(module, data, cause):
    module = module()
    with pytest.raises(DfcError, match=f"Your {cause} changes images"):
        fit(module, data())
    assert module.global_step == 0


def test_a_step_that_cannot_be_tried_is_refused_with_its_error():
    with pytest.raises(DfcError, match=r"Your validation_step failed .*AttributeError"):
        fit(FailsInTheTrial(), dfcs())


@pytest.mark.parametrize("kind", [Given, DataAugmentsInHook])
def test_augmenting_in_a_hook_is_allowed_and_the_trial_leaves_no_trace(kind):
    module = AugmentsInHook()
    fit(module, folders(kind))
    assert module.global_step == 3 and len(module.validated) == 36


@pytest.mark.parametrize(("order", "name"), [((2, 1, 0), "BGR"), ((1, 2, 0), "GBR")])
def test_another_order_of_channels_is_refused(order, name):
    with pytest.raises(DfcError, match=f"in the order {name}"):
        image_data(folders(loader=lambda path: np.asarray(Image.open(path))[..., list(order)]))
    with pytest.raises(DfcError, match=f"in the order {name}"):
        image_data(Given(Table("train", order), torch.utils.data.Subset(Table("val", order), range(3, 36))))


def test_rgb_and_grey_tensors_of_colour_files_are_not_taken_for_bgr():
    assert image_data(Given(Table("train"), Table("val"))).image_size == 21
    assert image_data(folders(loader=lambda path: Image.open(path).convert("L"))).image_size == 32


@pytest.mark.parametrize("dataset", [lambda root: ImageFolder(root, TO_TENSOR), Table])
def test_a_class_missing_from_validation_shifts_its_labels_and_is_refused(dataset):
    shutil.rmtree("val/class1")
    with pytest.raises(DfcError, match="Label 1 is 'class2' in your val loader, but 'class1' in the train loader"):
        image_data(Given(dataset("train"), dataset("val")))


def test_labels_that_the_user_has_put_right_are_the_ones_evaluated():
    shutil.rmtree("val/class1")
    train = ImageFolder("train", TO_TENSOR, lambda label: 2 - label)
    data = image_data(Given(train, ImageFolder("val", TO_TENSOR, lambda label: 2 - 2 * label)))
    assert data.classes == ["class2", "class1", "class0"]
    assert data.splits.labels.tolist() == np.repeat([2, 1, 0, 2, 0], 12).tolist()


def test_a_random_split_belongs_to_the_seed_and_class_folders_to_the_data():
    assert image_data(own.Folders("train")).fixed_splits is None
    assert image_data(folders()).fixed_splits.tolist() == 36 * ["train"] + 36 * ["val"]
