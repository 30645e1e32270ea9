"""`dfc sweep`: many runs of `fit`."""

import argparse
import re
import shlex
import signal
import sys
import time
from collections import Counter
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from dfc.cli.parsing import Parser
from dfc.common.extras import require
from dfc.errors import DfcError
from dfc.experiments.sweep.grid import Grid, Job
from dfc.experiments.sweep.launch import Ending, last_line, plan_slots, run_here, visible_gpus
from dfc.runs.settings import dropping_notice
from dfc.training.wandb_session import upload_command

_STOPPED = 130  # as a shell reports Ctrl-C
_NEWS_SECONDS = 30


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="dfc sweep",
        description="Run fit for every dataset, method, target domain and seed. The same command again skips the "
        "finished runs and resumes the others; with other --ood.* settings it evaluates them again.",
        epilog="Any other flag goes to every fit. Later ones win: recipe, dataset, method, each --config, flags.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--grid", help="a name in configs/sweep/, such as domain_bench, or a file; the options below override it")
    add(
        "-c",
        "--config",
        action="append",
        default=[],
        help="a config for every job; without --datasets, the first is the dataset",
    )
    add("--datasets", nargs="+", metavar="NAME", help="names in configs/, or files")
    add("--methods", nargs="+", metavar="NAME", help="names in configs/method/, or files (default: the dataset's own)")
    add("--targets", nargs="+", metavar="DOMAIN", help="target domains of a multi-source dataset")
    add("--seeds", nargs="+", type=int, metavar="SEED", help="default: 0 1 2 3 4")
    add("--out", "--trainer.default_root_dir", type=Path, metavar="DIR", help="where the runs go (default: runs)")
    add("--jobs", type=int, metavar="N", help="jobs at once, spread over the GPUs (default: one per GPU, or one)")
    add("--gpus-per-job", type=int, default=1, metavar="N", help="default: 1; 0 keeps the jobs off the GPUs")
    add(
        "--slurm",
        nargs="*",
        metavar="KEY[=VALUE]",
        help="submit to SLURM with these sbatch options; time is in minutes",
    )
    add("--detach", action="store_true", help="with --slurm, return once the jobs are submitted")
    add(
        "--dry-run", action="store_true", help="list the jobs, estimate their images, disk and hours, and train nothing"
    )
    return parser


def main(argv: list[str]) -> int:
    """Run the command, and return its exit status."""
    # argparse takes an unknown `--flag=two words` for a value of the option before it.
    words = [part for word in argv for part in (word.split("=", 1) if re.match(r"--\S+=.* ", word) else [word])]
    args, flags = _parser().parse_known_args(words)
    if (args.jobs is not None and args.jobs < 1) or args.gpus_per_job < 0:
        raise DfcError("--jobs must be at least 1, and --gpus-per-job at least 0.")
    if args.detach and args.slurm is None:
        raise DfcError("--detach needs --slurm: jobs on this machine end with the sweep.")
    grid = Grid.read(args.grid) if args.grid else Grid()
    for axis in ("datasets", "methods", "targets", "seeds"):
        setattr(grid, axis, getattr(args, axis) or getattr(grid, axis))
    grid.config += args.config
    grid.flags += flags

    fits = grid.jobs(args.out)
    if any(next(root.glob("*-seed*/config.yaml"), None) for root in {job.folder.parent for job in fits}):
        from dfc.experiments.sweep.earlier_runs import EarlierRuns

        fits = list(map(EarlierRuns(fits).place, fits))
    status = _run_jobs(fits, args)
    untrained = [job for job in fits if not job.run.finished] if args.dry_run else []
    if grid.tests and status != _STOPPED:
        status = max(status, _run_tests(grid, fits, args))
    if untrained:
        from dfc.experiments.sweep.estimate import estimate

        sys.stdout.flush()  # which holds the commands alone, as a script
        print("# Timing each network for an estimate, which can take minutes", file=sys.stderr, flush=True)
        for line in estimate(untrained, may_use_gpu=args.gpus_per_job > 0).lines():
            print(f"# {line}", file=sys.stderr)
    if not args.dry_run and (upload := upload_command({job.folder.parent for job in fits})):
        print(f"W&B was offline. To upload these runs: {upload}")
    return status


