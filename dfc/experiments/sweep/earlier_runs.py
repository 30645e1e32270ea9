"""Finding the run that has already trained a job, whatever it was evaluated with and whatever its folder is called.

A sweep into an empty folder does not import this, and is spared Lightning and torch.
"""

import hashlib
import warnings
from dataclasses import replace
from functools import cache
from pathlib import Path

from dfc.data.collection import Collection
from dfc.datamodules.base import ImageDataModule
from dfc.evaluation.flags import evaluation_settings
from dfc.evaluation.sets import sets_at_hand
from dfc.experiments.sweep.grid import Job
from dfc.runs.folder import RunFolder
from dfc.runs.settings import Settings
from dfc.training.command import Command
from dfc.training.identity import has_data_of, present_images
from dfc.training.layering import split_flags


class EarlierRuns:
    """What is slow to find out is found once for the jobs that share their arguments."""

    def __init__(self, jobs: list[Job]) -> None:
        self._taken = {job.folder for job in jobs}
        self._command, self._settings, self._data = cache(_parse), cache(RunFolder.settings), cache(self._read_data)
        self._sets: dict[tuple[str, str], dict[str, str]] = {}

    def place(self, job: Job) -> Job:
        """The job in the folder that has its training: its own, one beside it, or else a new one."""
        beside = [RunFolder(path) for path in sorted(job.folder.parent.glob(f"*-seed{job.seed}"))]
        beside = [run for run in beside if run.path not in self._taken and run.exists]
        candidates = [
            run for run in (job.run, *sorted(beside, key=lambda run: not run.is_trained)) if self._settings(run)
        ]
        if not candidates:
            return job
        wanted = self._command(job.arguments)[1]
        wanted = replace(wanted, text=Settings.of(wanted.config | {"seed_everything": job.seed}).text)
        run = next((run for run in candidates if self._has_training(run, job, wanted)), None)
        if run is not None:
            job = replace(job, folder=run.path, wanted=wanted, ood_sets=self._sets_for(run, wanted))
        elif job.run in candidates:  # the same words stand for other code, weights or images by now
            stem, tried = job.folder.name.removesuffix(f"-seed{job.seed}"), repr(wanted.contents)
            while job.run.exists:
                tried = hashlib.sha256(tried.encode()).hexdigest()[:6]
                job = replace(job, folder=job.folder.with_name(f"{stem}-{tried}-seed{job.seed}"), is_renewed=True)
        self._taken.add(job.folder)
        return job

    def _has_training(self, run: RunFolder, job: Job, wanted: Settings) -> bool:
        saved = self._settings(run)
        assert saved is not None
        has_work = run.is_trained or run.last_checkpoint.exists()
        if wanted.training_changes(saved if has_work else replace(saved, contents={})) or not wanted.has_data_of(saved):
            return False
        read = self._data(job.arguments) if has_work else None
        return read is None or has_data_of(run, *read)

    def _read_data(self, arguments: tuple[str, ...]) -> tuple[ImageDataModule, Collection] | None:
        """A user's own images, if they are here. The published datasets are checked as they are fetched."""
        command, settings = self._command(arguments)
        path, is_dfcs = settings.values.get("data.path"), settings.values["data.class_path"].startswith("dfc.")
        if not (is_dfcs and path and Path(path).exists()):
            return None
        data = command.instantiate().data
        return data, present_images(data)

    def _sets_for(self, run: RunFolder, wanted: Settings) -> dict[str, str]:
        record = run.record()
        if not record.ood_fingerprint:
            return {}
        if (key := (repr(wanted.config["ood"]), record.data_fingerprint)) not in self._sets:
            evaluation = evaluation_settings(wanted, with_custom=False)
            self._sets[key] = sets_at_hand(evaluation, run.dataset_digests(), record.mapping, fetch=False)
        return self._sets[key]


def _parse(arguments: tuple[str, ...]) -> tuple[Command, Settings]:
    with warnings.catch_warnings(action="ignore"):
        command = Command("fit", split_flags(arguments))
        return command, command.settings()
