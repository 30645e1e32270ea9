"""Two gloo processes on loopback."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import torch

from dfc.models.base import ClassifierModule
from tests.support import COMMAND, dfc, record, slurm_variables, table

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("importable")]
TWO = ["--config=configs/ddp.yaml", "--trainer.precision=32", "--trainer.accelerator=cpu", "--trainer.devices=2"]
ALLOW = "--allow=tests.runs.plugins"
PLUGIN = "--trainer.callbacks+=tests.runs.plugins."


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def seen(stage, rank, ranks):
    return pd.Series(json.loads(Path(f"seen-{stage}-{rank}-of-{ranks}").read_text()))


def slurm_tasks(*flags_by_rank):
    """The environment that srun gives, without SLURM itself. Returns each task's status and errors."""
    port = free_port()
    job = slurm_variables(tasks=2, started="2") | {
        "SLURM_NODEID": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    tasks = []
    try:
        for rank, flags in enumerate(flags_by_rank):
            environment = os.environ | job | {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)}
            with Path(f"errors-{rank}").open("w") as errors:
                tasks.append(subprocess.Popen([*COMMAND, "fit", *flags], env=environment, stderr=errors))
        return [(task.wait(300), Path(f"errors-{rank}").read_text()) for rank, task in enumerate(tasks)]
    finally:
        for task in tasks:
            task.kill()


def launch(*arguments):
    before = set(Path("runs").glob("*"))
    subprocess.run([*COMMAND, *arguments], check=True, timeout=300)
    (run,) = set(Path("runs").glob("*")) - before
    assert record(run)["finished"] and record(run)["processes"] == 2
    return run


@pytest.mark.parametrize("method", ["ce_resnet", "supcon", "insure", "tgt"])
def test_fit_and_test_on_two_processes_score_as_one_does(program, method, monkeypatch):
    options = {"method": method, "dataset": "domain_folder" if method == "insure" else "folder"}
    own = ["--data.target_domain=fog", "--data.held_out_classes=[class3]", "--model.average_from_step=2"]
    flags = [*TWO, "--trainer.max_epochs=2", "--ood.every_n_epochs=1", f"--wandb.enabled={method == 'ce_resnet'}"]
    flags += [f"{PLUGIN}SmallBatches", "--data.batch_size=15", *(own if method == "insure" else [])]
    run = launch("fit", *program.flags(*flags, **options))
    assert len(list(run.glob("wandb/offline-run-*"))) == (method == "ce_resnet")
    validated = table(run, "accuracy").query("split == 'val'")["accuracy"].mean()
    assert method == "supcon" or validated == pytest.approx(table(run, "metrics")["val/accuracy"].max())

    monkeypatch.setenv("DFC_CACHE", "cold-two")
    on_two = launch("test", f"--ckpt_path={run}/checkpoints/best.ckpt", "--wandb.enabled=false", ALLOW, *TWO)
    monkeypatch.setenv("DFC_CACHE", "cold-one")
    on_one = program.test(run, "--wandb.enabled=false", ALLOW)
    first, second, alone = seen("test", 0, 2), seen("test", 1, 2), seen("test", 0, 1)
    assert len(alone) == 2 and (first + second).equals(alone) and (second > alone / 4).all()
    assert any(table(on_one, "scores")["set"].value_counts() % 2)
    for name in ("scores", "accuracy"):
        for other in (run, on_two):
            ours, theirs = (table(r, name).drop(columns="mahalanobis", errors="ignore") for r in (on_one, other))
            pd.testing.assert_frame_equal(ours, theirs, rtol=1e-3, atol=1e-4)

    # Padding would show in the loss, and one rank's own BatchNorm statistics in the curves.
    logged = {}
    monkeypatch.setattr(ClassifierModule, "log_dict", lambda _, values, **__: logged.update(values))
    dfc("validate", f"--ckpt_path={run}/checkpoints/last.ckpt", ALLOW)
    keys = [key for key in logged if key.startswith("val/") or key.endswith(("auroc/knn", "auroc/mahalanobis_pp"))]
    assert len(keys) >= 5 and (table(run, "splits")["split"] == "val").sum() > 15
    assert table(run, "metrics")[keys].iloc[-1].to_dict() == pytest.approx({key: logged[key] for key in keys}, rel=1e-4)


