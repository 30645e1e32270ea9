"""Jobs on a real cluster, of two cores each. SBATCH_PARTITION and SBATCH_ACCOUNT choose where they go."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import COMMAND, record, table, wait_for

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("importable")]
PATIENCE = 1800  # seconds, with the queue
TWO = ["--config=configs/ddp.yaml", "--trainer.precision=32", "--trainer.accelerator=cpu", "--trainer.devices=2"]
HELD = ["--trainer.callbacks+=tests.runs.plugins.HoldOnce", "--trainer.max_epochs=2", "--ood.enabled=false"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "dfc"]


def slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def submit(options, command):
    fixed = ["--parsable", "--nodes=1", "--time=20", "--output=job.log", "--open-mode=append"]
    return slurm("sbatch", *fixed, *options, f"--wrap={shlex.join(command)}").partition(";")[0]


def final_state(job):
    def state():
        return slurm("sacct", "--allocations", "--noheader", "--parsable2", "--format=State", f"--jobs={job}")

    wait_for(lambda: state() in ("COMPLETED", "FAILED", "TIMEOUT"), PATIENCE, every=2)
    return state()


def sweep(program, *flags):
    with Path("sweep.log").open("w") as log:
        return subprocess.Popen([*COMMAND, "sweep", *program.flags(*flags), "--gpus-per-job=0"], stdout=log)


def swept_job():
    wait_for(lambda: "Submitted" in Path("sweep.log").read_text())
    return re.search(r"Submitted SLURM job (\d+)", Path("sweep.log").read_text())[1]


def assert_resumed(run):
    assert record(run)["finished"] and list(table(run, "metrics")["epoch"].unique()) == [0, 1]


@pytest.mark.parametrize(
    ("options", "launcher", "flags", "processes"),
    [
        pytest.param(["--ntasks=2"], ["srun", *COMMAND], TWO, 2, id="srun"),
        pytest.param(["--ntasks=1"], ["srun", *TORCHRUN], TWO, 2, id="torchrun"),
        pytest.param(["--ntasks=1"], ["srun", *COMMAND], TWO, 2, id="one task"),
        pytest.param(["--ntasks=2"], COMMAND, [], 1, id="no srun"),
    ],
)
def test_a_job_makes_one_run(program, options, launcher, flags, processes):
    job = submit(options, [*launcher, "fit", *program.flags(*flags, "--ood.enabled=false")])
    assert final_state(job) == "COMPLETED", Path("job.log").read_text()
    (run,) = Path("runs").iterdir()
    assert record(run)["finished"] and record(run)["processes"] == processes


def test_more_tasks_than_devices_are_refused(program):
    job = submit(["--ntasks=2"], ["srun", *COMMAND, "fit", *program.flags("--ood.enabled=false")])
    assert final_state(job) == "FAILED" and "--trainer.devices 2" in Path("job.log").read_text()


def test_a_requeued_job_resumes(program):
    fit = [*COMMAND, "fit", *program.flags(*TWO, *HELD, "--run_name=r")]
    job = submit(["--ntasks-per-node=2", "--requeue"], ["srun", "--kill-on-bad-exit=1", *fit])
    wait_for(Path("held").exists, PATIENCE)
    slurm("scontrol", "requeue", job)
    assert final_state(job) == "COMPLETED" and "Resuming from" in Path("job.log").read_text()
    assert_resumed(Path("runs/r"))


def test_slurm_knows_which_of_a_sweeps_jobs_failed(program):
    Path("grid.yaml").write_text("variants: [{}, {data.held_out_classes: [absent]}]\nseeds: [0]")
    assert sweep(program, "--grid=grid.yaml", "--ood.enabled=false", "--slurm", "exclusive", "time=20").wait() == 1
    assert [final_state(f"{swept_job()}_{task}") for task in (0, 1)] == ["COMPLETED", "FAILED"]
    assert re.search("failed: .* exit status 1: Error: .*absent", Path("sweep.log").read_text())


@pytest.mark.parametrize("order", [("scontrol", "requeue"), ("scancel", "--signal=USR2")], ids=["requeue", "warning"])
def test_a_sweep_waits_for_a_job_that_is_requeued(program, order):
    waiting = sweep(program, *HELD, "--seeds", "0", "--slurm", "cpus-per-task=2", "time=20", "requeue")
    wait_for(Path("held").exists, PATIENCE)
    slurm(*order, swept_job())
    assert waiting.wait(PATIENCE) == 0, Path("sweep.log").read_text()
    (run,) = Path("runs").glob("*-seed0")
    assert_resumed(run)
    assert "Resuming from" in (run / "sweep.log").read_text()
