"""A grid of datasets, methods, target domains, variants and seeds, spelled out as `fit` commands."""

import functools
import hashlib
import itertools
import json
import re
import sys
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from dfc.common.locations import find_config
from dfc.errors import DfcError, suggestion
from dfc.runs.configs import flatten, read_yaml
from dfc.runs.folder import RunFolder
from dfc.runs.record import RunRecord
from dfc.runs.settings import Settings

FIT = (sys.executable, "-m", "dfc", "fit")
TEST = (sys.executable, "-m", "dfc", "test")
SLIM = ("--slim", "true")  # before a job's own flags, which may undo it
_LISTS = {  # what a grid file's lists hold, where that is not strings
    "seeds": (int, "whole numbers"),
    "variants": (dict, "settings, such as {model.lr: 0.01}"),
    "tests": (dict, "settings, such as {model.inference_mask: soft}"),
}


@dataclass(frozen=True)
class Job:
    """One `fit` into a named folder."""

    folder: Path
    seed: int
    arguments: tuple[str, ...]  # all but the seed and the folder
    wanted: Settings | None = field(default=None, compare=False)  # what they resolve to, if there are earlier runs
    ood_sets: dict[str, str] = field(default_factory=dict, compare=False)  # fingerprints of those at hand, likewise
    is_renewed: bool = False  # its usual folder holds a run of other code, weights or images
    program: tuple[str, ...] = field(default_factory=lambda: FIT)  # the submitter's, wherever the job is unpickled

    @property
    def command(self) -> tuple[str, ...]:
        place = ("--trainer.default_root_dir", str(self.folder.parent), "--run_name", self.folder.name)
        return (*self.program, *SLIM, *self.arguments, "--seed_everything", str(self.seed), *place)

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.folder)

    @property
    def log(self) -> Path:
        return self.run.sweep_log

    @property
    def is_done(self) -> bool:
        """Whether the run is finished, and was evaluated as this job asks, on the sets as they are now."""
        return self.has_finished and not (self.ood_sets and self.run.record().changed_sets(self.ood_sets))

    @property
    def has_finished(self) -> bool:
        """The same, whatever has become of the sets."""
        saved = self.run.settings() if self.wanted else None
        return self.run.finished and not (self.wanted and saved and self.wanted.evaluation_changes(saved))

    @property
    def dropped_rows(self) -> list[str]:
        """Those that the run has, and would lose by being evaluated as this job asks."""
        saved = self.run.settings()
        return [] if self.wanted is None or saved is None else self.wanted.dropped_rows(saved)


class Retest(Job):
    """One `test` of a job's checkpoint. `test` names its own run, which goes inside the job's folder."""

    @property
    def command(self) -> tuple[str, ...]:
        return (*self.program, *self.arguments, "--trainer.default_root_dir", str(self.folder))

    @property
    def is_done(self) -> bool:
        """`ood_sets` and `wanted` are the trained job's, unless the test has its own `ood` settings."""
        return any(
            all(self.wanted is None or self.wanted.has_content(*stored) for stored in record.contents.items())
            and not record.changed_sets(self.ood_sets)
            for record in self._records
        )

    @property
    def has_finished(self) -> bool:
        return bool(self._records)

    @property
    def _records(self) -> list[RunRecord]:
        return [run.record() for run in RunFolder.below(self.folder) if run.finished] if self.folder.is_dir() else []


