import errno
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch
from filelock import FileLock

from dfc.training.checkpoints import BestAndLast
from tests.support import COMMAND, dfc, record, table, wait_for, write_classes

BREAKABLE = ["--trainer.callbacks+=tests.runs.plugins.Break", "--trainer.max_epochs=3", "--ood.every_n_epochs=1"]
RUN = Path("runs/broken")


def assert_same(run, unbroken, tables=("scores", "results", "accuracy", "collapse", "metrics")):
    for name in tables:
        pd.testing.assert_frame_equal(table(run, name), table(unbroken, name), check_exact=True, check_like=True)
    assert record(run)["best_epoch"] == record(unbroken)["best_epoch"] and record(run)["finished"]


@pytest.mark.parametrize(
    ("method", "moment", "more"),
    [
        ("ce_resnet", "epoch 0", []),
        ("ce_resnet", "epoch 2", ["--data.num_workers=1", "--data.max_store_gb=0"]),
        ("ce_resnet", "evaluation", []),
        ("supcon", "epoch 1", []),
        ("tgt", "epoch 1", []),
        ("insure", "epoch 2", ["--model.average_from_step=4"]),
        ("insure", "evaluation", ["--model.average_from_step=4"]),
    ],
)
@pytest.mark.slow
def test_a_resumed_run_ends_as_an_unbroken_one(program, refused, monkeypatch, method, moment, more):
    unbroken = program.fit(*BREAKABLE, *more, method=method)
    monkeypatch.setenv("BREAK_AT", moment)
    refused("fit", *program.flags(*BREAKABLE, *more, "--run_name=broken", method=method))
    monkeypatch.delenv("BREAK_AT")
    before = record(RUN)
    assert not before["finished"]
    dfc("fit", "--resume", RUN)
    assert_same(RUN, unbroken)
    assert record(RUN)["wandb_id"] == before["wandb_id"]


@pytest.mark.parametrize("moment", ["validation 1", "epoch 2", "evaluation"])
@pytest.mark.slow
def test_a_multi_source_run_that_is_bounded_by_steps_resumes(program, refused, monkeypatch, moment):
    flags = [BREAKABLE[0], "--trainer.max_epochs=-1", "--trainer.max_steps=8", "--model.average_from_step=2"]
    flags = program.flags(*flags, "--data.target_domain=fog", dataset="domain_folder", method="insure")
    dfc("fit", *flags, "--run_name=unbroken")
    monkeypatch.setenv("BREAK_AT", moment)
    refused("fit", *flags, "--run_name=broken")
    monkeypatch.delenv("BREAK_AT")
    dfc("fit", "--resume", RUN)
    assert_same(RUN, Path("runs/unbroken"), tables=("accuracy", "metrics"))


@pytest.mark.slow
def test_a_break_straight_after_a_save_loses_no_logged_value(program, refused, monkeypatch):
    save = BestAndLast.on_train_epoch_end

    def save_and_break(*arguments):
        save(*arguments)
        raise OSError("broken on purpose")

    with monkeypatch.context() as patch:
        patch.setattr(BestAndLast, "on_train_epoch_end", save_and_break)
        refused("fit", *program.flags(*BREAKABLE, "--run_name=broken"))
    dfc("fit", "--resume", RUN)
    assert_same(RUN, program.fit(*BREAKABLE))


@pytest.mark.slow
def test_a_run_resumes_in_another_memory_format(program, refused, monkeypatch):
    flags = [BREAKABLE[0], "--trainer.max_epochs=2", "--ood.enabled=false", "--trainer.limit_train_batches=2"]
    unbroken = program.fit(*flags)
    monkeypatch.setenv("BREAK_AT", "epoch 1")
    refused("fit", *program.flags(*flags, "--run_name=broken"))
    monkeypatch.delenv("BREAK_AT")
    dfc("fit", "--resume", RUN, "--model.channels_last=false")
    ours, theirs = (torch.load(run / "checkpoints/last.ckpt")["state_dict"] for run in (RUN, unbroken))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_a_resumed_run_is_the_same_wandb_run(program, refused, monkeypatch):
    monkeypatch.setenv("BREAK_AT", "epoch 1")
    refused("fit", *program.flags(*BREAKABLE, "--run_name=broken", "--wandb.enabled=true", "--ood.enabled=false"))
    monkeypatch.delenv("BREAK_AT")
    (RUN / "wandb").rename(RUN / "earlier")
    dfc("fit", "--resume", RUN)
    assert [path.name for path in RUN.rglob("*.wandb")] == [f"run-{record(RUN)['wandb_id']}.wandb"] * 2


def test_a_run_that_is_still_going_is_not_started_again(program, refused):
    with FileLock(RUN / ".lock"):
        assert "still running" in refused("fit", *program.flags("--run_name=broken"))
    assert not (RUN / "run.json").exists()


def test_a_finished_run_is_not_passed_off_as_one_on_other_images(program, refused, capsys):
    flags = program.flags(f"--data.path={write_classes('own')}", "--data.held_out_classes=[]", "--ood.enabled=false")
    for _ in range(2):
        dfc("fit", *flags, "--run_name=mine")
    assert "already finished" in capsys.readouterr().err
    write_classes("own", each=13)
    assert "other images" in refused("fit", *flags, "--run_name=mine")


