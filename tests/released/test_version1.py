"""A run folder, a checkpoint and a guard as version 1 wrote them (by store.py), opened by today's code."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from dfc import Guard
from dfc.models import CrossEntropyModule
from tests.released import networks, store  # noqa: F401 - registers the models
from tests.support import dfc, record, table

STORED = Path(__file__).with_name("version1")
FINISHED, BROKEN = Path("runs/finished"), Path("runs/broken")


@pytest.fixture(autouse=True)
def _released(_isolated, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    for config in tmp_path.glob("runs/*/config.yaml"):
        config.write_text(config.read_text().replace(str(store.ORIGIN), str(tmp_path)))


def assert_scores_as_released(run, tolerance=2e-3):
    released = table(STORED / FINISHED, "scores").filter(regex="^(set|sample|pt_knn|energy|knn|mahalanobis_pp|fused)$")
    pd.testing.assert_frame_equal(table(run, "scores")[released.columns], released, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", ["guard", "runs/finished"])
def test_a_guard_gives_its_verdicts_and_again_after_saving(name):
    Guard.load(name, device="cpu").save("again")
    for folder in (name, "again"):
        verdicts = store.verdicts(Guard.load(folder, device="cpu"))
        for now, then in zip(verdicts, json.loads(Path("verdicts.json").read_text())[name], strict=True):
            assert now[:2] == then[:2] and now[2:] == pytest.approx(then[2:], rel=2e-3, abs=2e-3)


def test_a_checkpoint_loads_and_is_tested(program):
    module = CrossEntropyModule.load_from_checkpoint(FINISHED / "checkpoints/best.ckpt", map_location="cpu")
    assert module.classes == ["0", "1", "2"]
    assert_scores_as_released(
        program.test(FINISHED, "--data.path=images.npz", "--ood.filter_weights=filter.safetensors")
    )


def test_a_run_is_reported():
    dfc("report", "runs")
    reported = pd.read_csv("report/per_ood_set.csv").query("metric == 'auroc'").set_index(["detector", "ood_set"])
    released = table(FINISHED, "results").set_index(["detector", "ood_set"])
    assert reported["mean"].to_dict() == pytest.approx(released["auroc"].to_dict())


def test_a_broken_run_resumes_and_ends_as_the_unbroken_one():
    for file in BROKEN.glob("checkpoints/*"):
        checkpoint = torch.load(file)
        checkpoint["dfc"]["config"] = (BROKEN / "config.yaml").read_text()
        torch.save(checkpoint, file)
    dfc("fit", "--resume", BROKEN)
    assert record(BROKEN)["finished"] and list(table(BROKEN, "metrics")["epoch"]) == [0, 1, 2]
    assert_scores_as_released(BROKEN, tolerance=0.05)  # two epochs of training on another processor


def test_the_same_command_finds_its_run_finished(capsys):
    dfc("fit", *store.FLAGS, "--run_name=finished")
    assert "already finished" in capsys.readouterr().err