def test_a_users_own_network_trains_on_two_processes_and_scores_as_on_one(program):
    own = "--model=tests.runs.own_methods.Cosine"
    run = launch("fit", *program.flags(*TWO, own, "--ood.detectors=[knn, energy]"))
    scores = [table(folder, "scores")[["knn", "energy"]] for folder in (run, program.test(run, own))]
    pd.testing.assert_frame_equal(*scores, rtol=1e-3, atol=1e-4)


def test_lora_starts_its_head_alike_on_two_processes_in_bf16(program):
    flags = ["--model.backbone=test_vit", f"--model.weights={program.shared / 'filter.safetensors'}"]
    flags += ["--model.pretrained=true", "--model.head_lr=0", "--ood.enabled=false"]
    one = program.fit(*flags, method="lora")
    two = launch("fit", *program.flags(*flags, *TWO, "--trainer.precision=bf16-mixed", method="lora"))
    states = [torch.load(run / "checkpoints/last.ckpt")["state_dict"] for run in (one, two)]
    for name in ("network.centre", "network.class_directions"):
        torch.testing.assert_close(states[0][name], states[1][name], atol=1e-5, rtol=1e-4)
    assert all(tensor.any() for name, tensor in states[1].items() if name.endswith("lora_up"))


def test_a_users_validation_images_count_once_although_the_ranks_are_padded(program, monkeypatch):
    flags = [flag for flag in program.flags() if not flag.startswith(("--config", "--data"))]
    flags += ["--data=tests.runs.own.Folders", f"--data.root={program.shared / 'shapes'}"]
    run = launch("fit", "--model=CrossEntropyModule", *flags, *TWO, "--ood.enabled=false")  # 61 validation images
    logged = {}
    monkeypatch.setattr(ClassifierModule, "log_dict", lambda _, values, **__: logged.update(values))
    dfc("validate", f"--ckpt_path={run}/checkpoints/last.ckpt", "--data=tests.runs.own.Folders")
    assert table(run, "metrics")["val/loss"].dropna().item() == pytest.approx(logged["val/loss"], rel=1e-5)


class LogsOnOneRank(ClassifierModule):
    def on_validation_epoch_start(self):
        self.log("val/rank", float(self.global_rank))


def test_lightning_warns_of_a_users_unsynchronised_value_and_of_none_of_dfcs(program):
    flags = ["--model=tests.training.test_distributed.LogsOnOneRank", "--ood.every_n_epochs=1", "--trainer.devices=2"]
    fit = ["fit", *program.flags(*flags, "--run_name=r", "--ood.detectors=[knn]", "--ood.shifts=[blur]")]
    test = ["test", "--ckpt_path=runs/r/checkpoints/best.ckpt", "--allow=tests", "--trainer.devices=2"]
    errors = [
        subprocess.run([*COMMAND, *words], capture_output=True, text=True, check=True).stderr for words in (fit, test)
    ]
    assert [set(re.findall(r"self\.log\('(.*?)'.*sync_dist=True", text)) for text in errors] == [{"val/rank"}, set()]


