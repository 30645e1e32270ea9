"""Evaluating a finished run again, from its stored features."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file
from sklearn import metrics

from dfc import DfcError, Guard, Run, ood
from dfc.models import CrossEntropyModule
from dfc.runs.folder import RunFolder
from tests.studies import load_study
from tests.support import dfc, record, table, write_classes, write_noise

TABLES = ("scores", "results", "accuracy", "per_class", "held_out", "collapse")


def assert_same_tables(run, other, names=TABLES):
    for name in names:
        pd.testing.assert_frame_equal(table(run, name), table(other, name), check_exact=True)


@pytest.mark.slow
def test_evaluate_gives_what_test_gives_with_no_network_and_keeps_the_earlier_result(
    program, finished_run, run, passes
):
    flags = ["--ood.detectors+=class_margin", "--ood.k", "7", "--ood.percentiles=[90]"]
    guard = (run / "guard/guard.json").read_bytes()
    dfc("evaluate", run, *flags)
    assert not passes and (run / "guard/guard.json").read_bytes() == guard
    assert {"class_margin", "df90_knn"} < set(table(run, "scores")) and record(run)["detectors"]["pt_knn"] == {"k": 7}
    assert_same_tables(run / "earlier/1", finished_run)
    assert list(load_study([Path("runs")]).runs["run"]) == ["runs/copy"]
    assert_same_tables(run, program.test(run, *flags))
    dfc("evaluate", run)  # which changes nothing, and so keeps nothing
    assert [path.name for path in (run / "earlier").iterdir()] == ["1"] and "class_margin" in table(run, "scores")


@pytest.mark.slow
def test_evaluate_needs_no_images_no_checkpoint_and_no_lightning(program):
    own = [f"--data.path={shutil.copytree(program.shared / 'shapes', 'shapes')}", "--ood.tuning_set=null"]
    run = program.fit(*own, f"--ood.folders={{noise: {write_noise(Path('noise'), 9)}}}")
    for folder in ("shapes", "noise", "cache", run / "checkpoints"):
        shutil.rmtree(folder)
    script = f"""
import sys, dfc.cli.main
assert not dfc.cli.main.main(["evaluate", {str(run)!r}, "--ood.detectors=[knn@domain]"])
assert "lightning" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert set(table(run, "results").query("detector == 'knn@domain'")["ood_set"]) == {"adjacent", "noise"}


@pytest.mark.parametrize("method", ["supcon", "insure"])
@pytest.mark.slow
def test_evaluate_takes_models_without_logits_or_with_variants(program, method, passes):
    run = program.fit(method=method)
    before = Path(shutil.copytree(run, "before"))
    passes.clear()
    dfc("evaluate", "runs")
    assert not passes
    assert_same_tables(run, before)


def test_a_multi_source_run_has_accuracy_and_its_targets_features(program, passes):
    run = program.fit("--data.target_domain=fog", dataset="domain_folder", method="erm")
    before = table(run, "accuracy")
    passes.clear()
    dfc("evaluate", run)
    assert table(run, "accuracy").equals(before) and Run(run).features("target").samples[0].startswith("fog/")
    assert not passes


@pytest.mark.slow
def test_computing_features_again_prints_no_config(run):
    shutil.rmtree(run / "features")
    ended = subprocess.run([sys.executable, "-m", "dfc", "evaluate", run], capture_output=True, text=True, check=True)
    assert (run / "features").is_dir() and "seed_everything" not in ended.stderr


@pytest.mark.slow
def test_a_new_or_changed_set_alone_is_computed_and_only_once(program, run, passes):
    folders = {name: str(program.shared / name) for name in ("noise", "tuning")} | {"a/b": "more"}
    for count, expected in ((11, 11), (11, 0), (12, 12)):
        write_noise(Path("more"), count, seed=5)
        passes.clear()
        dfc("evaluate", run, f"--ood.folders={json.dumps(folders)}")
        assert passes["test_resnet"] == expected and (table(run, "scores")["set"] == "a/b").sum() == count
    assert_same_tables(run, program.test(run, f"--ood.folders={json.dumps(folders)}"))


