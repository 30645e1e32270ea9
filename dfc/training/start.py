"""Where a command starts: from nothing, from a checkpoint, or in a run that is already there."""

import logging
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from dfc.errors import DfcError
from dfc.runs.checkpoints import read_checkpoint, settings_in
from dfc.runs.folder import RunFolder
from dfc.runs.imports import imports_in, refuse_foreign_imports
from dfc.runs.record import RunRecord
from dfc.runs.settings import Settings, refuse_conflicts
from dfc.training import layering
from dfc.training.command import Command

log = logging.getLogger(__name__)

_NICKNAMES = ("last", "best")  # Lightning's, for --ckpt_path


@dataclass
class Start:
    """A parsed command that contradicts neither its run nor its checkpoint."""

    command: Command
    settings: Settings
    folder: RunFolder | None = None  # of a named or resumed fit
    checkpoint_path: Path | None = None
    checkpoint: dict[str, Any] | None = None
    is_trained: bool = False  # the run has finished this very training

    @property
    def origin(self) -> RunRecord | None:
        """What the checkpoint says of the run that trained it."""
        return RunRecord.upgrade(self.checkpoint["dfc"]) if self.checkpoint and "dfc" in self.checkpoint else None


def find_start(name: str, flags: layering.Flags) -> Start:
    """Parse the command `name`, over the config of the run or the checkpoint that its flags point to."""
    if not flags:
        raise DfcError("Give --config (such as configs/eurosat.yaml) to fit, or --ckpt_path to use a checkpoint.")
    folder = path = checkpoint = base = None
    if resumed := layering.last_value(flags, "resume"):
        folder = RunFolder(Path(resumed))
    elif (given := layering.last_value(flags, "ckpt_path")) and given not in _NICKNAMES:
        path = Path(given)
    elif given and not layering.given_values(flags).keys() & {"data", "data.class_path"}:
        root = Path(layering.last_value(flags, "trainer.default_root_dir") or "runs")
        path = _latest(given, root, layering.last_value(flags, "run_name"), None, name)
    if path is not None:
        checkpoint = _read(path)
        base = settings_in(checkpoint)
        folder = _continued_in(path, name)
    if folder is not None:
        base = folder.required_settings()
    if path is not None and base is not None:
        named = [flag.sets for flag in flags]
        allowed = [word for sets in named for word in re.findall(r"[\w.]+", str(sets.get("allow") or ""))]
        refuse_foreign_imports(base.config, [*allowed, *imports_in(named)], path, "add --allow {}")
    command = Command(name, flags, base.portable() if base and name != "fit" else base)
    return _settle(Start(command, command.settings(), folder, path, checkpoint))


def _settle(start: Start) -> Start:
    command, options = start.command, start.command.config
    is_fit, run_name = command.name == "fit", options.get("run_name")
    root = Path(options.trainer.default_root_dir or "")
    if is_fit and run_name and not options.resume:
        start.folder = RunFolder(root / run_name)
        start.folder.refuse_if_foreign()
    if start.checkpoint_path is None and options.ckpt_path not in (None, *_NICKNAMES):
        start.checkpoint_path = Path(options.ckpt_path)
    elif start.checkpoint_path is None and options.ckpt_path and start.folder is None:  # a named run finds its own
        start.checkpoint_path = _latest(options.ckpt_path, root, None, start.settings, command.name)
    if start.checkpoint_path is None and not is_fit:
        raise DfcError(f"`{command.name}` needs --ckpt_path, such as runs/<run>/checkpoints/best.ckpt.")
    if start.folder is None and start.checkpoint_path is not None:
        start.folder = _continued_in(start.checkpoint_path, command.name)

    in_folder = start.folder.settings() if start.folder else None
    if start.folder is not None and in_folder is not None:
        _continue_run(start, start.folder, in_folder)
    if start.checkpoint_path is not None and not start.is_trained:
        start.checkpoint = start.checkpoint or _read(start.checkpoint_path)
        if is_fit and "optimizer_states" not in start.checkpoint:
            raise DfcError(
                f"{start.checkpoint_path} holds no optimiser to continue with. Start from it with --model.weights."
            )
        if (saved := settings_in(start.checkpoint)) is not None and start.origin is not None:
            saved = replace(saved, contents=start.origin.contents)
            conflicts = start.settings.resuming_conflicts if is_fit else start.settings.testing_conflicts
            refuse_conflicts(conflicts(saved), start.checkpoint_path)
    if earlier := in_folder or settings_in(start.checkpoint):
        command.continue_as(earlier)
        start.settings = command.settings()
    return start


def _read(path: Path) -> dict[str, Any]:
    """A checkpoint of the weights alone lacks dfc's record, and gets that of the run which it lies in."""
    checkpoint = read_checkpoint(path)
    if "dfc" not in checkpoint and (run := RunFolder.around(path)) is not None:
        checkpoint["dfc"] = asdict(run.record()) | {"config": run.required_settings().text}
    elif "dfc" not in checkpoint:
        log.warning(f"{path} does not record its training images. Give the same seed and data settings as in training.")
    return checkpoint


def _continue_run(start: Start, folder: RunFolder, saved: Settings) -> None:
    if not folder.is_trained and not folder.last_checkpoint.exists():  # nothing is kept of the earlier code's work
        saved = replace(saved, contents={})
    refuse_conflicts(start.settings.resuming_conflicts(saved), folder)
    start.is_trained = folder.is_trained and not start.settings.training_changes(saved)
    if start.is_trained:
        return
    if folder.last_checkpoint.exists():
        start.checkpoint_path, start.checkpoint = folder.last_checkpoint, None
        log.info(f"{'Extending the finished run' if folder.finished else 'Resuming'} from {folder.last_checkpoint}")
    elif folder.is_trained:
        raise DfcError(
            f"{folder} has finished, and has no last.ckpt to continue from, which a sweep keeps only with --slim "
            f"false. Start a new run, from these weights if you wish: --model.weights {folder}."
        )


def _continued_in(checkpoint: Path, name: str) -> RunFolder | None:
    """A fit from a run's last checkpoint goes on in that run."""
    run = RunFolder.holding(checkpoint)
    return run if name == "fit" and run and checkpoint.absolute() == run.last_checkpoint else None


def _latest(nickname: str, root: Path, run_name: str | None, wanted: Settings | None, name: str) -> Path:
    """That checkpoint of the run below `root` that was saved last, among those that the settings fit."""
    files = []
    for run in map(RunFolder, [root / run_name] if run_name else root.glob("*")):
        file = run.last_checkpoint if nickname == "last" else run.best_checkpoint
        if file.is_file() and (saved := run.settings()) is not None:
            fits = wanted is None or (
                wanted.has_data_of(saved)
                and not (wanted.resuming_conflicts if name == "fit" else wanted.testing_conflicts)(saved)
            )
            files += [file] if fits else []
    if not files:
        which = "" if wanted is None else " of a run with these settings"
        raise DfcError(
            f"There is no checkpoint{which} in {root} for --ckpt_path {nickname}. Omit it to start a new run."
        )
    latest = max(files, key=lambda file: file.stat().st_mtime_ns)
    log.info(f"--ckpt_path {nickname} is {latest}")
    return latest