@pytest.mark.slow
def test_the_best_score_is_remembered(program, refused, monkeypatch):
    monkeypatch.setenv("BREAK_AT", "epoch 1")
    refused("fit", *program.flags(*BREAKABLE, "--run_name=broken"))
    monkeypatch.delenv("BREAK_AT")
    assert "model.lr" in refused("fit", "--resume", RUN, "--model.lr=0.5")
    last, best = torch.load(RUN / "checkpoints/last.ckpt"), (RUN / "checkpoints/best.ckpt").read_bytes()
    last["callbacks"]["BestAndLast"]["best_score"] = 101.0
    torch.save(last, RUN / "checkpoints/last.ckpt")
    assert "--allow tests.runs.plugins.Break" in refused("fit", "--ckpt_path", RUN / "checkpoints/last.ckpt")
    dfc("fit", "--ckpt_path", RUN / "checkpoints/last.ckpt", "--allow=tests.runs.plugins.Break")
    assert record(RUN)["best_epoch"] == 0 and (RUN / "checkpoints/best.ckpt").read_bytes() == best


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EACCES])
@pytest.mark.slow
def test_a_failed_save_leaves_the_last_checkpoint_whole(program, refused, monkeypatch, number):
    write = Path.write_bytes

    def failing(path, content):
        if path.name.startswith(".last.ckpt") and path.with_name("last.ckpt").exists():
            write(path, content[:100])
            raise OSError(number, os.strerror(number))
        return write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", failing)
        assert os.strerror(number) in refused("fit", *program.flags(*BREAKABLE, "--run_name=broken"))
    assert sorted(path.name for path in (RUN / "checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]
    assert torch.load(RUN / "checkpoints/last.ckpt", weights_only=True)["epoch"] == 0
    dfc("fit", "--resume", RUN)
    assert_same(RUN, program.fit(*BREAKABLE))


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "rank", "name", "moment"),
    [
        (1, 0, "SIGTERM", "epoch 1"),
        (2, 0, "SIGTERM", "evaluation"),
        (2, 0, "SIGKILL", "epoch 1"),
        (2, 1, "SIGTERM", "validation 1"),
    ],
)
def test_a_signal_ends_every_rank_and_the_same_command_resumes(program, importable, devices, rank, name, moment):
    command = [*COMMAND, "fit", *program.flags(*BREAKABLE, f"--trainer.devices={devices}")]
    breaking = os.environ | {"BREAK_AT": moment, "BREAK_SIGNAL": name, "BREAK_RANK": str(rank)}
    assert subprocess.run([*command, "--run_name=broken"], env=breaking, timeout=200).returncode != 0
    pids = [int(path.read_text()) for path in Path().glob("pid-*")]
    assert len(pids) == devices and not record(RUN)["finished"]
    wait_for(lambda: all(map(has_ended, pids)), seconds=30)
    for run_name in ("broken", "unbroken"):
        subprocess.run([*command, f"--run_name={run_name}"], check=True, timeout=200)
    assert_same(RUN, Path("runs/unbroken"))


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["start", "test"])
def test_sigterm_outside_the_training_loop_is_no_success(program, finished_run, importable, moment):
    testing = ["test", f"--ckpt_path={finished_run}/checkpoints/best.ckpt", BREAKABLE[0]]
    arguments = testing if moment == "test" else ["fit", *program.flags(*BREAKABLE)]
    breaking = os.environ | {"BREAK_AT": moment, "BREAK_SIGNAL": "SIGTERM", "BREAK_RANK": "0"}
    assert subprocess.run([*COMMAND, *arguments], env=breaking, timeout=200).returncode == -signal.SIGTERM


@pytest.mark.slow
def test_sigterm_ends_the_first_process_of_a_container(program, importable):
    """The kernel drops every signal for which process 1 has no handler."""
    contained = ["unshare", "--map-root-user", "--pid", "--fork"]
    if not shutil.which("unshare") or subprocess.run([*contained, "true"]).returncode:
        pytest.skip("no process namespaces")
    breaking = os.environ | {"BREAK_AT": "epoch 0", "BREAK_SIGNAL": "SIGTERM", "BREAK_RANK": "0"}
    ended = subprocess.run([*contained, *COMMAND, "fit", *program.flags(*BREAKABLE)], env=breaking, timeout=200)
    assert ended.returncode == 128 + signal.SIGTERM and Path("pid-0").read_text() == "1"


@pytest.mark.slow
def test_kills_in_the_middle_of_writes(program, monkeypatch):
    """Each attempt is killed as soon as it has a file of the next kind half written."""
    command = [*COMMAND, "fit", *program.flags(*BREAKABLE[1:])]
    stall = "import os, time; sync = os.fsync; os.fsync = lambda f: (time.sleep(0.2), sync(f)); import dfc.__main__"
    for pattern in ("cache/pixels*/.*", "cache/features*/*/.*", "runs/*/checkpoints/.last*", "runs/*/guard/.guard-*"):
        with subprocess.Popen([command[0], "-c", stall, *command[3:], "--run_name=broken"]) as process:
            wait_for(lambda pattern=pattern: any(Path().glob(f"{pattern}.partial")))
            process.kill()
        assert process.returncode == -signal.SIGKILL
    dfc(*command[3:], "--run_name=broken")
    monkeypatch.setenv("DFC_CACHE", "other")
    dfc(*command[3:], "--run_name=unbroken")
    assert_same(RUN, Path("runs/unbroken"))
    assert not list(RUN.rglob("*.partial"))
