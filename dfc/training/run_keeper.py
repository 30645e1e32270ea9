"""The run's own folder: made once for all ranks, described in run.json, and marked finished last."""

import logging
import platform
import re
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd
from lightning.pytorch import Callback, LightningModule, Trainer

import dfc
from dfc.callbacks.ood import OODEvaluation
from dfc.datamodules.own import image_data
from dfc.evaluation.outcome import Outcome
from dfc.evaluation.sets import part_indices
from dfc.files import write_file
from dfc.runs.features import FeatureStore
from dfc.runs.folder import KEYS, RunFolder
from dfc.runs.settings import Settings
from dfc.sheets import as_cell
from dfc.training.metrics_file import MetricsFile
from dfc.training.stopping import Stopping

log = logging.getLogger(__name__)

_PACKAGES = ("lightning", "torch", "torchvision", "timm", "numpy", "pillow", "scikit-learn")


class RunKeeper(Callback):
    """The folder is fixed in advance for a named or resumed run; otherwise rank 0 chooses it."""

    folder: RunFolder

    def __init__(
        self,
        fixed: RunFolder | None,
        settings: Settings,
        identity: dict[str, Any],
        evaluation: OODEvaluation,
        stopping: Stopping,
    ) -> None:
        self._fixed, self.settings, self.identity = fixed, settings, identity
        self._evaluation, self._stopping = evaluation, stopping
        self.keys = {key: identity[key] for key in KEYS}
        self.record: dict[str, Any] = {}
        self.listeners: list[Callable[[Outcome], None]] = []
        self._held: ExitStack | None = None  # the lock, on rank 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        command = "fit" if stage == "fit" else "test"
        chosen = self._fixed.path if self._fixed else Path(trainer.default_root_dir) / self._new_name(command)
        self.folder = RunFolder(Path(trainer.strategy.broadcast(str(chosen))))
        self._evaluation.run_folder, self._evaluation.deliver = self.folder, self._take
        self._metrics = MetricsFile(self.folder.table("metrics"))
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
        if self._held is None:
            return
        with self._held:
            self.record["finished"] = "checksums" in self.record and not self._stopping.is_cut_short
            self.folder.write_record(self.record)
        if self.record["finished"]:
            log.info(f"Finished. The run is in {self.folder}")
        else:
            log.warning(
                "--trainer.max_time has cut this run short, so it is not finished and reports leave it out. "
                f"To train on: lightning fit --resume {self.folder}"
            )

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._held is not None:
            self._held.close()

    def _take(self, outcome: Outcome) -> None:
        self.record |= outcome.details | {"checksums": self.folder.write_results(outcome.files(self.keys))}
        for listener in self.listeners:
            listener(outcome)

    def _new_name(self, command: str) -> str:
        words = [self.keys["dataset"], self.keys["method"], self.keys["target_domain"], f"seed{self.keys['seed']}"]
        words += ["test" if command == "test" else "", time.strftime("%Y%m%d-%H%M%S"), secrets.token_hex(2)]
        return "-".join(re.sub(r"\W+", "_", word)[:40] for word in words if word)

    def _open(self, trainer: Trainer, command: str) -> None:
        folder, held = self.folder, ExitStack()
        held.enter_context(folder.locked())
        self._held = held
        has_results = folder.table("accuracy").exists()
        if has_results:
            log.info(f"The earlier result is kept in {folder.set_aside()}")
        data = image_data(trainer.datamodule)  # type: ignore[attr-defined]
        splits = data.splits
        self.record |= {
            "finished": False,
            "command": command,
            **self.identity,
            "classes": splits.classes,
            "held_out_classes": splits.held_out,
            "parts": list(part_indices(splits)),
            "given_parts": [] if data.fixed_splits is None else sorted(set(data.fixed_splits) - {"train"}),
            "whole_images": data.shows_whole,
            "skipped_files": splits.collection.skipped,
            "wandb_id": folder.record()["wandb_id"] if folder.exists else secrets.token_hex(6),
            "accelerator": trainer.strategy.root_device.type,
            "processes": trainer.world_size,
            "versions": {"dfc": dfc.__version__, "python": platform.python_version()}
            | {package: metadata.version(package) for package in _PACKAGES},
        }
        folder.write_record(self.record)  # first, since it is what makes the other files dfc's own
        folder.write_settings(self.settings)
        table = {"sample": splits.collection.images.names, "label": splits.collection.labels, "split": splits.parts}
        write_file(folder.table("splits"), pd.DataFrame(table).map(as_cell).to_csv(index=False))
        if has_results:
            folder.write_results({})
        if has_results and folder.guard.exists():
            folder.set_guard_aside()
        FeatureStore(folder.features).clear()  # they are those of the weights before this training
        log.info(f"Run folder: {folder}")
