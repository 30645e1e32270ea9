"""A run in Weights & Biases. It never prompts, never raises and never waits for long."""

import hashlib
import logging
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dfc.common.files import write_file
from dfc.common.locations import cache_folder
from dfc.errors import DfcError
from dfc.runs.folder import RunFolder
from dfc.runs.record import RunRecord
from dfc.runs.settings import Settings

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 20
_FINISH_SECONDS = 300  # W&B's own default is to wait for ever
_LONGEST_NAME = 128
TRIAL_VARIABLES = ("WANDB_SWEEP_ID", "WANDB_RUN_ID", "WANDB_SWEEP_PARAM_PATH")  # set by `wandb agent`


def locate(project: str | None, entity: str | None) -> tuple[str, str | None]:
    """The project and the entity. As in W&B's addresses, `team/project` names both."""
    team, _, given = (project or os.environ.get("WANDB_PROJECT") or "dfc").rstrip("/").rpartition("/")
    name = re.sub(r"[\\#?%:]", "-", given)[:_LONGEST_NAME] or "dfc"
    if name != given:
        log.warning(f"W&B does not allow the project name {given!r}, so {name!r} is used.")
    if team and entity not in (None, team):
        log.warning(f"The W&B project names the entity {team}, but the given entity {entity} is used instead.")
    return name, entity or team or None


def trial_id() -> str | None:
    """Under `wandb agent`, W&B logs to the run that the agent has made, whatever ID and project it is asked for."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def project_of(settings: Settings) -> str | None:
    """Where a new run is logged, if it is: `project`, or `entity/project`."""
    if not settings.values.get("wandb.enabled"):
        return None
    if trial_id():
        project, entity = locate(None, os.environ.get("WANDB_ENTITY"))
    else:
        project, entity = locate(settings.values.get("wandb.project"), settings.values.get("wandb.entity"))
    return f"{entity}/{project}" if entity else project


def is_logged(folder: RunFolder, *, is_starting: bool = False) -> bool:
    """Whether a run is in W&B, or is about to be."""
    is_on = os.environ.get("WANDB_MODE") != "disabled" and (is_starting or folder.wandb.exists())
    return is_on and bool(folder.required_settings().values.get("wandb.enabled"))


def waits_for_upload(folder: RunFolder) -> bool:
    """Whether some of a run was logged offline, and `wandb sync` has not marked it since."""
    return any(not Path(f"{file}.synced").exists() for file in folder.wandb.glob("offline-run-*/*.wandb"))


def upload_command(roots: Iterable[Path]) -> str | None:
    """One command for all the runs in those folders, and their tests, if any is still to be uploaded."""
    patterns = [
        f"{shlex.quote(str(root))}/{depth}/wandb/offline-run-*"
        for root in sorted(roots)
        for depth in ("*", "*/*")
        if any(waits_for_upload(RunFolder(folder.parent)) for folder in root.glob(f"{depth}/wandb"))
    ]
    return f"wandb login && wandb sync {' '.join(patterns)}" if patterns else None


def _is_wanted_online() -> bool:
    """Whether the user is logged in, and has not asked to stay offline."""
    import wandb

    return os.environ.get("WANDB_MODE") not in ("offline", "dryrun") and wandb.login(prompt=False, verify=False)


def account() -> str | None:
    """The user's entity, from the server, or None if runs would not go online. It makes no run."""
    import wandb

    return wandb.Api(timeout=_CONNECT_SECONDS).default_entity if _is_wanted_online() else None


