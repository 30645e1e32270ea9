"""Running jobs as a SLURM array, through submitit."""

import re
import signal
import time
from collections.abc import Generator

import submitit

from dfc.errors import DfcError
from dfc.experiments.sweep.grid import Job
from dfc.experiments.sweep.launch import Ending, judge, start

MAX_TIMEOUTS = 10
_WARNING_SECONDS = 5  # for SLURM's warning signal to follow its SIGTERM
_TERMINATED = (-signal.SIGTERM, 128 + signal.SIGTERM)
_TASK_COUNTS = ("nodes", "ntasks", "ntasks_per_node")


class Unfinished(Exception):
    """Fails the SLURM job, for sacct and afterok. Its message is the exit status, since only text comes back."""


class _Task(submitit.helpers.Checkpointable):
    """Requeued as it is after a time-out or a pre-emption, since the same command resumes the run."""

    def __call__(self, job: Job) -> Ending:
        if job.is_done:
            return Ending(job, "finished")
        with start(job, {}) as process:
            status = process.wait()
        if status in _TERMINATED:  # perhaps to be requeued, so no result is left that would end the wait for it
            time.sleep(_WARNING_SECONDS)
            raise SystemExit(128 + signal.SIGTERM)
        if (ending := judge(job, status)).state != "finished":
            raise Unfinished(status)
        return ending


def submit(
    jobs: list[Job], options: list[str], gpus_per_job: int, at_once: int | None, cluster: str = "slurm"
) -> dict[submitit.Job[Ending], Job]:
    """`options` are sbatch's long options as KEY=VALUE or KEY, with `time` in minutes."""
    sbatch = _sbatch_options(options, gpus_per_job)
    minutes = str(sbatch.pop("time", 1440))
    if not minutes.isdecimal() or not int(minutes):
        raise DfcError(f"--slurm time is a number of minutes, not {minutes!r}.")
    # Since SLURM 22.05, srun does not inherit this one from sbatch.
    srun = [f"--cpus-per-task={sbatch['cpus_per_task']}"] if "cpus_per_task" in sbatch else []
    try:
        executor = submitit.AutoExecutor(jobs[0].folder.parent / ".slurm", cluster, slurm_max_num_timeout=MAX_TIMEOUTS)
        executor.update_parameters(
            name="dfc",
            timeout_min=int(minutes),
            slurm_array_parallelism=at_once or len(jobs),
            slurm_additional_parameters=sbatch,
            slurm_srun_args=["--ntasks=1", *srun],
        )
        return dict(zip(executor.map_array(_Task(), jobs), jobs, strict=True))
    except (RuntimeError, OSError) as error:
        raise DfcError(f"Cannot submit to SLURM: {error}") from error


def _sbatch_options(options: list[str], gpus_per_job: int) -> dict[str, str | bool]:
    sbatch: dict[str, str | bool] = {}
    for option in options:
        if not (parsed := re.fullmatch(r"([a-z][\w-]*)(?:=(.+))?", option)):
            raise DfcError(f"--slurm takes KEY=VALUE or KEY, such as partition=gpu or exclusive, not {option!r}.")
        sbatch[parsed[1].replace("-", "_")] = parsed[2] or True
    if any(sbatch.get(key, "1") != "1" for key in _TASK_COUNTS):
        raise DfcError("Each job of a sweep is one task on one node. For several GPUs, give --gpus-per-job.")
    if not sbatch.keys() & {"cpus_per_task", "cpus_per_gpu", "exclusive"}:  # sbatch refuses the first two together
        sbatch["cpus_per_task"] = str(8 * max(gpus_per_job, 1))
    if gpus_per_job and not any(key == "gres" or key.startswith("gpus") for key in sbatch):
        sbatch["gpus_per_node"] = str(gpus_per_job)
    return sbatch


def follow(submitted: dict[submitit.Job[Ending], Job]) -> Generator[Ending | None, None, None]:
    """Yield each job's ending as it ends, and None meanwhile. Closing the generator cancels the rest."""
    left = dict(submitted)
    try:
        while left:
            if (task := next((task for task in left if task.done()), None)) is None:
                yield None
                time.sleep(1)
                continue
            job = left.pop(task)
            if (error := task.exception()) is None:
                yield task.result()
            elif status := re.search(rf"\.{Unfinished.__name__}: (-?\d+)$", str(error), re.MULTILINE):
                yield judge(job, int(status[1]))
            else:
                yield Ending(job, "failed", f"SLURM job {task.job_id} ended as {task.state}; see {task.paths.stderr}")
    finally:
        for task in left:
            task.cancel(check=False)
