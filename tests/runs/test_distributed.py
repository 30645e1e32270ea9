"""Two gloo processes on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

from tests.support import COMMAND, record, table

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("importable")]
TWO = ["--config=configs/ddp.yaml", "--trainer.precision=32", "--trainer.accelerator=cpu", "--trainer.devices=2"]


def launch(*arguments):
    before = set(Path("runs").glob("*"))
    subprocess.run([*COMMAND, *arguments], check=True, timeout=300)
    (run,) = set(Path("runs").glob("*")) - before
    assert record(run)["finished"] and record(run)["processes"] == 2
    return run


@pytest.mark.parametrize("method", ["ce_resnet", "supcon", "insure"])
def test_fit_and_test_on_two_processes_score_as_one_does(program, method, monkeypatch):
    options = {"method": method, "dataset": "domain_folder" if method == "insure" else "folder"}
    own = ["--data.target_domain=fog", "--data.held_out_classes=[class3]", "--model.average_from_step=2"]
    flags = [*TWO, "--trainer.max_epochs=2", "--ood.every_n_epochs=1", f"--wandb.enabled={method == 'ce_resnet'}"]
    run = launch("fit", *program.flags(*flags, "--data.batch_size=15", *(own if method == "insure" else []), **options))
    assert len(list(run.glob("wandb/offline-run-*"))) == (method == "ce_resnet")
    validated = table(run, "accuracy").query("split == 'val'")["accuracy"].mean()
    assert method == "supcon" or validated == pytest.approx(table(run, "metrics")["val/accuracy"].max())

    on_two = launch("test", f"--ckpt_path={run}/checkpoints/best.ckpt", "--wandb.enabled=false", *TWO)
    monkeypatch.setenv("DFC_CACHE", "cold")
    on_one = program.test(run, "--wandb.enabled=false")
    assert any(table(on_one, "scores")["set"].value_counts() % 2)
    for name in ("scores", "accuracy"):
        for other in (run, on_two):
            ours, theirs = (table(r, name).drop(columns="mahalanobis", errors="ignore") for r in (on_one, other))
            pd.testing.assert_frame_equal(ours, theirs, rtol=1e-3, atol=1e-4)


def test_supcon_has_the_gradient_of_the_joined_batch(program):
    flags = ["--model.backbone=test_vit", "--data.augmentation=none", "--ood.enabled=false"]
    flags += ["--trainer.callbacks+=tests.runs.plugins.FirstGradient"]
    program.fit(*flags, method="supcon")
    launch("fit", *program.flags(*flags, *TWO, method="supcon"))
    one, two = torch.load("gradient-1.pt"), torch.load("gradient-2.pt")
    assert (one - two).norm() < 1e-3 * one.norm()


def test_two_torchrun_nodes_make_one_run(program):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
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


def test_two_slurm_tasks_make_one_run(program):
    """The environment that srun gives, without SLURM itself."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_JOB_NAME": "fit", "SLURM_JOB_ID": "1"}
    job |= {"SLURM_NODEID": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    tasks = [
        subprocess.Popen(
            [*COMMAND, "fit", *program.flags(*TWO)], env=os.environ | job | {"SLURM_PROCID": n, "SLURM_LOCALID": n}
        )
        for n in "01"
    ]
    try:
        assert [task.wait(300) for task in tasks] == [0, 0]
    finally:
        for task in tasks:
            task.kill()
    (run,) = Path("runs").iterdir()
    assert record(run)["finished"] and record(run)["processes"] == 2
