"""Which runs are the same: by the content of their weights, code, images and splits, however they were asked for."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from lightning.pytorch import Trainer
from PIL import Image

from dfc import Guard
from dfc.callbacks import OODEvaluation
from dfc.datamodules import FolderDataModule
from dfc.runs.contents import commits_of, contents_of
from dfc.runs.folder import RunFolder
from dfc.runs.settings import Settings
from dfc.training.command import Command
from dfc.training.layering import split_flags
from tests.studies import load_study
from tests.support import COMMAND, dfc, picture, record, save, table, write_classes, write_noise

RUN, BRIEF = Path("runs/r"), ["--ood.enabled=false", "--trainer.limit_train_batches=2"]
CODE = """from helpers import scale, unused
from dfc.models import CrossEntropyModule
SHIFT = 1
class Mine(CrossEntropyModule):
    def losses(self, batch):
        return {"loss": scale(super().losses(batch)["loss"]) + SHIFT}
"""
HELPERS = "def scale(loss):\n    return 2 * loss\ndef unused():\n    pass\n"


@pytest.fixture
def own_code(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    Path("mine.py").write_text(CODE)
    Path("helpers.py").write_text(HELPERS)
    yield
    for name in ("mine", "helpers"):
        sys.modules.pop(name, None)


def edit(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new))


def methods():
    return list(load_study([Path("runs")]).runs.sort_values("seed")["variant"])


@pytest.mark.parametrize(
    ("file", "old", "new", "counts"),
    [
        ("mine.py", "+ SHIFT", "- SHIFT", True),
        ("mine.py", "SHIFT = 1", "SHIFT = 2", True),
        ("helpers.py", "2 * loss", "3 * loss", True),
        ("helpers.py", "pass", "return 1", True),
        ("mine.py", "batch):", 'batch):  # why\n        """What."""', False),
        ("mine.py", "SHIFT = 1", "import os\nSHIFT = 1\nMORE = 2\nclass Other: pass", True),
    ],
)
def test_whole_files_count_without_their_comments(own_code, file, old, new, counts):
    before = contents_of({"model.class_path": "mine.Mine"})
    edit(file, old, new)
    assert before and (contents_of({"model.class_path": "mine.Mine"}) != before) == counts


@pytest.mark.parametrize(
    ("importing", "init"),
    [
        ("import losses.focal", ""),
        ("import losses", "from . import focal"),
        ("from losses import *", "__all__ = ['focal']"),
        ("import importlib; importlib.import_module('losses.focal')", ""),
        ("import losses", "for found in iter_modules(__path__): import_module(f'.{found.name}', __name__)"),
    ],
)
def test_a_loss_that_a_decorator_registers_counts_and_nothing_is_imported(own_code, importing, init):
    Path("losses").mkdir()
    Path("losses/__init__.py").write_text(f"{init}\nraise SystemExit")
    Path("losses/focal.py").write_text("@register('focal')\ndef focal(x): return 2 * x")
    Path("mine.py").write_text(f"{importing}\n{CODE}")
    before = contents_of({"model.class_path": "mine.Mine"})
    edit("losses/focal.py", "2 * x", "3 * x")
    assert contents_of({"model.class_path": "mine.Mine"}) != before and "losses" not in sys.modules


def test_a_library_that_pip_has_put_on_the_path_is_not_the_users_code(own_code):
    Path("helpers-1.0.dist-info").mkdir()
    Path("helpers-1.0.dist-info/RECORD").write_text("helpers.py,,\n")
    before = contents_of({"model.class_path": "mine.Mine"})
    edit("helpers.py", "2 * loss", "3 * loss")
    assert contents_of({"model.class_path": "mine.Mine"}) == before


def test_the_digest_that_an_earlier_release_stored_is_recognised_until_the_code_is_edited(own_code):
    def changes():
        now = Command("fit", split_flags(["--config=configs/eurosat.yaml", "--model=mine.Mine"])).settings()
        return list(now.training_changes(Settings(now.text, contents={"model.class_path": "0a1cf8f168048f7a"})))

    assert changes() == []
    edit("helpers.py", "2 * loss", "3 * loss")
    assert changes() == ["model.class_path"]


def test_the_commit_of_a_users_code_is_found_where_git_tracks_it(own_code):
    def git(*words):
        return subprocess.check_output(["git", "-c", "user.name=a", "-c", "user.email=a@b", *words], text=True).strip()

    values = {"model.class_path": "mine.Mine"}
    git("init")
    assert commits_of(values) == {}
    git("add", "mine.py")
    git("commit", "-m", "first")
    assert commits_of(values) == {"mine.Mine": git("rev-parse", "HEAD")}
    edit("mine.py", "1", "2")
    assert commits_of(values) == {"mine.Mine": git("rev-parse", "HEAD") + "-dirty"}


@pytest.mark.slow
def test_a_method_is_named_for_itself_and_its_edited_code_makes_another_run(program, own_code, refused, capsys):
    flags = program.flags(*BRIEF, "--model=mine.Mine")
    sweep = ["sweep", "--seeds", "0", "--dry-run", *flags]
    dfc("fit", *flags, "--run_name=r-seed0", "--ood.save_guard=false")
    dfc(*sweep)
    assert "1 already finished" in capsys.readouterr().out
    edit("helpers.py", "2 * loss", "3 * loss")
    dfc(*sweep)
    assert "0 already finished" in capsys.readouterr().out
    assert "mine.Mine, edited or replaced" in refused("fit", *flags, "--run_name=r-seed0")
    dfc("fit", *flags, "--seed_everything=1")
    assert len(set(methods())) == 2 and all(name.startswith("mine (class_path=mine.Mine@") for name in methods())


@pytest.mark.slow
def test_weights_count_by_their_bytes_and_not_by_their_place(program, refused):
    def fit(seed, file):
        return program.flags(*BRIEF, f"--model.weights={file}", "--model.pretrained=true", f"--seed_everything={seed}")

    weights = timm.create_model("test_resnet").state_dict()
    torch.save(weights, "a.pt")
    dfc("fit", *fit(0, "a.pt"), "--run_name=r")
    dfc("fit", *fit(1, shutil.copy("a.pt", "b.pt")))
    torch.save({name: 2 * value for name, value in weights.items()}, "a.pt")
    assert "edited or replaced" in refused("fit", *fit(0, "a.pt"), "--run_name=r")
    dfc("fit", *fit(2, "a.pt"))
    first, copied, replaced = methods()
    assert first == copied != replaced and record(program.test(RUN))["settings"] == record(RUN)["settings"]


@pytest.mark.slow
def test_a_sweep_notices_other_ood_images_and_other_images_of_the_dataset(program, capsys):
    own = [f"--data.path={write_classes('own')}", "--data.held_out_classes=[]", "--ood.tuning_set=null"]
    flags = program.flags(*own, "--ood.folders={noise: noise}", "--ood.detectors=[knn]")

    def planned(*more):
        capsys.readouterr()
        dfc("sweep", "--seeds", "0", "--dry-run", *flags, *more)
        return capsys.readouterr().out

    write_noise(Path("noise"), 5)
    name = planned().split()[-1]
    fit = ["fit", "--ood.save_guard=false", *flags, f"--run_name={name}"]
    dfc(*fit)
    Path("grid.yaml").write_text("tests: [{trainer.precision: 32}]")
    dfc(*shlex.split(planned("--grid=grid.yaml").splitlines()[-1])[3:])
    assert planned("--grid=grid.yaml").count("1 already finished") == 2
    write_noise(Path("noise"), 6)
    assert "only evaluated again" in (plan := planned("--grid=grid.yaml")) and "1 already finished" not in plan
    dfc(*fit)
    assert "1 already finished" in planned() and set(table(Path("runs", name), "results")["n_ood"]) == {6}
    save(Path("own/class0/new.png"), picture(0, np.random.default_rng(9)))
    assert "trained again" in (plan := planned()) and plan.split()[-1] != name


def test_seeds_of_a_datamodule_that_splits_at_random_are_averaged(program, capsys):
    flags = [flag for flag in program.flags(*BRIEF) if not flag.startswith(("--data", "--config"))]
    flags = ["--model=CrossEntropyModule", "--data=tests.runs.plugins.ShuffledTensors", *flags]
    for seed in (0, 1, 1):
        dfc("fit", *flags, f"--seed_everything={seed}", f"--run_name={seed}")
    assert "already finished" in capsys.readouterr().err and methods() == ["ce_resnet"] * 2


@pytest.mark.slow
def test_new_images_change_no_split_in_resuming_testing_or_evaluating(program, refused, monkeypatch):
    images = write_classes("own", each=30)
    for file in list(images.glob("class0/*"))[:10]:  # bursts, whose scenes must be kept too
        Image.open(file).point(lambda value: value + 1).save(file.with_stem(f"{file.stem}b"))
    flags = ["--data.path=own", "--data.held_out_classes=[]", "--trainer.max_epochs=2", "--ood.detectors=[knn]"]
    flags += ["--trainer.callbacks+=tests.runs.plugins.Break", "--ood.save_guard=false"]
    unbroken = program.fit(*flags)
    with monkeypatch.context() as patch:
        patch.setenv("BREAK_AT", "epoch 1")
        refused("fit", *program.flags(*flags, "--run_name=r"))
    for label, name in enumerate(["class0", "class1", "another"]):
        save(images / name / "00.png", picture(label, np.random.default_rng(9)))
    monkeypatch.setattr(FolderDataModule, "split", None)
    dfc("fit", "--resume", RUN)
    tested = program.test(RUN, "--allow=tests")
    shutil.rmtree(RUN / "features")
    dfc("evaluate", RUN)
    for run in (RUN, tested):
        assert all(table(run, name).equals(table(unbroken, name)) for name in ("splits", "scores", "accuracy"))
    assert "other images" in refused("fit", "--resume", RUN)


@pytest.mark.slow
def test_a_checkpoint_is_never_tested_on_images_that_may_have_trained_it(program, refused):
    run = program.fit(*BRIEF, f"--data.path={write_classes('own')}", "--data.held_out_classes=[]")
    loose = shutil.copy(run / "checkpoints/best.ckpt", "loose.ckpt")
    other = program.test(run, f"--data.path={write_classes('other', seed=5)}")
    assert record(other)["data_fingerprint"] != record(run)["data_fingerprint"]
    Path("own/class0/000.png").unlink()
    assert "have changed" in refused("test", "--ckpt_path", run / "checkpoints/best.ckpt")
    assert "in its run's folder" in refused("test", "--ckpt_path", loose)


@pytest.mark.slow
def test_copies_of_the_datasets_images_are_in_no_ood_set_even_if_the_run_samples_it(program, refused):
    shutil.copytree(program.shared / "shapes", write_noise(Path("mixed"), 7, seed=3) / "old")
    flags = ["--ood.folders={mixed: mixed}", "--ood.tuning_set=null", "--ood.detectors=[knn]", "--ood.save_guard=false"]
    run = program.fit(*flags, "--data.max_images=100")
    dfc("evaluate", run, "--ood.folders={again: mixed}")
    for results in (run, run / "earlier/1"):
        assert list(table(results, "results").query("ood_kind == 'out_of_domain'")["n_ood"]) == [7]
    assert "copies of the dataset's own" in refused("evaluate", run, "--ood.folders={old: mixed/old}")


@pytest.mark.slow
def test_missing_sets_are_named_in_one_warning(program, capsys):
    program.fit("--ood.sets=[svhn, mnist, texture]", "--ood.detectors=[knn]", "--trainer.limit_train_batches=1")
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "not available" in line]
    assert "svhn, mnist, texture" in warning


@pytest.mark.slow
def test_ranks_go_on_with_the_sets_that_all_of_them_have(program, importable):
    flags = ["--ood.sets=[late]", "--trainer.devices=2", "--trainer.callbacks+=tests.runs.plugins.LateSet"]
    subprocess.run([*COMMAND, "fit", *program.flags(*flags, "--run_name=r")], check=True, timeout=300)
    assert Path("data/ood/late").is_dir() and record(RUN)["finished"] and record(RUN)["ood_sets"] == ["noise"]


@pytest.mark.slow
@pytest.mark.parametrize("step", ["write_settings", "write_results", "guard"])
def test_after_a_kill_in_evaluate_the_next_command_leaves_a_guard_that_fits_the_config(run, refused, monkeypatch, step):
    def dying(source, target):
        replace(source, target)
        if Path(target).name == {"write_settings": "config.yaml", "write_results": "results.csv"}.get(
            step, "guard.json"
        ):
            raise OSError("broken on purpose")

    replace = Path.replace
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", dying)
        refused("evaluate", run, "--ood.false_alarm_rate=0.2", "--ood.detectors=[knn]")
    assert not record(run)["finished"] and (step != "write_settings" or not (run / "results.csv").exists())
    dfc("evaluate", run)
    assert Guard.load(run).false_alarm_rate == RunFolder(run).settings().values["ood.false_alarm_rate"] == 0.2


@pytest.mark.parametrize(
    "text",
    [
        "trainer: {max_epochs: 1}\ntrainer: {min_epochs: 1}",
        "model: {init_args: {lr: 0.1, lr: 0.2}}",
        "model.lr: 0.1\nmodel: {init_args: {lr: 0.2}}",
    ],
)
def test_a_repeated_key_is_refused(program, refused, text):
    Path("twice.yaml").write_text(text)
    assert "is given twice" in refused("fit", *program.flags("--config=twice.yaml"))
    assert "is given twice" in refused("fit", *program.flags("--ood.folders={a: x, a: y}"))


def test_a_key_means_the_same_in_a_file_as_on_the_command_line(run, capsys):
    def settings(*flags):
        return Command("fit", split_flags(["--config=configs/eurosat.yaml", *flags])).settings().config

    Path("more.yaml").write_text("quick: true\nmodel.lr: 0.5\ntrainer: {max_epochs: 9}")
    inline = ["--quick=true", "--model.lr=0.5", "--trainer={max_epochs: 9}"]
    assert settings("--config=more.yaml") == settings(*inline) and settings(*inline)["trainer"]["max_epochs"] == 9
    Path("again.yaml").write_text(json.dumps({"resume": str(run)}))
    dfc("fit", "--config=again.yaml")
    assert "already finished" in capsys.readouterr().err


def test_every_seed_draws_its_curves_at_the_same_epochs(program):
    for label, each in enumerate((12, 12, 90, 12)):
        write_classes("uneven", each=each, seed=label, names=[f"class{label}"])
    trainer, intervals, sizes = Trainer(accelerator="cpu", logger=False), set(), set()
    for held_out in ("class0", "class2"):
        data = FolderDataModule("uneven", held_out_classes=[held_out], image_size=32, group_near_duplicates=False)
        callback = OODEvaluation(sets=[], folders={"t": program.shared / "tuning"}, tuning_set="t", **program.filter)
        callback.find_sets(data)
        intervals.add(callback._epochs_between_points(trainer))
        sizes.add(len(data.splits.indices("train")))
    assert len(intervals) == 1 and max(sizes) > 2 * min(sizes)
