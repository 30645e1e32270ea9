"""Finding the run that has already trained a job, whatever it was evaluated with and whatever its folder is called."""

import warnings
from dataclasses import replace
from functools import cache
from pathlib import Path

from dfc.experiments.grid import Job
from dfc.runs.folder import RunFolder
from dfc.runs.settings import Settings


def with_earlier_runs(jobs: list[Job]) -> list[Job]:
    """Each job in its own folder if that is a run, or else in one beside it that has the same training."""
    taken = {job.folder for job in jobs}
    resolve, settings_of = cache(_resolve), cache(RunFolder.settings)
    placed = []
    for job in jobs:
        beside = [RunFolder(path) for path in sorted(job.folder.parent.glob(f"*-seed{job.seed}")) if path not in taken]
        candidates = (
            [job.run] if job.run.exists else sorted(beside, key=lambda run: not (run.exists and run.is_trained))
        )
        known = {run.path: settings for run in candidates if (settings := settings_of(run)) is not None}
        if known:
            resolved = resolve(job.arguments)
            wanted = replace(Settings.of(resolved.config | {"seed_everything": job.seed}), given=resolved.given)
            job = replace(job, wanted=wanted, folder=_same_training(wanted, known) or job.folder)
            taken.add(job.folder)
        placed.append(job)
    return placed


def _same_training(wanted: Settings, known: dict[Path, Settings]) -> Path | None:
    alike = (path for path, saved in known.items() if wanted.has_data_of(saved) and not wanted.training_changes(saved))
    return next(alike, None)


def _resolve(arguments: tuple[str, ...]) -> Settings:
    # Lightning takes seconds to import, which a sweep into an empty folder is spared.
    from dfc.training.command import Command
    from dfc.training.layering import split_flags

    with warnings.catch_warnings(action="ignore"):
        return Command("fit", split_flags(arguments)).settings()