@pytest.mark.slow
def test_another_filter_keeps_the_classifiers_features_and_renews_the_guard(program, run, passes, strict_guards):
    weights = load_file(program.shared / "filter.safetensors")
    for factor in (2, 3):  # the second time under the same name
        save_file({name: factor * value for name, value in weights.items()}, "other.safetensors")
        passes.clear()
        dfc("evaluate", run, "--ood.filter_weights=other.safetensors")
        assert set(passes) == {"test_vit"}
        scores = [verdict.score for verdict in Guard.load(run)(program.shared / "noise")]
        np.testing.assert_allclose(scores, table(run, "scores").query("set == 'noise'")["layered_fused"], rtol=1e-2)
    assert (run / "earlier/1/guard").is_dir() and (run / "earlier/2/guard").is_dir()
    assert_same_tables(run, program.test(run, "--ood.filter_weights=other.safetensors"))


@pytest.mark.slow
def test_without_stored_features_the_checkpoint_gives_them(program, passes, refused):
    shapes = Path(shutil.copytree(program.shared / "shapes", "shapes"))
    run = program.fit("--ood.save_features=false", "--data.path=shapes")
    before = Path(shutil.copytree(run, "before"))
    dfc("evaluate", run)
    assert not (run / "features").exists()
    shapes.rename("moved")
    assert "does not exist" in refused("evaluate", run)
    other = write_classes("other/shapes", classes=5)
    assert "have changed" in refused("evaluate", run, "--data.path", other)
    dfc("evaluate", run, "--ood.save_features=true", "--data.path=moved")
    passes.clear()
    dfc("evaluate", run)
    assert not passes
    assert_same_tables(run, before)


@pytest.mark.parametrize("place", [40, -40])
def test_damaged_features_are_computed_again(finished_run, run, place, capsys):
    file = run / "features/train.safetensors"
    content = bytearray(file.read_bytes())
    content[len(content) // 2 if place < 0 else place] ^= 0x55
    file.write_bytes(content)
    dfc("evaluate", run)
    assert "damaged" in capsys.readouterr().err
    assert_same_tables(run, finished_run)


def test_a_changed_table_is_refused_until_it_is_written_again(run, refused):
    (run / "results.csv").write_text((run / "results.csv").read_text().replace("knn", "nkn", 1))
    assert "dfc evaluate" in refused("report", run)
    dfc("evaluate", run)
    assert "pt_knn" in set(load_study([run]).results["detector"])


def test_a_failed_or_killed_evaluation_loses_nothing(finished_run, run, refused, monkeypatch):
    assert "Did you mean knn?" in refused("evaluate", run, "--ood.detectors=[knnn]")
    assert "--ood.shifts '[blur, jpeg]'" in refused("evaluate", run, "--ood.shifts", "blur", "jpeg")
    assert record(run) == record(finished_run) and not (run / "earlier").exists()

    def fail(*_):
        raise OSError("broken on purpose")

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "write_settings", fail)
        refused("evaluate", run, "--ood.k=9")
    assert "1 unfinished" in refused("report", run)
    dfc("evaluate", run)
    assert_same_tables(run, finished_run)
    assert_same_tables(run / "earlier/1", finished_run)


@pytest.mark.parametrize(
    ("flag", "words"), [("--ood.percentile=[9]", "--ood.percentiles?"), ("--model.lr=1", "--ood.*")]
)
def test_evaluate_refuses_flags_that_need_training(run, capsys, flag, words):
    with pytest.raises(SystemExit):
        dfc("evaluate", run, flag)
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def test_a_detector_that_cannot_be_imported_is_named(program, run, capsys):
    for command in (["evaluate", run], ["fit", *program.flags()]):
        with pytest.raises(SystemExit):
            dfc(*command, "--ood.custom={mean: {class_path: not_there.Mean}}")
        said = capsys.readouterr().err
        assert "No module named 'not_there'" in said and "PYTHONPATH" in said and "Union" not in said


