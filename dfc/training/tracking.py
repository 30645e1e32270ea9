"""Weights & Biases: online when logged in, otherwise offline. It never prompts, and never stops a run."""

import logging
import os
import shlex
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger

from dfc.evaluation.outcome import Outcome
from dfc.training.run_keeper import RunKeeper

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 20
_HISTOGRAM_BINS = 48


class WandbTracking(Callback):
    """Logging to Weights & Biases.

    Args:
        enabled: Set to false to log to metrics.csv alone.
        project: By default WANDB_PROJECT, or else dfc.
        entity: The team or user; by default your own.
    """

    def __init__(self, enabled: bool = True, project: str | None = None, entity: str | None = None) -> None:
        self.enabled = enabled and os.environ.get("WANDB_MODE") != "disabled"
        self.project, self.entity = project or os.environ.get("WANDB_PROJECT", "dfc"), entity
        self.run: RunKeeper | None = None
        self._wandb_run: Any = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not self.enabled or self.run is None:
            return
        if trainer.is_global_zero:
            self._wandb_run = self._start(self.run)
        trainer.loggers = [*trainer.loggers, WandbLogger(experiment=self._wandb_run, save_dir=self.run.folder.path)]

    def log_outcome(self, outcome: Outcome) -> None:
        """The final tables, and a histogram of each detector's scores on each set."""
        if self._wandb_run is None:
            return
        import wandb

        final: dict[str, Any] = {"accuracy": wandb.Table(dataframe=outcome.accuracy)}
        if outcome.results is not None and outcome.scores is not None:
            final["results"] = wandb.Table(dataframe=outcome.results)
            for detector, scores in outcome.scores.drop(columns=["set", "sample"]).items():
                edges = np.histogram_bin_edges(scores, _HISTOGRAM_BINS)  # shared, so that the sets compare
                for name, values in scores.groupby(outcome.scores["set"]):
                    final[f"scores/{detector}/{name}"] = wandb.Histogram(np_histogram=np.histogram(values, edges))
        self._wandb_run.log(final)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._finish(exit_code=0)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._finish(exit_code=1)

    def _finish(self, exit_code: int) -> None:
        if self._wandb_run is not None:
            self._wandb_run.finish(exit_code=exit_code)
            self._wandb_run = None

    def _start(self, keeper: RunKeeper) -> Any:
        import wandb

        keys, config = keeper.keys, keeper.settings.config
        options = {
            "project": self.project,
            "entity": self.entity,
            "id": keeper.record["wandb_id"],
            "name": keeper.folder.path.name,
            "group": "-".join(filter(None, (keys["dataset"], keys["method"], keys["target_domain"])))[:128],
            "job_type": keeper.record["command"],
            "dir": keeper.folder.path,
            "config": keys | {section: config[section] for section in ("model", "data", "trainer", "ood")},
            "settings": wandb.Settings(silent=True, console="off", init_timeout=_CONNECT_SECONDS),
        }
        run = None
        if os.environ.get("WANDB_MODE") not in ("offline", "dryrun"):
            try:
                if wandb.login(prompt=False, verify=False):
                    run = wandb.init(resume="allow", **options)
                    log.info(f"W&B: {run.url}")
            except (wandb.Error, TimeoutError) as error:
                log.warning(f"W&B could not be reached: {error}")
        if run is None:
            run = wandb.init(mode="offline", **options)
            offline_runs = shlex.quote(str(Path(run.dir).parents[1]))
            log.info(f"W&B is offline. To upload this run: wandb login && wandb sync {offline_runs}/offline-run-*")
        run.define_metric("epoch")
        run.define_metric("*", step_metric="epoch")
        return run