def _run_tests(grid: Grid, fits: list[Job], args: argparse.Namespace) -> int:
    trained = [job for job in fits if args.dry_run or job.is_done]
    if len(trained) < len(fits):
        print(f"# {len(fits) - len(trained)} runs are not trained yet. The same command tests them once they are.")
    tests = [test for job in trained for test in grid.tests_of(job)]
    if tests:
        print("# The grid's tests of the trained checkpoints")
    return _run_jobs(tests, args) if tests else 0


def _run_jobs(jobs: list[Job], args: argparse.Namespace) -> int:
    pending = [job for job in jobs if not job.is_done]
    print(f"# {len(jobs)} jobs: {len(jobs) - len(pending)} already finished, {len(pending)} to run", flush=True)
    if again := sum(job.run.finished for job in pending):
        print(f"# {again} of those are trained, and are only evaluated again", flush=True)
    if renewed := sum(job.is_renewed for job in pending):
        print(
            f"# {renewed} are trained again in new folders, because their code, weights or images have changed",
            flush=True,
        )
    if dropped := [row for job in pending if job.run.finished for row in job.dropped_rows]:
        print(f"# {dropping_notice(dropped)}", flush=True)
    if args.dry_run or not pending:
        for job in pending:
            print(shlex.join(job.command))
        return 0
    if sys.platform == "win32":
        raise DfcError(
            "A sweep needs process groups, which Windows does not have. Use WSL, or run what --dry-run lists."
        )
    print(f"Each job writes its output to {pending[0].folder.parent / '<name>' / pending[0].log.name}", flush=True)
    if args.slurm is None:
        return _watch(run_here(pending, plan_slots(visible_gpus(), args.gpus_per_job, args.jobs)), pending)
    require("--slurm", "submitit")
    from dfc.experiments.sweep import slurm

    submitted = slurm.submit(pending, args.slurm, args.gpus_per_job, args.jobs)
    print(f"Submitted SLURM job {next(iter(submitted)).job_id.partition('_')[0]}", flush=True)
    return 0 if args.detach else _watch(slurm.follow(submitted), pending)


def _watch(endings: Generator[Ending | None, None, None], jobs: list[Job]) -> int:
    ended: list[Ending] = []
    total, last_news = len(jobs), time.monotonic()
    sizes = {job: _log_size(job) for job in jobs}  # of the jobs that have not ended, when they were last shown
    # A signal that is ignored stays so, or a sweep under nohup would end with its terminal.
    stops = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, signal.default_int_handler) for number in stops}
    try:
        with closing(endings):
            for ending in endings:
                if ending is not None:
                    ended.append(ending)
                    del sizes[ending.job]
                    print(f"[{len(ended)}/{total}] {ending.state}: {ending.job.folder.name}", ending.cause, flush=True)
                elif time.monotonic() - last_news >= _NEWS_SECONDS:
                    last_news = time.monotonic()
                    for job in [job for job, size in sizes.items() if _log_size(job) != size]:
                        sizes[job] = _log_size(job)
                        print(f"[{len(ended)}/{total}] running: {job.folder.name}", last_line(job), flush=True)
    except KeyboardInterrupt:
        print("Stopped the sweep and its jobs. The same command resumes it.", file=sys.stderr)
        return _STOPPED
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    counts = Counter(ending.state for ending in ended)
    print(", ".join(f"{count} {state}" for state, count in counts.items()))
    for ending in ended:
        if ending.state == "failed":
            print(f"  {ending.job.log}: {ending.cause}")
    return int(counts["finished"] < total)


def _log_size(job: Job) -> int:
    return job.log.stat().st_size if job.log.exists() else 0
