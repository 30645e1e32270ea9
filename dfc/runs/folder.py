"""A run's files: their names, its record, its lock, and keeping a result that is about to be replaced."""

import csv
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from filelock import Timeout

from dfc.common.csv_cells import from_cell
from dfc.common.files import refuse_foreign, remove_partials, write_file
from dfc.common.locks import locked
from dfc.common.outputs import digest_of
from dfc.errors import DfcError
from dfc.runs.configs import read_yaml
from dfc.runs.record import KEYS, RunRecord
from dfc.runs.settings import Settings

FORMAT_VERSION = 1
_RECORD, _CONFIG = "run.json", "config.yaml"
_MARKS = {  # the tables that an evaluation writes, and what every version of each holds
    "accuracy": b"domain,split,n,accuracy",
    "per_class": b"domain,split,label,n",
    "results": b"detector,ood_set,ood_kind",
    "held_out": b"detector,label,n_id",
    "collapse": b"features,reader,bits",
    "shift": b"shift,shift_kind,detector",
    "scores": b'"name": "sample"',
}
RESULTS = tuple(_MARKS)


@dataclass(frozen=True)
class RunFolder:
    """The folder of one `fit` or `test`, which need not exist yet."""

    path: Path

    @classmethod
    def holding(cls, checkpoint: str | Path) -> Self | None:
        """The run whose best or last checkpoint this is."""
        run = cls.around(checkpoint)
        return run if run and Path(checkpoint).absolute() in (run.best_checkpoint, run.last_checkpoint) else None

    @classmethod
    def around(cls, checkpoint: str | Path) -> Self | None:
        """The run that has this file anywhere among its checkpoints."""
        runs = (cls(folder.parent) for folder in Path(checkpoint).absolute().parents if folder.name == "checkpoints")
        return next((run for run in runs if run.exists), None)

    @classmethod
    def below(cls, root: Path) -> list[Self]:
        """The runs at any depth, by path. Links are followed, and each real folder is entered once."""
        if not root.is_dir():
            raise DfcError(f"{root} is not a folder. Give the folder that holds the runs, such as runs/.")
        found, entered = [], {root.resolve()}
        for folder, subfolders, files in os.walk(root, followlinks=True):
            if _RECORD in files:
                found.append(cls(Path(folder)))
            candidates, subfolders[:] = sorted(subfolders), []
            for name in candidates:
                if not name.startswith(".") and (real := Path(folder, name).resolve()) not in entered:
                    entered.add(real)
                    subfolders.append(name)
        return found

    def __str__(self) -> str:
        return str(self.path)

    @property
    def best_checkpoint(self) -> Path:
        return self.path / "checkpoints" / "best.ckpt"

    @property
    def last_checkpoint(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def own_checkpoints(self) -> Path:
        """For the files of a user's ModelCheckpoint."""
        return self.path / "checkpoints" / "own"

    @property
    def guard(self) -> Path:
        return self.path / "guard"

    @property
    def features(self) -> Path:
        return self.path / "features"

    @property
    def digests(self) -> Path:
        """A line for each image of the whole dataset."""
        return self.path / "digests.txt"

    @property
    def wandb(self) -> Path:
        return self.path / "wandb"

    @property
    def sweep_log(self) -> Path:
        return self.path / "sweep.log"

    @property
    def sweep_lock(self) -> Path:
        return self.path / ".sweep.lock"

    def table(self, name: str) -> Path:
        """One of RESULTS, `splits` or `metrics`."""
        return self.path / (f"{name}.parquet" if name == "scores" else f"{name}.csv")

    @property
    def exists(self) -> bool:
        return (self.path / _RECORD).exists()

    @property
    def finished(self) -> bool:
        return self.exists and self.record().finished

    @property
    def is_trained(self) -> bool:
        """Finished, or killed while it was being evaluated again."""
        return self.record().is_trained

    @property
    def evaluated_checkpoint(self) -> Path | None:
        """The weights behind the results: the run's own best or, for a `test`, those that it was given."""
        file = Path(self.record().checkpoint or self.best_checkpoint)
        return file if file.is_file() else None

    def record(self) -> RunRecord:
        """What run.json holds."""
        path = self.path / _RECORD
        if not self.exists:
            raise DfcError(f"{self.path} is not a run folder: it has no {_RECORD}.")
        try:
            record = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise DfcError(f"Cannot read {path}: {error}. Move that run away or delete it.") from error
        if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
            raise DfcError(f"{path} is not the record of a dfc run: it has no format_version.")
        if (version := record["format_version"]) > FORMAT_VERSION:
            raise DfcError(f"{path} has format_version {version}, which is newer than this dfc reads. Upgrade dfc.")
        if missing := [key for key in KEYS if record.get(key) is None and record.get("finished")]:
            raise DfcError(f"The record of {self} lacks {', '.join(missing)}.")
        if record.get("command") == "test" and "checksums" not in record and not self.table("accuracy").exists():
            record["finished"] = False  # the first release called a `test` of no batches finished
        return RunRecord.upgrade(record)

    def current_record(self) -> RunRecord:
        """The record with its keys derived anew, so that the runs of all releases agree on them."""
        settings = self.settings()
        return self.record() if settings is None else settings.identified(self.record())

    @property
    def precedence(self) -> tuple[str, str, Path]:
        """Of runs that repeat each other the lowest counts: a `fit` before a `test`, and then the earliest."""
        record = self.record()
        return record.command, record.started, self.path.resolve()

    def write_record(self, record: RunRecord) -> None:
        content = json.dumps({"format_version": FORMAT_VERSION, **asdict(record)}, indent=2, ensure_ascii=False)
        write_file(self.path / _RECORD, content + "\n")

    def settings(self) -> Settings | None:
        """What config.yaml holds, if there is one."""
        if not self.exists or not (self.path / _CONFIG).exists():
            return None
        return replace(Settings.of(read_yaml(self.path / _CONFIG)), contents=self.record().contents)

    def required_settings(self) -> Settings:
        """The same, for what cannot be done without them."""
        self.record()
        settings = self.settings()
        if settings is None or not {"trainer", "model", "data", "ood"} <= settings.config.keys():
            raise DfcError(f"{self.path / _CONFIG} is missing or damaged, so the run's settings are not known.")
        return settings

    def write_settings(self, settings: Settings) -> None:
        write_file(self.path / _CONFIG, settings.text)

    def write_results(self, contents: Mapping[str, bytes]) -> dict[str, str]:
        """Make these the run's only results. Returns their checksums, for the record."""
        for name in RESULTS:
            if name in contents:
                write_file(self.table(name), contents[name])
            else:
                self.table(name).unlink(missing_ok=True)
        return checksums_of(contents)

    def checked_result(self, name: str) -> Path | None:
        """A table's file, which is as it was written, or None if the run has no such table."""
        path, checksum = self.table(name), self.record().checksums.get(name)
        if not path.exists() and checksum is None:
            return None
        content = path.read_bytes() if path.exists() else b""
        if checksum not in (None, digest_of(content)):
            raise DfcError(f"{path} is damaged, or was changed or deleted. `dfc evaluate {self.path}` writes it again.")
        return path

    def splits(self) -> dict[str, list[str]]:
        """The columns of splits.csv, or nothing if it is gone."""
        if not self.table("splits").exists():
            return {}
        with self.table("splits").open(encoding="utf-8", newline="") as file:
            return {name: list(map(from_cell, cells)) for name, *cells in zip(*csv.reader(file), strict=False)}

    def dataset_digests(self) -> set[str]:
        """Those of the dataset's images. Older runs list none."""
        return set(self.digests.read_text().split()) if self.digests.exists() else set()

    def set_aside(self) -> Path:
        """Copy the results, with the config and the record behind them, to the next earlier/<number>."""
        kept = self._earlier(self._earlier_results + 1)
        kept.mkdir(parents=True)
        shutil.copy(self.path / _RECORD, kept / "record.json")  # under another name, so that it is no second run
        for file in (self.path / _CONFIG, *map(self.table, RESULTS)):
            if file.exists():
                shutil.copy(file, kept)
        return kept

    def set_guard_aside(self) -> Path:
        """Move a guard that no longer fits the run to the results that it belongs with."""
        latest = self._earlier(self._earlier_results)
        kept = latest if latest.exists() and not (latest / self.guard.name).exists() else self.set_aside()
        return self.guard.rename(kept / self.guard.name)

    @property
    def _earlier_results(self) -> int:
        return max((int(path.name) for path in self.path.glob("earlier/*") if path.name.isdecimal()), default=0)

    def _earlier(self, number: int) -> Path:
        return self.path / "earlier" / str(number)

    def refuse_foreign_results(self) -> None:
        """For a user's own Trainer, whose log folder may be any folder at all."""
        if self.exists:
            raise DfcError(f"{self.path} is a run of its own. Give the Trainer another default_root_dir.")
        for name, mark in _MARKS.items():
            refuse_foreign(self.table(name), mark, "a table of results")

    def refuse_if_foreign(self) -> None:
        """A folder that is no run may become one only if that replaces nothing."""
        own = [self.path / _CONFIG, self.best_checkpoint.parent, self.guard, self.features, self.digests]
        own += map(self.table, [*RESULTS, "splits", "metrics"])
        if not self.exists and (taken := [path.name for path in own if path.exists()]):
            raise DfcError(f"{self.path} is not a run of dfc, and holds {', '.join(taken)}. Choose another --run_name.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the one process that writes here."""
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self.path / ".lock", wait=False))
            except Timeout:
                raise DfcError(f"Another process is still running in {self.path}.") from None
            remove_partials(self.path)
            yield


def checksums_of(contents: Mapping[str, bytes]) -> dict[str, str]:
    """By table."""
    return {name: digest_of(content) for name, content in contents.items()}
