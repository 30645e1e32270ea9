"""Exposures of one subject differ in their pixels, so only the frozen network can keep them in one split."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer
from PIL import Image

from dfc.callbacks import OODEvaluation
from dfc.datamodules import DemoDataModule, FolderDataModule
from dfc.datamodules.own import image_data
from tests.runs import own
from tests.support import save, table

SUBJECTS = 90


@pytest.fixture(autouse=True)
def _exposures(_isolated):
    random = np.random.default_rng(0)
    for subject in range(SUBJECTS):
        coarse = Image.fromarray(random.integers(50, 150, (8, 8, 3), dtype=np.uint8))
        for light in (0, 45):
            save(Path(f"x/c{subject % 3}/{subject}_{light}.png"), np.asarray(coarse.resize((32, 32))) + light)
    files = sorted(Path("x").rglob("*.png"))
    pd.DataFrame({"file": files, "label": [file.parent.name for file in files]}).to_csv("x.csv", index=False)


def straddling(names, parts):
    """How many subjects have images in two splits."""
    images = pd.DataFrame({"subject": [Path(name).stem.split("_")[0] for name in names], "part": parts})
    return (images[images["part"] != "unused"].groupby("subject")["part"].nunique() > 1).sum()


def straddling_in(data):
    return straddling(data.splits.collection.images.names, data.splits.parts)


def evaluation(program):
    return OODEvaluation(k=5, sets=[], tuning_set=None, save_guard=False, **program.filter)


def prepared(program, data):
    return data.serving(data.make_manifest(partial(evaluation(program).frozen_network, torch.device("cpu"))))


@pytest.mark.slow
def test_fit_keeps_them_together_and_so_does_its_checkpoint_alone(program):
    run = program.fit("--data.path=x", "--data.held_out_classes=[]")
    splits = table(run, "splits")
    assert straddling(splits["sample"], splits["split"]) == 0 and splits["scene"].nunique() > 0.8 * SUBJECTS
    Path("alone/checkpoints").mkdir(parents=True)
    shutil.copy(run / "checkpoints/best.ckpt", "alone/checkpoints")
    assert table(program.test(Path("alone")), "splits").equals(splits)


@pytest.mark.slow
def test_a_checkpoint_that_was_split_by_pixels_alone_keeps_those_splits(program):
    run = program.fit("--data.path=x", "--data.held_out_classes=[]", "--ood.enabled=false")
    Path("alone/checkpoints").mkdir(parents=True)
    shutil.copy(run / "checkpoints/best.ckpt", "alone/checkpoints")
    assert table(program.test(Path("alone"), "--ood.enabled=true"), "splits").equals(table(run, "splits"))


@pytest.mark.parametrize("path", ["x", "x.csv"])
def test_folders_and_tables_are_grouped_unless_that_is_turned_off(program, path):
    assert straddling_in(prepared(program, FolderDataModule(path))) == 0
    assert straddling_in(prepared(program, FolderDataModule(path, group_near_duplicates=False))) > SUBJECTS / 3


def test_a_users_datamodule_is_not_evaluated_on_subjects_that_it_trains_on(program):
    grouped, ungrouped = own.Folders("x"), own.Folders("x")
    ungrouped.group_near_duplicates = False
    assert straddling_in(prepared(program, image_data(grouped))) == 0
    assert straddling_in(prepared(program, image_data(ungrouped))) > SUBJECTS / 3


def test_a_users_trainer_groups_them_too(program):
    data = FolderDataModule("x", image_size=32, batch_size=16)
    trainer = Trainer(fast_dev_run=True, accelerator="cpu", callbacks=[evaluation(program)], logger=False)
    trainer.fit(own.Plain(3), datamodule=data)
    assert straddling_in(data) == 0


def test_a_published_dataset_keeps_its_splits(program, passes):
    assert prepared(program, DemoDataModule()).splits.fingerprint == DemoDataModule().splits.fingerprint
    assert not passes
