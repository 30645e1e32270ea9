"""Training, `data check`, the audit and the guard read one folder alike."""

import shutil

import numpy as np
import pandas as pd
import pytest

import dfc as package
from dfc.datamodules import FolderDataModule
from tests.support import dfc, record, table, write_classes


@pytest.fixture
def misspelt():
    files = sorted(write_classes("images", each=70).rglob("*.png"))
    spellings = [["Leaf rust", "Leaf rust", "leaf_rust"], ["007", "007", "7"], ["other"] * 3]
    labels = [spellings[number // 70][number % 3] for number in range(len(files))]
    pd.DataFrame({"file": files, "label": labels}).to_csv("labels.csv", index=False)
    return "labels.csv"


def test_labels_are_spelt_by_one_rule(misspelt, program, capsys):
    classes = ["007", "Leaf rust", "other"]
    assert FolderDataModule(misspelt).classes == package.Guard.fit(misspelt, **program.filter).classes == classes
    assert FolderDataModule(misspelt, held_out_classes=["7"]).classes == classes[1:]
    assert "wrong_label" not in set(package.audit(misspelt, **program.filter)["issue"])
    dfc("data", "check", misspelt)
    assert "210 images in 3 classes" in capsys.readouterr().out


@pytest.mark.slow
def test_a_run_that_was_trained_on_two_spellings_keeps_both(misspelt, program, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("dfc.datamodules.base.spelt_alike", lambda collection, _: collection)
        run = program.fit(f"--data.path={misspelt}", "--data.held_out_classes=[]")
    again = program.test(run)
    assert len(record(again)["classes"]) == 5 and table(again, "splits").equals(table(run, "splits"))
    shutil.rmtree(run / "features")
    dfc("evaluate", run)


def test_a_users_own_val_split_is_kept_whole(program):
    write_classes("images/train", each=40)
    write_classes("images/val", each=10, seed=1)
    shutil.copy("images/val/class0/000.png", "images/train/class0/copy.png")
    splits = table(program.fit("--data.path=images", "--data.held_out_classes=[]"), "splits").set_index("sample")[
        "split"
    ]
    assert list(splits.index[splits == "val"]) == [name for name in splits.index if name.startswith("val/")]
    assert splits["train/class0/copy.png"] == "unused"


def test_serving_another_manifest_leaves_a_datamodule_as_it_was():
    write_classes("images", each=20)
    data, other = FolderDataModule("images", seed=0), FolderDataModule("images", seed=1)
    batches = data.serving(other.splits).val_dataloader()
    assert np.concatenate([batch.indices for batch in batches]).tolist() == other.splits.indices("val").tolist()
    assert data.splits.fingerprint == FolderDataModule("images", seed=0).splits.fingerprint != other.splits.fingerprint