@pytest.mark.slow
def test_a_named_run_is_evaluated_again_and_never_retrained(program, passes, capsys, strict_guards):
    flags = program.flags("--run_name=r", "--ood.save_guard=false")
    dfc("fit", *flags)
    run = Path("runs/r")
    checkpoint = (run / "checkpoints/last.ckpt").read_bytes()
    passes.clear()
    dfc("fit", *flags, "--ood.percentiles=[98]")
    assert "df98_knn" in table(run, "scores") and not (run / "guard").exists()
    for rate in (0.05, 0.2):
        dfc("fit", *flags, "--ood.save_guard=true", f"--ood.false_alarm_rate={rate}")
        assert Guard.load(run).false_alarm_rate == rate
    assert not passes and (run / "checkpoints/last.ckpt").read_bytes() == checkpoint
    said = capsys.readouterr().err
    assert "already finished" not in said and said.count("does not ask for percentile 98,") == 1
    dfc("fit", "--resume", run)
    assert "already finished" in capsys.readouterr().err


@pytest.mark.slow
def test_a_sweep_is_evaluated_again_and_never_retrained(program, capsys):
    sweep = ["sweep", "--seeds", "0", *program.flags()]
    dfc(*sweep)
    (run,) = Path("runs").glob("[!.]*")
    checkpoint = (run / "checkpoints/best.ckpt").stat().st_mtime_ns
    Path("guards.yaml").write_text("ood: {save_guard: true, percentiles: [98]}")
    for more, is_done in ((["--config=guards.yaml"], False), (["--config=guards.yaml"], True), ([], False)):
        capsys.readouterr()
        dfc(*sweep, *more)
        said = capsys.readouterr().out
        assert ("1 already finished" in said) == is_done and ("does not ask for percentile 98," in said) == (not more)
        assert ("df98_knn" in table(run, "scores")) == bool(more) and (run / "guard").is_dir()
    assert (
        list(Path("runs").glob("[!.]*")) == [run] and (run / "checkpoints/best.ckpt").stat().st_mtime_ns == checkpoint
    )
    for other in ("--model.lr=0.02", f"--data.path={write_classes('other', classes=5)}"):
        dfc(*sweep, other, "--dry-run")
        assert run.name not in capsys.readouterr().out


@pytest.mark.slow
def test_more_rows_do_not_split_seeds(program, run):
    program.fit("--trainer.max_epochs=3", "--seed_everything=1", "--ood.detectors=[knn]")
    study = load_study([Path("runs")])
    assert list(study.runs["variant"]) == ["ce_resnet"] * 2
    assert study.results.groupby("detector")["seed"].nunique()[["knn", "msp"]].tolist() == [2, 1]


def test_a_runs_features_are_its_networks_with_their_names(run, shared):
    from PIL import Image

    finished, splits = Run(run), table(run, "splits")
    module = CrossEntropyModule.load_from_checkpoint(run / "checkpoints/best.ckpt", map_location="cpu").eval()
    for part in ("test", "adjacent_val"):
        features = finished.features(part)
        assert list(features.samples) == list(splits["sample"][splits["split"] == part])
        pixels = np.stack([Image.open(shared / "shapes" / name) for name in features.samples])
        expected = module(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)
        torch.testing.assert_close(features.logits, expected.logits, rtol=1e-3, atol=1e-4)
    test = finished.features("test")
    assert [finished.classes[label] for label in test.labels] == [name[:6] for name in test.samples]
    with pytest.raises(DfcError, match="Did you mean train"):
        finished.features("trian")


def test_evaluate_on_a_runs_features_gives_its_table(finished_run):
    finished = Run(finished_run)
    train, val, test, tuning = map(finished.features, ["train", "val", "test", "tuning"])
    outside = {name: finished.features(name) for name in ("adjacent", *finished.ood_sets)}
    ours = ood.evaluate(train, val, test, outside, tuning=tuning, k=5)
    theirs = table(finished_run, "results").merge(ours[["detector", "ood_set"]])
    pd.testing.assert_frame_equal(ours, theirs[ours.columns])


