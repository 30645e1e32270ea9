"""A run on 12-bit, five-band images, and everything that is made from it."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from dfc import Guard
from dfc.datamodules import FolderDataModule
from dfc.guard.exported import ExportedGuard
from tests.conftest import isolate
from tests.support import deepened, dfc, record, table, write_deep

MAPPING = {"kind": "integer", "black": 0, "white": 4095, "bands": [4, 3, 2], "band_count": 5}
MAPPING |= {"band_names": None, "bits": 12, "file_bits": 16, "is_rescaled": False, "is_inverted": False}
MAPPING |= {"follows_tags": True}


@pytest.fixture(scope="module")
def twins(program, shared, tmp_path_factory):
    """The 8-bit run, and the one on deep copies of its images and of one of its two out-of-domain sets."""
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch, folder := tmp_path_factory.mktemp("twins"))
        images, noise = (write_deep(shared / name, folder / name) for name in ("shapes", "noise"))
        deep = [f"--data.path={images}", "--data.bands=[4,3,2]", "--data.value_range=[0,4095]"]
        deep.append(f"--ood.folders={{noise: {noise}, tuning: {shared / 'tuning'}}}")
        return program.fit(), program.fit(*deep)


def test_a_run_on_deep_copies_gives_the_8_bit_runs_results(twins):
    plain, deep = twins
    assert record(plain)["pixel_mapping"] is None and record(deep)["pixel_mapping"] == MAPPING
    assert record(plain)["follows_tags"] and Guard.load(plain).state.encoders.mapping is None
    assert torch.load(deep / "checkpoints/best.ckpt", weights_only=True)["dfc"]["pixel_mapping"]["white"] == 4095
    for name, column in {"accuracy": "accuracy", "results": "auroc"}.items():
        assert table(deep, name)[column].tolist() == pytest.approx(table(plain, name)[column].tolist())


@pytest.mark.slow
def test_the_guard_and_its_export_map_files_and_arrays(twins, shared):
    plain, deep = (Guard.load(run / "guard") for run in twins)
    deep.export("guard.onnx")
    photo, file = shared / "shapes/class1/007.png", twins[1].parents[1] / "shapes/class1/007.tif"
    for guard in (deep, ExportedGuard("guard.onnx")):
        *same, other = guard([file, file.read_bytes(), deepened(photo), photo])
        assert [verdict.score for verdict in same] == pytest.approx([plain(photo).score] * 3, abs=0.02)
        assert other.verdict == "unreadable" and "does not fit the pixel mapping" in other.reason


@pytest.mark.slow
def test_evaluating_again_maps_the_dataset_and_the_out_of_domain_sets(twins):
    run = Path(shutil.copytree(twins[1], "runs/copy"))
    shutil.rmtree(run / "features")
    dfc("evaluate", run)
    assert table(run, "results")["auroc"].tolist() == pytest.approx(table(twins[1], "results")["auroc"].tolist())


@pytest.mark.slow
def test_a_checkpoint_keeps_its_mapping_on_darker_images(program, shared):
    bright, dark = (write_deep(shared / "shapes", Path(f"over{scale}"), scale) for scale in (1, 4))
    run = program.fit(
        f"--data.path={bright}", "--data.bands=[4,3,2]", "--data.whole_images=false", "--ood.enabled=false"
    )
    chosen = record(run)["pixel_mapping"]
    assert record(program.test(run, f"--data.path={dark}"))["pixel_mapping"] == chosen and chosen["white"] > 3000
    shutil.rmtree(bright)
    dfc("predict", f"--ckpt_path={run / 'checkpoints/best.ckpt'}", f"--images={dark / 'class0'}")
    assert pd.read_csv("predictions.csv")["label"].notna().sum() == 61


def test_held_out_classes_have_no_say_in_the_range(shared):
    for name, scale in {"class0": 4, "class1": 4, "class2": 1}.items():
        write_deep(shared / "shapes" / name, Path("x", name), scale)
    settings = {"bands": [4, 3, 2], "group_near_duplicates": False}
    assert FolderDataModule("x", **settings).mapping.white > 3000
    assert FolderDataModule("x", held_out_classes=["class2"], **settings).mapping.white < 1024
