"""The run's own folder: made once for all ranks, described in run.json, and marked finished last."""

import json
import logging
import platform
import re
import secrets
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout
from lightning.pytorch import Callback, LightningModule, Trainer

import dfc
from dfc.datamodules.base import ImageDataModule
from dfc.errors import DfcError
from dfc.files import remove_partials, write_file
from dfc.records import FORMAT_VERSION, KEYS, is_run, read_record
from dfc.sheets import as_cell
from dfc.training.metrics_file import MetricsFile

log = logging.getLogger(__name__)

_PACKAGES = ("lightning", "torch", "torchvision", "timm", "numpy", "pillow", "scikit-learn")


class RunFolder(Callback):
    """`path` is fixed in advance for a named or resumed run; otherwise rank 0 chooses it."""

    path: Path

    def __init__(self, path: Path | None, config: str, identity: dict[str, Any]) -> None:
        self._fixed_path, self.config, self.identity = path, config, identity
        self.keys = {key: identity[key] for key in KEYS}
        self.record: dict[str, Any] = {}
        self._lock: FileLock | None = None

    @property
    def best_checkpoint(self) -> Path:
        return self.path / "checkpoints" / "best.ckpt"

    @property
    def last_checkpoint(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        command = "fit" if stage == "fit" else "test"
        chosen = self._fixed_path or Path(trainer.default_root_dir) / self._new_name(command)
        self.path = Path(trainer.strategy.broadcast(str(chosen)))
        self._metrics = MetricsFile(self.path / "metrics.csv")
        trainer.loggers = [*trainer.loggers, self._metrics]
        if trainer.is_global_zero:
            self._open(trainer, command)
        self.record = trainer.strategy.broadcast(self.record)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._metrics.keep_steps_before(checkpoint["global_step"])

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Lightning logs these after the checkpoint is saved, and a kill in between would lose them for good."""
        trained = {name: value.item() for name, value in trainer.callback_metrics.items() if name.startswith("train/")}
        self._metrics.log_metrics(trained | {"epoch": trainer.current_epoch}, trainer.global_step - 1)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Lightning calls this only after a run that succeeded."""
        if self._lock is not None:
            self.record["finished"] = True
            self._write_record()
            self._lock.release()
            log.info(f"Finished. The run is in {self.path}")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._lock is not None:
            self._lock.release()

    def _new_name(self, command: str) -> str:
        words = [self.keys["dataset"], self.keys["method"], self.keys["target_domain"], f"seed{self.keys['seed']}"]
        words += ["test" if command == "test" else "", time.strftime("%Y%m%d-%H%M%S"), secrets.token_hex(2)]
        return "-".join(re.sub(r"\W+", "_", word)[:40] for word in words if word)

    def _open(self, trainer: Trainer, command: str) -> None:
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise DfcError(f"Another process is still running in {self.path}.") from None
        self._lock = lock
        remove_partials(self.path)
        data: ImageDataModule = trainer.datamodule  # type: ignore[attr-defined]
        splits = data.splits
        self.record = {
            "format_version": FORMAT_VERSION,
            "finished": False,
            "command": command,
            **self.identity,
            "classes": splits.classes,
            "held_out_classes": splits.held_out,
            "skipped_files": splits.collection.skipped,
            "wandb_id": read_record(self.path)["wandb_id"] if is_run(self.path) else secrets.token_hex(6),
            "accelerator": trainer.strategy.root_device.type,
            "processes": trainer.world_size,
            "versions": {"dfc": dfc.__version__, "python": platform.python_version()}
            | {package: metadata.version(package) for package in _PACKAGES},
        }
        table = {"sample": splits.collection.images.names, "label": splits.collection.labels, "split": splits.parts}
        write_file(self.path / "config.yaml", self.config)
        write_file(self.path / "splits.csv", pd.DataFrame(table).map(as_cell).to_csv(index=False))
        self._write_record()
        log.info(f"Run folder: {self.path}")

    def _write_record(self) -> None:
        write_file(self.path / "run.json", json.dumps(self.record, indent=2, ensure_ascii=False) + "\n")