@dataclass
class Grid:
    """Each job layers its dataset, its method, every file in `config`, `flags`, then its variant.

    Without `datasets`, the first file in `config` is the dataset. Each of `tests` has every trained checkpoint tested
    once more, with those settings.
    """

    datasets: list[str] = field(default_factory=list)
    methods: list[str] = field(default_factory=list)
    seeds: list[int] = field(default_factory=lambda: [0, 1, 2, 3, 4])
    targets: list[str] | dict[str, list[str]] = field(default_factory=list)  # for every dataset, or by dataset
    config: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    variants: list[dict[str, Any]] = field(default_factory=list)  # {} is the method as it is
    tests: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def read(cls, name: str) -> "Grid":
        """From a file, or the short name of one in configs/sweep."""
        path = _resolve(name, "configs/sweep")
        content, known = read_yaml(path), [entry.name for entry in fields(cls)]
        for key, value in content.items():
            if key not in known:
                raise DfcError(f"{path} is not a grid: {key!r} is none of {', '.join(known)}.")
            kind, noun = _LISTS.get(key, (str, "strings (quote any numbers)"))
            for items in value.values() if key == "targets" and isinstance(value, dict) else [value]:
                if not isinstance(items, list) or any(type(item) is not kind for item in items):
                    raise DfcError(f"In {path}, {key} must be a list of {noun}, not {items!r}.")
        grid = cls(**content)
        datasets = [Path(name).stem for name in grid.datasets]
        for key in grid.targets if isinstance(grid.targets, dict) and datasets else ():
            if key not in datasets:
                raise DfcError(
                    f"In {path}, targets has {key!r}, which is not a dataset.{suggestion(str(key), datasets)}"
                )
        return grid

    def jobs(self, root: Path | None = None) -> list[Job]:
        """Seed by seed, so that a sweep stopped early has covered the whole grid with fewer seeds."""
        self._check()
        overlays = self.config if self.datasets else self.config[1:]
        layers = [_resolve(name, "configs") for name in overlays]
        datasets = [_resolve(name, "configs") for name in self.datasets or self.config[:1]]
        methods = [[_resolve(name, "configs/method")] for name in self.methods] or [[]]
        read = functools.cache(lambda path: flatten(read_yaml(path)))
        if self.methods and (clash := [path for path in layers if path.parent.name == "method"]):
            raise DfcError(f"--config {clash[0]} would override every method of the sweep. List it under --methods.")

        jobs = []
        for seed, dataset, method in itertools.product(self.seeds, datasets, methods):
            files = [dataset, *method, *layers]
            contents = [read(path) for path in files]
            if owned := [key for key in ("resume", "ckpt_path") if any(content.get(key) for content in contents)]:
                raise DfcError(f"A config of this sweep sets `{owned[0]}`. Each job resumes its own run.")
            roots = ["runs", *filter(None, (content.get("trainer.default_root_dir") for content in contents))]
            parent = (root or Path(roots[-1])).expanduser()
            for target, variant in itertools.product(self._targets_of(dataset) or [""], self.variants or [{}]):
                folder = parent / f"{self._name(files, contents, target, variant)}-seed{seed}"
                jobs.append(Job(folder, seed, self._arguments(files, contents, target, variant)))
        return list({job.folder: job for job in jobs}.values())

    def tests_of(self, fit: Job) -> list[Job]:
        """The jobs that can run once `fit` is done."""
        jobs: list[Job] = []
        for settings in self.tests:
            arguments = (*fit.arguments, *_as_flags(settings))
            folder = fit.folder.with_name(f"{fit.folder.name}-test-{_digest(arguments)}")
            source = ("--seed_everything", str(fit.seed), "--ckpt_path", str(fit.run.best_checkpoint))
            has_own_evaluation = any(flag.startswith("--ood") for flag in _as_flags(settings))
            wanted, ood_sets = (None, {}) if has_own_evaluation else (fit.wanted, fit.ood_sets)
            jobs.append(Retest(folder, fit.seed, (*arguments, *source), wanted, ood_sets, program=TEST))
        return jobs

    def _targets_of(self, dataset: Path) -> list[str]:
        return self.targets.get(dataset.stem, []) if isinstance(self.targets, dict) else self.targets

    def _name(self, files: list[Path], contents: list[dict[str, Any]], target: str, variant: dict[str, Any]) -> str:
        """It holds all that the job is given, so other settings never pass for this job's result."""
        changes = [f"{str(key).rpartition('.')[2]}_{value}" for key, value in flatten(variant).items()]
        words = "-".join(filter(None, [*(path.stem for path in files), target, *changes]))
        label = re.sub(r"[^\w-]+", "_", words, flags=re.ASCII).lstrip("-")[:120]
        return f"{label}-{_digest([contents, [*self.flags, *_as_flags(variant)], target])}"

    def _arguments(
        self, files: list[Path], contents: list[dict[str, Any]], target: str, variant: dict[str, Any]
    ) -> tuple[str, ...]:
        arguments = [word for path in files for word in ("--config", str(path))]
        if not any("ood.save_guard" in content for content in contents):
            arguments += ["--ood.save_guard", "false"]  # before the flags, which may ask for guards
        return (*arguments, *self.flags, *_as_flags(variant), *(("--data.target_domain", target) if target else ()))

    def _check(self) -> None:
        if not self.datasets and not self.config:
            raise DfcError("Nothing to run: give --config, --datasets or --grid.")
        if not self.seeds or not all(0 <= seed < 2**32 for seed in self.seeds):
            raise DfcError(f"A sweep needs seeds between 0 and 2^32 - 1, not {self.seeds}.")
        if isinstance(self.targets, dict) and self.targets:
            datasets = [Path(name).stem for name in self.datasets or self.config[:1]]
            if not self.targets.keys() & set(datasets):
                raise DfcError(f"The grid has targets for {list(self.targets)}, but its datasets are {datasets}.")
        if self.flags and not self.flags[0].startswith("-"):
            raise DfcError(
                f"{self.flags[0]!r} does not follow a flag. A grid goes after --grid, a config after --config."
            )
        owned = {"--seed_everything": "Use --seeds.", "--run_name": "Each job gets a name of its own."}
        owned |= dict.fromkeys(["--resume", "--ckpt_path"], "Each job resumes its own run.")
        if self.targets:
            owned["--data.target_domain"] = "Use --targets."
        varied = [word for settings in (*self.variants, *self.tests) for word in _as_flags(settings)]
        for word, flag in itertools.product([*self.flags, *varied], owned):
            if word.partition("=")[0] in (flag, flag.removesuffix("_everything")):
                raise DfcError(f"The sweep sets {flag} itself. {owned[flag]}")


def _as_flags(settings: dict[str, Any]) -> list[str]:
    words = []
    for key, value in flatten(settings).items():
        words += [f"--{key.lstrip('-')}", value if isinstance(value, str) else json.dumps(value, default=str)]
    return words


def _digest(given: object) -> str:
    return hashlib.sha256(json.dumps(given, sort_keys=True, default=str).encode()).hexdigest()[:8]


def _resolve(name: str, folder: str) -> Path:
    """A file, or the short name of one in `folder`."""
    for path in (find_config(name), find_config(f"{folder}/{name}.yaml")):
        if path.is_file():
            return path
    known = ", ".join(sorted(path.stem for path in find_config(folder).glob("*.yaml")))
    raise DfcError(f"{name!r} is neither a file nor one of the names in {folder}/: {known}.")
