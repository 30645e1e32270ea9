"""The run's own folder: made once for all ranks, described in run.json, and marked finished last."""

import logging
import platform
import re
import secrets
import time
from contextlib import ExitStack
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd
from lightning.pytorch import LightningModule, Trainer

import dfc
from dfc.callbacks.ood import OODEvaluation, RunOwner
from dfc.common.files import write_file
from dfc.common.outputs import csv_text
from dfc.datamodules.own import image_data
from dfc.guard.finishing import Conclusion, save_run
from dfc.runs.checkpoints import drop_training_state
from dfc.runs.features import FeatureStore
from dfc.runs.folder import RunFolder
from dfc.runs.record import RunRecord
from dfc.training.identity import first_record, trained_settings
from dfc.training.metrics_file import MetricsFile
from dfc.training.start import Start
from dfc.training.stopping import Stopping
from dfc.training.wandb_session import project_of, trial_id

log = logging.getLogger(__name__)

_PACKAGES = ("lightning", "torch", "torchvision", "timm", "numpy", "pillow", "scikit-learn")


class RunKeeper(RunOwner):
    """The folder is fixed in advance for a named or resumed run; otherwise rank 0 chooses it."""

    record: RunRecord

    def __init__(self, start: Start, evaluation: OODEvaluation, stopping: Stopping) -> None:
        self._start, self.settings = start, trained_settings(start)
        self._evaluation, self._stopping = evaluation, stopping
        self._held: ExitStack | None = None  # the lock, on rank 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        record, fixed = first_record(self._start, image_data(trainer.datamodule)), self._start.folder  # type: ignore[attr-defined]
        self.record = self.settings.identified(replace(record, **self._evaluation.sets.details))
        chosen = fixed.path if fixed else Path(trainer.default_root_dir) / self._new_name()
        self.folder = RunFolder(Path(trainer.strategy.broadcast(str(chosen))))
        self._metrics = MetricsFile(self.folder.table("metrics"))
        trainer.loggers = [*trainer.loggers, self._metrics]
        if trainer.is_global_zero:
            self._open(trainer)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._metrics.keep_steps_before(checkpoint["global_step"])

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Lightning logs these after the checkpoint is saved, and a kill in between would lose them for good."""
        trained = {name: value.item() for name, value in trainer.callback_metrics.items() if name.startswith("train/")}
        self._metrics.log_metrics(trained | {"epoch": trainer.current_epoch}, trainer.global_step - 1)

    def keep(self, conclusion: Conclusion) -> None:
        self.record = save_run(self.folder, self.settings, self.record, conclusion)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Lightning calls this only after a run that succeeded."""
        if self._held is None:
            return
        is_finished = bool(self.record.checksums) and not self._stopping.is_cut_short
        is_slimmed = is_finished and self._start.command.config.slim and self.folder.best_checkpoint.exists()
        with self._held:
            if is_slimmed:
                drop_training_state(self.folder.best_checkpoint)
            self.folder.write_record(replace(self.record, finished=is_finished))
            if is_slimmed:  # only now, since a killed run resumes from it
                self.folder.last_checkpoint.unlink(missing_ok=True)
        if is_finished:
            log.info(f"Finished. The run is in {self.folder}")
        else:
            log.warning(
                "--trainer.max_time stopped this run before its end, so reports leave it out. "
                f"To continue it: lightning fit --resume {self.folder}"
            )

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._held is not None:
            self._held.close()

    def _new_name(self) -> str:
        record = self.record
        words = [record.dataset, record.method, record.target_domain, f"seed{record.seed}"]
        words += ["test" if record.command == "test" else "", time.strftime("%Y%m%d-%H%M%S"), secrets.token_hex(2)]
        return "-".join(re.sub(r"\W+", "_", word)[:40] for word in words if word)

    def _open(self, trainer: Trainer) -> None:
        folder, held = self.folder, ExitStack()
        held.enter_context(folder.locked())
        self._held = held
        if folder.exists:
            self.earlier = folder.record()
            self.record = replace(self.record, wandb_id=self.earlier.wandb_id, wandb_project=self.earlier.wandb_project)
            self._clear(self.earlier)
        keeps_project = folder.wandb.exists() and not trial_id()
        self.record = replace(
            self.record,
            wandb_id=trial_id() or self.record.wandb_id,
            wandb_project=self.record.wandb_project if keeps_project else project_of(self.settings),
            accelerator=trainer.strategy.root_device.type,
            processes=trainer.world_size,
            versions={"dfc": dfc.__version__, "python": platform.python_version()}
            | {package: metadata.version(package) for package in _PACKAGES},
        )
        folder.write_record(self.record)  # first, since it is what makes the other files dfc's own
        folder.write_settings(self.settings)
        splits = image_data(trainer.datamodule).splits  # type: ignore[attr-defined]
        table = {"sample": splits.collection.images.names, "label": splits.collection.labels, "split": splits.parts}
        write_file(
            folder.table("splits"), csv_text(pd.DataFrame(table | {"scene": splits.scenes, "flag": splits.flags}))
        )
        write_file(folder.digests, "\n".join(sorted(self._evaluation.dataset_digests)))
        log.info(f"Run folder: {folder}")

    def _clear(self, earlier: RunRecord) -> None:
        """The results, the guard and the features are those of the weights before this training."""
        folder = self.folder
        if folder.table("accuracy").exists():
            log.info(f"The earlier result is kept in {folder.set_aside()}")
        folder.write_record(replace(earlier, finished=False, trained=earlier.is_trained))
        if folder.guard.exists():
            folder.set_guard_aside()
        folder.write_results({})
        FeatureStore(folder.features).clear()