def test_accuracy_by_class_and_calibration_against_scikit_learn(program):
    run = program.fit("--trainer.limit_train_batches=4", "--ood.enabled=false")
    test = Run(run).features("test")
    confidences, predicted = test.logits.softmax(dim=1).max(dim=1)
    expected = metrics.precision_recall_fscore_support(test.labels, predicted, zero_division=np.nan)
    by_class = table(run, "per_class").query("split == 'test'")
    np.testing.assert_allclose(by_class[["precision", "recall"]].T, 100 * np.array(expected[:2]))
    gaps = pd.Series((predicted == test.labels).float() - confidences).groupby((15 * confidences).long().numpy()).sum()
    row = table(run, "accuracy").query("split == 'test'")
    assert row["accuracy"].item() == pytest.approx(100 * metrics.accuracy_score(test.labels, predicted)) != 100
    assert row["calibration_error"].item() == pytest.approx(100 * gaps.abs().sum() / len(test), abs=1e-3)


@pytest.mark.slow
def test_open_set_accuracy_and_each_held_out_class_against_their_definitions(program):
    run = program.fit(
        "--trainer.limit_train_batches=2", "--data.held_out_classes=[class3, class4]", "--ood.detectors=[knn]"
    )
    test, scores = Run(run).features("test"), table(run, "scores")
    known, is_correct = scores.query("set == 'test'")["knn"].to_numpy(), (test.logits.argmax(1) == test.labels).numpy()
    rows = table(run, "held_out").set_index("label")
    assert list(rows.index) == ["class3", "class4"] and 0 < is_correct.mean() < 1
    for name, row in [*rows.iterrows(), ("class", table(run, "results").iloc[0])]:
        unknown = scores[(scores["set"] == "adjacent") & scores["sample"].str.startswith(name)]["knn"].to_numpy()
        thresholds = np.unique([-np.inf, *known, *unknown])[:, None]
        area = metrics.auc((unknown <= thresholds).mean(1), ((known <= thresholds) & is_correct).mean(1))
        auroc = metrics.roc_auc_score([0] * len(known) + [1] * len(unknown), [*known, *unknown])
        assert (row["oscr"], row["auroc"], row["n_ood"]) == pytest.approx((100 * area, 100 * auroc, len(unknown)))
    dfc("report", run)
    per_seed = pd.read_csv("report/per_seed.csv").query("metric == 'oscr' and kind == 'held_out_class'")
    for reported in (per_seed["value"], pd.read_csv("report/per_held_out_class.csv").query("metric == 'oscr'")["mean"]):
        assert list(reported) == pytest.approx(list(rows["oscr"]))


def test_a_checkpoint_that_has_changed_never_meets_the_stored_features(program, run, refused):
    tested = program.test(run, "--ood.save_guard=false")
    checkpoint = torch.load(run / "checkpoints/best.ckpt")
    checkpoint["state_dict"]["network.head.weight"].neg_()
    torch.save(checkpoint, run / "checkpoints/best.ckpt")
    assert "no longer holds" in refused("evaluate", tested, "--ood.save_guard=true")
    assert record(tested)["finished"] and not (tested / "guard").exists()


def test_another_rate_keeps_a_sites_calibration_and_needs_no_checkpoint(run):
    Guard.load(run).calibrate(write_classes("site", each=20, seed=7)).save(run / "guard")
    shutil.rmtree(run / "checkpoints")
    Path("rate.yaml").write_text("method: other\nood: {false_alarm_rate: 0.1}")
    dfc("evaluate", run, "--config=rate.yaml")
    guard = Guard.load(run)
    assert (guard.false_alarm_rate, guard.calibration_images, record(run)["method"]) == (0.1, 60, "ce_resnet")


def test_a_set_in_the_data_root_that_has_changed_is_read_again(run):
    for count in (5, 8):
        write_noise(Path("data/ood/mine"), count, seed=4)
        dfc("evaluate", run, "--ood.sets=[mine]")
        assert (table(run, "scores")["set"] == "mine").sum() == count
