"""Running jobs on this machine."""

import os
import shlex
import subprocess
import sys
import time
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass
from typing import Literal

from dfc.errors import DfcError
from dfc.experiments.sweep import supervisor
from dfc.experiments.sweep.grid import Job
from dfc.training.wandb_session import TRIAL_VARIABLES

_TAIL_BYTES = 1 << 16


@dataclass(frozen=True)
class Ending:
    """How a job ended."""

    job: Job
    state: Literal["finished", "failed", "running elsewhere"]
    cause: str = ""


def start(job: Job, variables: dict[str, str]) -> subprocess.Popen[bytes]:
    """Closing the returned process's standard input ends the job."""
    environment = os.environ | {"PYTHONUNBUFFERED": "1"} | variables
    for name in ("SLURM_NTASKS", "SLURM_PROCID"):  # the job is no rank of the sweep's own srun, and starts its own
        environment.pop(name, None)
    if "WANDB_SWEEP_ID" in environment:  # under `wandb agent`, all the jobs would log to the trial's one run
        for name in TRIAL_VARIABLES:
            environment.pop(name, None)
    command = [sys.executable, "-m", supervisor.__name__, str(job.run.sweep_lock), *job.command]
    try:
        job.folder.mkdir(parents=True, exist_ok=True)
        with job.log.open("a", encoding="utf-8") as log:
            print("$", shlex.join(job.command), file=log, flush=True)
            return subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, start_new_session=True
            )
    except OSError as error:
        raise DfcError(f"Cannot start a job in {job.folder}: {error.strerror or error}.") from error


def judge(job: Job, status: int) -> Ending:
    """What an exit status means for the job."""
    if status == supervisor.BUSY:
        return Ending(job, "running elsewhere")
    # The status alone is not enough: Lightning can exit with 0 after a SIGTERM.
    if status == 0 and job.has_finished:
        return Ending(job, "finished")
    last = last_line(job)
    cause = f"exit status {status}" if status else "stopped before the run was finished"
    return Ending(job, "failed", f"{cause}: {last}" if last else cause)


def last_line(job: Job) -> str:
    """The latest output of a job that has begun."""
    with job.log.open("rb") as log:
        log.seek(max(0, job.log.stat().st_size - _TAIL_BYTES))
        last = (log.read().decode(errors="replace").strip().splitlines() or [""])[-1]
    return "" if last.startswith("$ ") else last[:300]


def visible_gpus() -> list[str]:
    """By the names that CUDA_VISIBLE_DEVICES takes."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed == "":
        return []
    import torch

    count = torch.cuda.device_count()
    return [name.strip() for name in listed.split(",")[:count]] if listed else [str(index) for index in range(count)]


def plan_slots(gpus: list[str], gpus_per_job: int, at_once: int | None) -> list[dict[str, str]]:
    """The environment of each job that may run at the same time."""
    if gpus_per_job > max(len(gpus), 1):
        raise DfcError(f"--gpus-per-job is {gpus_per_job}, but the number of visible GPUs is {len(gpus)}.")
    shares = len(gpus) // gpus_per_job if gpus_per_job else 0
    groups = [",".join(gpus[share * gpus_per_job : (share + 1) * gpus_per_job]) for share in range(shares)] or [""]
    count = at_once or len(groups)
    slots = [{"CUDA_VISIBLE_DEVICES": groups[slot % len(groups)]} for slot in range(count)]
    if count == 1 or "OMP_NUM_THREADS" in os.environ:
        return slots
    from joblib import cpu_count  # unlike os.cpu_count, it heeds affinity and container quotas

    return [slot | {"OMP_NUM_THREADS": str(max(1, cpu_count() // count))} for slot in slots]


def run_here(jobs: list[Job], slots: list[dict[str, str]]) -> Generator[Ending | None, None, None]:
    """Yield each job's ending as it ends, and None meanwhile. Closing the generator ends the jobs that still run."""
    waiting = deque(jobs)
    running: dict[int, tuple[Job, subprocess.Popen[bytes]]] = {}
    try:
        while waiting or running:
            for slot, variables in enumerate(slots):
                if slot in running and running[slot][1].poll() is not None:
                    job, process = running.pop(slot)
                    process.communicate()
                    yield judge(job, process.returncode)
                while slot not in running and waiting:
                    job = waiting.popleft()
                    if job.is_done:  # by another sweep on the same folder, meanwhile
                        yield Ending(job, "finished")
                    else:
                        running[slot] = job, start(job, variables)
            yield None
            time.sleep(0.05)
    finally:
        for _, process in running.values():
            process.communicate()
