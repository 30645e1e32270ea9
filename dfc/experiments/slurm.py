"""Running jobs as a SLURM array, through submitit."""

from collections.abc import Generator

import submitit

from dfc.errors import DfcError
from dfc.experiments.grid import Job
from dfc.experiments.launch import Ending, judge, start

MAX_TIMEOUTS = 10


class _Task(submitit.helpers.Checkpointable):
    """Requeued as it is after a time-out or a pre-emption, since the same command resumes the run."""

    def __call__(self, job: Job) -> Ending:
        if job.is_done:
            return Ending(job, "finished")
        with start(job, {}) as process:
            return judge(job, process.wait())


def submit(
    jobs: list[Job], options: list[str], gpus_per_job: int, at_once: int | None, cluster: str = "slurm"
) -> dict[submitit.Job[Ending], Job]:
    """`options` are sbatch's long options as KEY=VALUE, with `time` in minutes."""
    sbatch = {"time": "1440", "cpus_per_task": str(8 * max(gpus_per_job, 1))}
    for option in options:
        key, _, value = option.partition("=")
        if not key or not value:
            raise DfcError(f"--slurm takes KEY=VALUE, such as partition=gpu, not {option!r}.")
        sbatch[key.replace("-", "_")] = value
    minutes = sbatch.pop("time")
    if not minutes.isdecimal() or not int(minutes):
        raise DfcError(f"--slurm time is a number of minutes, not {minutes!r}.")
    if gpus_per_job and not any(key == "gres" or key.startswith("gpus") for key in sbatch):
        sbatch["gpus_per_node"] = str(gpus_per_job)
    try:
        executor = submitit.AutoExecutor(jobs[0].folder.parent / ".slurm", cluster, slurm_max_num_timeout=MAX_TIMEOUTS)
        executor.update_parameters(
            name="dfc",
            timeout_min=int(minutes),
            slurm_array_parallelism=at_once or len(jobs),
            slurm_additional_parameters=sbatch,
        )
        return dict(zip(executor.map_array(_Task(), jobs), jobs, strict=True))
    except (RuntimeError, OSError) as error:
        raise DfcError(f"Cannot submit to SLURM: {error}") from error


def follow(submitted: dict[submitit.Job[Ending], Job]) -> Generator[Ending, None, None]:
    """Yield each job's ending as it ends. Closing the generator cancels the rest."""
    left = dict(submitted)
    try:
        for task in submitit.helpers.as_completed(list(submitted), poll_frequency=1):
            job = left.pop(task)
            if task.exception() is None:
                yield task.result()
            else:
                yield Ending(job, "failed", f"SLURM job {task.job_id} ended as {task.state}; see {task.paths.stderr}")
    finally:
        for task in left:
            task.cancel(check=False)
