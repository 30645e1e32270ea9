"""What someone who knows Lightning would try."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer
from PIL import Image
from torchvision.datasets import ImageFolder

from dfc import DfcError, Guard, Run
from dfc.callbacks import OODEvaluation
from dfc.models import CrossEntropyModule
from dfc.runs.settings import Settings
from dfc.training.command import Command
from dfc.training.layering import split_flags
from tests.runs import own
from tests.studies import load_study
from tests.support import dfc, record, table, write_classes

RUN, BRIEF = Path("runs/r"), ["--ood.enabled=false", "--trainer.limit_train_batches=2"]
OWN = ["tests.runs.own"]
ALLOW = f"--allow={OWN[0]}"


def checkpoint(run, name="last"):
    return torch.load(run / "checkpoints" / f"{name}.ckpt", weights_only=True)


def fit_own(program, *flags, model=None, data=None):
    replaced = ("--config", "--model" if model else "--config", "--data" if data else "--config")
    kept = [flag for flag in program.flags() if not flag.startswith(replaced)]
    classes = [f"--model={model or 'CrossEntropyModule'}", f"--data={data or 'FolderDataModule'}"]
    dfc("fit", *classes, *kept, "--trainer.max_epochs=3", "--run_name=r", *flags)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ce_resnet", "insure"])
def test_optimizer_and_lr_scheduler_flags_replace_the_recipes(program, method):
    flags = ["--optimizer=RMSprop", "--optimizer.lr=0.004", "--lr_scheduler=StepLR", "--lr_scheduler.step_size=1"]
    run = program.fit(*BRIEF, *flags, "--trainer.max_epochs=2", method=method)
    assert list(table(run, "metrics")["train/lr"]) == pytest.approx([4e-3, 4e-4])
    assert "square_avg" in checkpoint(run)["optimizer_states"][0]["state"][0]


@pytest.mark.slow
def test_an_optimizer_or_a_scheduler_may_be_given_alone(program, refused):
    plateau = ["--lr_scheduler=ReduceLROnPlateau", "--lr_scheduler.monitor=val/loss", "--lr_scheduler.patience=0"]
    run = program.fit(*BRIEF, *plateau, "--lr_scheduler.threshold=0.99", "--trainer.max_epochs=3")
    assert list(table(run, "metrics")["train/lr"]) == pytest.approx([0.01, 0.01, 0.001])
    constant = program.fit(*BRIEF, "--optimizer=SGD", "--optimizer.lr=0.2", "--trainer.max_epochs=2")
    assert list(table(constant, "metrics")["train/lr"]) == pytest.approx([0.2, 0.2])
    assert "optimizer" in refused("fit", "--resume", constant, "--optimizer.lr=0.3")


@pytest.mark.parametrize("again", [["--resume", RUN], ["--ckpt_path=last"], None])
@pytest.mark.slow
def test_a_finished_run_can_be_extended(program, refused, again):
    flags = program.flags("--run_name=r", "--trainer.max_epochs=2", "--ood.detectors=[knn]")
    dfc("fit", *flags)
    before = table(RUN, "scores")
    dfc("fit", *(again or flags), "--trainer.max_epochs=4")
    assert list(table(RUN, "metrics")["epoch"]) == [0, 1, 2, 3] and checkpoint(RUN)["global_step"] == 40
    assert table(RUN, "metrics")["train/lr"][2] > 1e-3  # the schedule is that of the new length
    assert table(RUN / "earlier/1", "scores").equals(before) and not table(RUN, "scores").equals(before)
    after = table(RUN, "scores")
    dfc("evaluate", RUN)
    assert table(RUN, "scores").equals(after)
    assert "max_epochs: 3 now, 4 before" in refused("fit", "--resume", RUN, "--trainer.max_epochs=3")


@pytest.mark.slow
def test_an_extended_run_is_not_averaged_with_unbroken_ones(program):
    flags = ["--ood.enabled=false", "--trainer.max_epochs=-1", "--trainer.max_steps=7"]
    dfc("fit", *program.flags(*flags, "--trainer.max_steps=3", "--run_name=r"))
    dfc("fit", "--resume", RUN, "--trainer.max_steps=7")
    program.fit(*flags, "--seed_everything=1")
    study = load_study([Path("runs")])
    assert (
        checkpoint(RUN)["global_step"] == 7 and study.runs["variant"].nunique() == 2 and "trained on" in study.notes[0]
    )


@pytest.mark.slow
def test_ckpt_path_last_finds_the_run_of_these_settings(program, refused, monkeypatch):
    flags = program.flags(*BRIEF, "--trainer.callbacks+=tests.runs.plugins.Break", "--trainer.max_epochs=2")
    monkeypatch.setenv("BREAK_AT", "epoch 1")
    refused("fit", *flags)
    monkeypatch.delenv("BREAK_AT")
    (broken,) = Path("runs").iterdir()
    newer = program.fit(*BRIEF, "--model.lr=0.02")
    dfc("test", "--ckpt_path=best")
    (tested,) = Path("runs").glob("*-test-*")
    assert record(tested)["checkpoint"] == str(newer / "checkpoints/best.ckpt")
    dfc("fit", *flags, "--ckpt_path=last")
    assert record(broken)["finished"] and len(list(Path("runs").iterdir())) == 3
    assert "no checkpoint of a run with these settings" in refused("fit", *flags, "--model.lr=0.5", "--ckpt_path=last")


@pytest.mark.slow
def test_a_model_checkpoints_monitor_chooses_what_is_tested(program):
    monitor = [
        "--trainer.callbacks+=ModelCheckpoint",
        "--trainer.callbacks.monitor=val/loss",
        "--trainer.callbacks.mode=max",
    ]
    run = program.fit(*monitor, "--trainer.max_epochs=3", "--ood.enabled=false")
    (own_file,) = (run / "checkpoints/own").iterdir()
    worst = table(run, "metrics").set_index("epoch")["val/loss"].idxmax()
    assert record(run)["best_epoch"] == torch.load(own_file)["epoch"] == worst < 2
    assert record(run)["checkpoint_chosen_by"] == "the highest val/loss"
    assert table(program.test(run), "accuracy").equals(table(run, "accuracy"))
    dfc("validate", "--ckpt_path", own_file)


def test_overfit_batches_repeats_the_same_images(program, monkeypatch):
    seen, losses = [], CrossEntropyModule.losses
    monkeypatch.setattr(CrossEntropyModule, "losses", lambda m, b: seen.append(b.indices.tolist()) or losses(m, b))
    program.fit("--trainer.overfit_batches=2", "--trainer.max_epochs=3", "--ood.enabled=false")
    assert seen == seen[:2] * 3 and seen[0] != seen[1] and len({index // 61 for index in seen[0]}) > 1


@pytest.mark.parametrize(
    ("flag", "meant"),
    [
        ("--trainer.max_epoch=2", "--trainer.max_epochs"),
        ("--max_epochs=2", "--trainer.max_epochs"),
        ("--model.backbon=x", "--model.backbone"),
        ("--data.batchsize=2", "--data.batch_size"),
        ("--ood.percentile=[9]", "--ood.percentiles"),
        ("--run-name=x", "--run_name"),
        ("--config=typo.yaml", "--model.weight_decay"),
    ],
)
def test_a_mistyped_flag_gets_one_line_and_a_suggestion(capsys, flag, meant):
    Path("typo.yaml").write_text("model: {init_args: {weight_decai: 0.1}}")
    with pytest.raises(SystemExit, match="2"):
        dfc("fit", "--config=configs/eurosat.yaml", flag)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(f"Did you mean {meant}?")


def test_a_mistyped_flag_of_a_command_without_a_trainer_gets_a_suggestion(capsys):
    with pytest.raises(SystemExit, match="2"):
        dfc("guard", "score", "guard", "images", "--false-alarm-rat3=0.1")
    assert capsys.readouterr().err == "Error: There is no option --false-alarm-rat3. Did you mean --false-alarm-rate?\n"


@pytest.mark.parametrize(("model", "data"), [("Plain", None), (None, "Folders"), ("Plain", "Folders")])
@pytest.mark.slow
def test_own_classes_through_to_test_and_a_guard_that_scores(program, model, data, strict_guards):
    shapes = program.shared / "shapes"
    flags = [f"--data.root={shapes}"] if data else ["--data.held_out_classes=[]"]
    fit_own(program, *flags, model=model and f"tests.runs.own.{model}", data=data and f"tests.runs.own.{data}")
    assert table(RUN, "accuracy")["accuracy"].min() > 80
    assert table(program.test(RUN, ALLOW), "scores").equals(table(RUN, "scores"))
    dfc("guard", "score", RUN, shapes, program.shared / "noise", ALLOW)
    verdicts = pd.read_csv("verdicts.csv")
    assert (verdicts["label"][:305] == [f"class{row // 61}" for row in range(305)]).mean() > 0.8
    assert (verdicts["verdict"][305:] != "known").all()
    tested = table(RUN, "scores").query("set == 'test'")
    scores = [verdict.score for verdict in Guard.load(RUN, allow=OWN)([shapes / name for name in tested["sample"]])]
    np.testing.assert_allclose(scores, tested["layered_fused"], rtol=1e-2, atol=1e-2)
    shutil.rmtree(RUN / "features")
    dfc("evaluate", RUN)
    assert table(RUN, "scores").query("set == 'test'").equals(tested)


@pytest.mark.slow
def test_evaluation_sees_the_loaders_own_tensors_and_none_that_trained(program, monkeypatch):
    loaded, load = set(), ImageFolder.__getitem__
    step = own.Plain.training_step

    def noting(module, batch, batch_idx):
        loaded.update(module.trainer.train_dataloader.dataset.indices)
        return step(module, batch, batch_idx)

    monkeypatch.setattr(own.Plain, "training_step", noting)
    shapes = program.shared / "shapes"
    fit_own(program, f"--data.root={shapes}", model="tests.runs.own.Plain", data="tests.runs.own.Folders")
    assert loaded == set(np.flatnonzero(table(RUN, "splits")["split"] == "train"))
    data, test = own.Folders(str(shapes)), Run(RUN).features("test")
    data.setup("test")
    rows = np.flatnonzero(table(RUN, "splits")["split"] == "test")
    images = torch.stack([load(data.parts[0].dataset, row)[0] for row in rows])
    expected = own.Plain.load_from_checkpoint(RUN / "checkpoints/best.ckpt")(images)
    torch.testing.assert_close(test.logits.log_softmax(dim=1), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_grey_tensors_with_numbered_classes_and_no_test_loader(program, refused, capsys):
    classes = {"model": "tests.runs.own.Plain", "data": "tests.runs.own.GreyTensors"}
    fit_own(program, "--model.classes=12", "--model.channels=1", **classes)
    assert "split equally" in capsys.readouterr().err and record(RUN)["classes"] == list(map(str, range(12)))
    assert table(program.test(RUN, ALLOW), "accuracy").equals(table(RUN, "accuracy"))
    images = (255 * own.GreyTensors().images[:12, 0]).round().byte().numpy()
    assert [verdict.label for verdict in Guard.load(RUN, allow=OWN)(list(images))] == record(RUN)["classes"]
    dfc("predict", "--ckpt_path", RUN / "checkpoints/last.ckpt", ALLOW)
    assert len(pd.read_csv("predictions.csv")) == (table(RUN, "splits")["split"] == "test").sum()
    flags = [f"--{key}={value}" for key, value in classes.items()]
    assert "`mean` and `std`" in refused("fit", *flags, "--data.scale=3", "--ood.enabled=false")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_own_classes_in_an_own_trainer_spare_the_users_files(program):
    def fit():
        callback = OODEvaluation(k=5, sets=[], tuning_set=None, **program.filter)
        trainer = Trainer(max_epochs=3, accelerator="cpu", callbacks=[callback], logger=False)
        trainer.fit(own.Plain(), datamodule=own.Folders(str(program.shared / "shapes")))

    Path("results.csv").write_text("mine\n")
    with pytest.raises(DfcError, match=r"results\.csv is not"):
        fit()
    Path("results.csv").rename("kept.csv")
    fit()
    fit()
    assert Guard.load("guard", allow=OWN)(program.shared / "shapes/class3/000.png").label == "class3"


@pytest.mark.slow
def test_a_finished_run_as_the_start_of_training_and_as_the_filter(program, finished_run, refused):
    flags = [
        flag for flag in program.flags() if not flag.startswith(("--model.backbone", "--model.pre", "--ood.filter_"))
    ]
    flags += [f"--model.weights={finished_run}", f"--ood.filter_model={finished_run}", "--ood.filter_image_size=32"]
    dfc(
        "fit",
        *flags,
        "--model.lr=1e-12",
        "--model.final_lr=0",
        "--model.freeze_batch_norm=true",
        "--quick=true",
        "--run_name=r",
    )
    ours, theirs = Run(RUN).features("test"), Run(finished_run).features("test")
    torch.testing.assert_close(ours.features, theirs.features, atol=1e-4, rtol=1e-3)
    assert json.loads((RUN / "guard/guard.json").read_text())["encoders"]["domain"]["network"]["name"] == "test_resnet"
    assert torch.cosine_similarity(ours.domain_features, theirs.features).min() > 0.8  # it crops a little
    assert "would ignore" in refused("fit", *flags, "--model.pretrained=false")


@pytest.mark.slow
def test_a_time_limit_pauses_a_run_and_does_not_finish_it(program, refused, monkeypatch, capsys):
    flags = ["--ood.enabled=false", "--trainer.max_epochs=3"]
    limited = program.flags(*flags, "--trainer.max_time=00:01:00:00", "--run_name=r")

    def run_out_at(step):
        def check(timer, trainer, *_, **__):
            if trainer.global_step == step:
                timer.load_state_dict({"time_elapsed": {"train": 1e6}})
            timer._check_time_remaining(trainer)

        monkeypatch.setattr(Timer, "on_train_batch_end", check)

    run_out_at(4)
    assert "first epoch" in refused("fit", *limited)
    for step in (10, 24):
        run_out_at(step)
        dfc("fit", *limited)
        assert "max_time" in capsys.readouterr().err and not record(RUN)["finished"]
    run_out_at(30)
    dfc("fit", *limited)
    assert record(RUN)["finished"]
    torch.testing.assert_close(
        checkpoint(RUN)["state_dict"], checkpoint(program.fit(*flags))["state_dict"], rtol=0, atol=0
    )


def test_a_run_that_stopped_early_trains_no_further(program, refused, monkeypatch):
    stop = [
        "--trainer.callbacks+=EarlyStopping",
        "--trainer.callbacks.monitor=val/loss",
        "--trainer.callbacks.min_delta=99",
    ]
    flags = [*BRIEF, "--trainer.callbacks+=tests.runs.plugins.Break", *stop, "--trainer.callbacks.patience=1"]
    monkeypatch.setenv("BREAK_AT", "evaluation")
    refused("fit", *program.flags(*flags, "--trainer.max_epochs=9", "--run_name=r"))
    monkeypatch.delenv("BREAK_AT")
    dfc("fit", "--resume", RUN)
    assert checkpoint(RUN)["epoch"] == 1 and record(RUN)["finished"]


def test_a_module_with_its_own_checkpoint_and_arguments(program):
    flags = ["--data.held_out_classes=[]", "--seed_everything=3", "--model.weights=DEFAULT", "--model.cache=elsewhere"]
    fit_own(program, *flags, "--ood.enabled=false", model="tests.runs.own.Opinionated")
    assert record(RUN)["checkpoint_chosen_by"] == "the highest val_loss" and record(RUN)["best_epoch"] == 0
    dfc("test", "--ckpt_path", RUN / "checkpoints/own/bare.ckpt", ALLOW)
    dfc("test", "--ckpt_path=best", "--data.batch_size=8", ALLOW)
    tested = list(Path("runs").glob("*-test-*"))
    figures = [table(run, "accuracy")[["n", "accuracy", "calibration_error"]] for run in (RUN, *tested)]
    assert len(tested) == 2 and all(figures[0].equals(others) for others in figures[1:])


@pytest.mark.filterwarnings("ignore")
def test_an_own_trainers_random_split_is_the_one_that_is_evaluated(program):
    callback = OODEvaluation(k=5, sets=[], tuning_set=None, save_guard=False, **program.filter)
    trainer = Trainer(max_epochs=1, accelerator="cpu", callbacks=[callback], logger=False)
    trainer.fit(own.Opinionated(), datamodule=own.Folders(str(program.shared / "shapes")))
    subset = trainer.train_dataloader.dataset
    trained = {Path(subset.dataset.samples[row][0]) for row in subset.indices}
    tested = {program.shared / "shapes" / name for name in callback.outcome.scores["sample"]}
    assert len(tested) == 61 and not tested & trained


def test_an_own_datamodules_bursts_are_not_evaluated(program, refused):
    for file in write_classes("bursts", classes=5, each=4).rglob("*.png"):
        for step in range(1, 12):
            Image.open(file).point(lambda value, step=step: value + step % 3).save(
                f"{file}.{step}.png", compress_level=step % 9
            )
    flags = ["--model=tests.runs.own.Plain", "--data=tests.runs.own.Folders", "--data.root=bursts"]
    assert "too few scenes" in refused("fit", *flags, "--ood.enabled=false")


@pytest.mark.parametrize(
    ("first", "second", "key"),
    [
        ("trainer: {callbacks: {class_path: tests.runs.plugins.Break}}", "quick: false", "trainer.callbacks"),
        (
            "trainer: {max_epochs: -1, max_time: '00:00:00:02'}",
            "trainer: {max_epochs: -1, max_time: '00:01:00:00'}",
            "trainer.max_time",
        ),
        ("quick: false", "model: {init_args: {momentum: 0.5}}", "model.momentum"),
    ],
)
def test_what_counts_as_another_training(first, second, key):
    def settings(text):
        Path("more.yaml").write_text(text)
        return Command("fit", split_flags(["--config=configs/eurosat.yaml", "--config=more.yaml"])).settings()

    older = Settings(settings(first).text.replace("    momentum: 0.9\n", ""))  # as if that argument were new
    assert list(settings(second).training_changes(older)) == [key] and not settings(first).training_changes(older)