def test_the_best_epoch_is_tested_and_epochs_without_validation_do_not_hang(program):
    """A terminal's bar reads the metrics on rank 0 alone, which is a collective."""
    flags = [*TWO, "--trainer.enable_progress_bar=true", "--trainer.callbacks+=TQDMProgressBar", "--ood.enabled=false"]
    flags += [f"{PLUGIN}SpoilThirdEpoch", "--trainer.max_epochs=3", "--trainer.check_val_every_n_epoch=null"]
    run = launch("fit", *program.flags(*flags, "--trainer.val_check_interval=15"))
    curve = table(run, "metrics")["val/accuracy"].dropna()
    assert record(run)["best_epoch"] == 1 and curve.iloc[0] > curve.iloc[1]
    assert table(run, "accuracy").query("split == 'val'")["accuracy"].item() == pytest.approx(curve.iloc[0])


def test_insure_leaves_no_parameter_unused_without_its_optional_terms(program):
    os.environ.update(slurm_variables(tasks=1, started="1"))  # and a lone SLURM task starts its own ranks
    flags = [f"--model.{term}_weight=0" for term in ("domain", "domain_sufficiency", "purification", "sparsity")]
    flags += [*TWO, "--data.target_domain=fog"]
    run = launch("fit", *program.flags(*flags, dataset="domain_folder", method="insure"))
    assert table(run, "metrics")["step"].max() == 2


def test_supcon_has_the_gradient_of_the_joined_batch(program):
    flags = ["--model.backbone=test_vit", "--data.augmentation=none", "--ood.enabled=false"]
    flags += ["--trainer.callbacks+=tests.runs.plugins.FirstGradient"]
    program.fit(*flags, method="supcon")
    launch("fit", *program.flags(*flags, *TWO, method="supcon"))
    one, two = torch.load("gradient-1.pt"), torch.load("gradient-2.pt")
    assert (one - two).norm() < 1e-3 * one.norm()


def test_two_torchrun_nodes_make_one_run_even_inside_a_slurm_job(program):
    os.environ.update(slurm_variables(tasks=1))
    port = free_port()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    flags = program.flags(*TWO, "--trainer.devices=1", "--trainer.num_nodes=2")
    nodes = [
        subprocess.Popen([*torchrun, f"--master-port={port}", f"--node-rank={rank}", "-m", "dfc", "fit", *flags])
        for rank in (0, 1)
    ]
    try:
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    (run,) = Path("runs").iterdir()
    assert record(run)["finished"] and record(run)["processes"] == 2


def test_two_slurm_tasks_make_one_run_and_prepare_before_the_timeout_counts(program):
    flags = program.flags(*TWO, "--data=tests.runs.plugins.CheckedData")
    ended = slurm_tasks(flags, flags)
    assert [status for status, _ in ended] == [0, 0], ended
    (run,) = Path("runs").iterdir()
    assert record(run)["finished"] and record(run)["processes"] == 2
    assert Path("timeout").read_text() == "1:00:00"


@pytest.mark.parametrize(("launcher", "rank"), [("srun", 0), ("srun", 1), ("lightning", 1)])
def test_an_error_on_one_rank_ends_both_within_seconds(program, launcher, rank):
    flags = program.flags(*TWO, "--ood.enabled=false", "--trainer.callbacks+=tests.runs.failing.FailAsUnderNccl")
    flags.append(f"--trainer.callbacks.rank={rank}")
    if launcher == "srun":
        statuses, errors = zip(*slurm_tasks(flags, flags), strict=True)
    else:  # the pipes stay open until the last rank has ended
        ended = subprocess.run([*COMMAND, "fit", *flags], capture_output=True, text=True, timeout=200)
        statuses, errors = [ended.returncode], [ended.stderr]
    assert all(statuses) and "no room on purpose" in "".join(errors)
    assert time.time() - Path("failed").stat().st_mtime < 30  # where the peer and the exit would each wait 300 s


def test_ranks_with_different_images_are_refused(program):
    shutil.copytree(program.shared / "shapes", "stale")
    shutil.copy(program.shared / "noise/000.png", "stale/class0/000.png")
    for status, errors in slurm_tasks(program.flags(*TWO), program.flags(*TWO, "--data.path=stale")):
        assert status == 1 and "same DFC_DATA" in errors