class WandbSession:
    """Opens or reopens a run: online if that works, or else offline. If neither does, `run` is None.

    The config's `counted` is true for the runs that `dfc report` counts, and for those on their way to it.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.run: Any = None
        self._has_warned = False
        with self.shielded():
            record, config = folder.current_record(), folder.required_settings().config
            project, entity = locate(_project(folder), None)
            about = {key: getattr(record, key) for key in ("held_out_classes", "ood_sets", "commits")}
            sections = {section: config[section] for section in ("model", "data", "trainer", "ood")}
            words = (record.dataset, record.method, record.target_domain)
            options = {
                **{"project": project, "entity": entity, "id": record.wandb_id, "dir": folder.path},
                **{"name": folder.path.absolute().name, "job_type": record.command},
                "group": f"{'-'.join(filter(None, words))[:110]}-{record.settings}",
                "config": record.keys | about | sections | {"counted": self._is_first()},
            }
            # An upload of its offline part would later write over what went online now.
            self.run = None if waits_for_upload(folder) else _start_online(options)
            self.run = self.run or _start_offline(options)
            self.run.define_metric("epoch")
            self.run.define_metric("*", step_metric="epoch")
            self.run.define_metric("train/loss_step", step_metric="trainer/global_step")

    @contextmanager
    def shielded(self) -> Iterator[Any]:
        """Yields the run. A failure in the block loses what it would have logged, and nothing else."""
        try:
            yield self.run
        except Exception as error:  # its service, its settings and the network each have their own kinds
            if not self._has_warned:
                log.warning(
                    f"W&B has failed, so some of this run may be missing there. Training continues: {_reason(error)}"
                )
            self._has_warned = True

    def finish(self, exit_code: int, earlier: RunRecord | None) -> list[RunFolder]:
        """Upload what is left, for a limited time. `earlier` is the run's record from before this command.

        Returns the repeats that this run has displaced or made room for, which must be reopened to say so.
        """
        if self.run is None:
            return []
        with self.shielded():
            self.run.config.update({"counted": self.folder.finished and self._is_first()}, allow_val_change=True)
        run, self.run = self.run, None
        upload, is_online = f"wandb sync --include-online {shlex.quote(str(Path(run.dir).parent))}", not run.offline
        try:
            run.finish(exit_code=exit_code)
        except Exception as error:
            log.warning(f"The end of this run may be missing from W&B: {_reason(error)}\nTo upload it: {upload}")
            _forget_service()
            return []
        with self.shielded():
            record = self.folder.current_record()
            write_file(self._register(record) / record.wandb_id, str(self.folder.path.resolve()))
            repeats = self._repeats(record)
            if is_online and record.finished:
                self._uncount_deleted(record, {run.record().wandb_id for run in repeats})
            left = self._repeats(earlier) if earlier and earlier.keys != record.keys else []
            return [run for run in (*repeats[:1], *left[:1]) if self.folder.precedence < run.precedence]
        return []

    def _is_first(self) -> bool:
        return all(self.folder.precedence < run.precedence for run in self._repeats(self.folder.current_record()))

    def _register(self, record: RunRecord) -> Path:
        """A folder in the cache with a file for each run of these keys, since they may lie below different roots."""
        return cache_folder("wandb") / hashlib.sha256(repr([_project(self.folder), record.keys]).encode()).hexdigest()

    def _repeats(self, record: RunRecord) -> list[RunFolder]:
        """The other finished runs of the project that have these keys, the one that counts first."""
        paths = {Path(file.read_text()) for file in self._register(record).glob("[!.]*")}
        paths |= {file.parent for file in self.folder.path.resolve().parent.glob("*/run.json")}
        found = []
        for run in map(RunFolder, paths):
            with suppress(DfcError):  # it is gone or damaged
                other = run.record()
                is_near = other.finished and other.seed == record.seed and other.wandb_id != record.wandb_id
                if is_near and is_logged(run) and run.current_record().keys == record.keys:
                    found += [run] if _project(run) == _project(self.folder) else []
        return sorted(found, key=lambda run: run.precedence)

    def _uncount_deleted(self, record: RunRecord, present: set[str]) -> None:
        """A run whose folder was deleted and made again would count twice."""
        for file in self._register(record).glob("[!.]*"):
            run = RunFolder(Path(file.read_text()))
            if file.name not in present and not (run.exists and run.record().wandb_id == file.name):
                file.unlink()
                project, entity = locate(_project(self.folder), None)
                options = {"project": project, "entity": entity, "id": file.name, "dir": self.folder.path}
                with suppress(Exception):  # it may be gone from W&B too
                    _init(options | {"resume": "must", "config": {"counted": False}}).finish()


def _start_online(options: dict[str, Any]) -> Any:
    try:
        if not _is_wanted_online():
            return None
        run = _init(options)
    except Exception as error:
        log.warning(f"W&B could not be reached: {error}")
        _forget_service()
        return None
    log.info(f"W&B: {run.url}")
    return run


def _start_offline(options: dict[str, Any]) -> Any:
    run = _init(options | {"mode": "offline"})
    folder = shlex.quote(str(Path(run.dir).parents[1]))
    log.info(f"W&B is offline. To upload this run: wandb login && wandb sync {folder}/offline-run-*")
    return run


def _project(folder: RunFolder) -> str | None:
    return folder.record().wandb_project or project_of(folder.required_settings())


def _init(options: dict[str, Any]) -> Any:
    import wandb

    settings = wandb.Settings(
        silent=True,
        console="off",
        init_timeout=_CONNECT_SECONDS,
        finish_timeout=_FINISH_SECONDS,
        finish_timeout_raises=True,
    )
    # `resume` offline too: without it, uploading a resumed run's second part would start its curves again.
    options = {"resume": "allow"} | options
    if trial_id() not in (None, options["id"]):  # another run is being reopened, and would be taken for the trial
        for name in TRIAL_VARIABLES:
            os.environ.pop(name, None)
        wandb.teardown()  # W&B reads its variables once
    return wandb.init(settings=settings, **options)


def _forget_service() -> None:
    """A start or a finish that failed keeps its run's ID in use in W&B's background process."""
    import wandb

    with suppress(Exception, SystemExit):  # it exits with the status of a background process that died
        wandb.teardown(exit_code=1)
    wandb.run = None  # or the next run of this process would be taken for it


def _reason(error: Exception) -> str:
    return str(error) or type(error).__name__
