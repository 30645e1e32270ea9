"""A run folder, a checkpoint and a guard as version 1 wrote them (by store.py), opened by today's code."""

import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from PIL import Image

from dfc import Guard, Run
from dfc.models import CrossEntropyModule
from tests.released import networks, store  # noqa: F401 - registers the models
from tests.studies import load_study
from tests.support import SCORE_TOLERANCE, dfc, record, table, write_classes

STORED = Path(__file__).with_name("version1")
FINISHED, BROKEN = Path("runs/finished"), Path("runs/broken")


@pytest.fixture(autouse=True)
def _released(_isolated, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    for config in tmp_path.glob("runs/*/config.yaml"):
        config.write_text(config.read_text().replace(str(store.ORIGIN), str(tmp_path)))


def assert_scores_as_released(run, tolerance=SCORE_TOLERANCE):
    released = table(STORED / FINISHED, "scores").filter(regex="^(set|sample|pt_knn|energy|knn|mahalanobis_pp|fused)$")
    pd.testing.assert_frame_equal(table(run, "scores")[released.columns], released, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", ["guard", "runs/finished"])
def test_a_guard_gives_its_verdicts_and_again_after_saving(name):
    Guard.load(name, device="cpu").save("again")
    for folder in (name, "again"):
        guard = Guard.load(folder, device="cpu")
        # Some of these images calibrated it, and the processor's last bit decides whether one ranks above itself.
        one_rank = 1.001 / (guard.calibration_images + 1)
        for now, then in zip(store.verdicts(guard), json.loads(Path("verdicts.json").read_text())[name], strict=True):
            assert now[:2] == then[:2] and now[2] == pytest.approx(then[2], rel=2e-3, abs=2e-3)
            assert now[3] == pytest.approx(then[3], abs=one_rank)


def test_a_guard_shows_its_alarms_and_says_why_it_cannot_learn_or_discover(refused, shared):
    dfc("guard", "score", "guard", shared / "noise", "--html")
    assert (pd.read_csv("verdicts.csv")["verdict"] != "known").mean() > 0.5 and Path("verdicts.html").exists()
    assert "format version 1" in refused("guard", "discover", "guard", shared / "noise")
    assert "format version 1" in refused("guard", "update", "guard", shared / "shapes", "--out=new")


def test_a_checkpoint_loads_and_is_tested(program):
    module = CrossEntropyModule.load_from_checkpoint(FINISHED / "checkpoints/best.ckpt", map_location="cpu")
    assert module.classes == ["0", "1", "2"]
    assert_scores_as_released(
        program.test(FINISHED, "--data.path=images.npz", "--ood.filter_weights=filter.safetensors")
    )


@pytest.mark.slow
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


def test_a_run_is_evaluated_again_from_its_checkpoint_and_then_from_its_features(passes):
    dfc("evaluate", FINISHED, "--ood.detectors+=class_margin")
    assert_scores_as_released(FINISHED)
    collapse = [table(run, "collapse").set_index(["features", "reader"])["n"] for run in (FINISHED, STORED / FINISHED)]
    assert collapse[0].equals(collapse[1]) and "untrained" in collapse[0]
    assert (FINISHED / "earlier/1/results.csv").read_bytes() == (STORED / FINISHED / "results.csv").read_bytes()
    assert json.loads((FINISHED / "guard/guard.json").read_text())["format_version"] == 1
    passes.clear()
    dfc("fit", *store.FLAGS, "--run_name=finished", "--ood.false_alarm_rate=0.1")
    assert not passes and Guard.load(FINISHED).false_alarm_rate == 0.1


def test_its_features_are_computed_on_request():
    assert list(Run(FINISHED).features("test").samples) == list(
        table(FINISHED, "scores").query("set == 'test'")["sample"]
    )


@pytest.mark.slow
def test_a_new_seed_joins_the_released_one():
    """This fails for a new option that is missing from `ADDED` in dfc/runs/settings.py."""
    dfc("fit", *store.FLAGS, "--seed_everything=1", "--run_name=new")
    assert list(load_study([Path("runs")]).runs["variant"]) == ["ce_resnet"] * 2


@pytest.mark.slow
def test_a_run_from_before_an_option_goes_on_without_it(program):
    """Its images are wide and come in bursts, which it cropped and split as they came."""
    for file in write_classes("wide", each=30).rglob("*.png"):
        image = Image.open(file).resize((48, 32))
        image.save(file)
        image.point(lambda value: value + 1).save(file.with_stem(f"{file.stem}b"))
    flags = program.flags("--data.path=wide", "--data.held_out_classes=[]", "--run_name=r", "--ood.detectors=[knn]")
    dfc("fit", *flags, "--data.whole_images=false", "--data.group_near_duplicates=false")
    run = Path("runs/r")
    config = re.sub(r" +(whole_images|group_near_duplicates): false\n", "", (run / "config.yaml").read_text())
    (run / "config.yaml").write_text(config)
    for file in run.glob("checkpoints/*"):
        checkpoint = torch.load(file)
        checkpoint["dfc"]["config"] = config
        torch.save(checkpoint, file)
    scores = table(run, "scores")
    assert table(program.test(run), "scores").equals(scores)
    shutil.rmtree(run / "features")
    dfc("fit", *flags, "--ood.save_guard=false")
    assert table(run, "scores").equals(scores)
    for epochs in (2, 3):
        dfc("fit", *flags, f"--trainer.max_epochs={epochs}")
    assert not record(run)["data_variant"]
    dfc("fit", *flags, "--run_name=new")
    assert record(Path("runs/new"))["data_variant"] == {"near_duplicates": True, "whole_images": True}
