"""What a run logs to Weights & Biases: online when logged in, otherwise offline. It never stops a run."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger

from dfc.evaluation.outcome import Outcome
from dfc.training.run_keeper import RunKeeper
from dfc.training.wandb_session import WandbSession, locate

_HISTOGRAM_BINS = 48


class WandbTracking(Callback):
    """Logging to Weights & Biases.

    Args:
        enabled: Set to false to log to metrics.csv alone.
        project: Its name, or team/name. By default WANDB_PROJECT, or else dfc.
        entity: The team or user; by default your own.
    """

    def __init__(self, enabled: bool = True, project: str | None = None, entity: str | None = None) -> None:
        self.enabled = enabled and os.environ.get("WANDB_MODE") != "disabled"
        self.project, self.entity = locate(project, entity)
        self.run: RunKeeper | None = None
        self._session: WandbSession | None = None  # on rank 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not self.enabled or self.run is None:
            return
        if trainer.is_global_zero:
            self._session = self._start(self.run)
        if trainer.strategy.broadcast(self._session is not None and self._session.run is not None):
            trainer.loggers = [*trainer.loggers, _ShieldedLogger(self._session, self.run)]

    def log_outcome(self, outcome: Outcome) -> None:
        """The final tables, and a histogram of each detector's scores on each set."""
        if self._session is not None and self._session.run is not None:
            with self._session.shielded():
                self._session.run.log(_tables_and_histograms(outcome))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._session is not None:
            self._session.finish(exit_code=0)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._session is not None:
            self._session.finish(exit_code=1)

    def _start(self, keeper: RunKeeper) -> WandbSession:
        keys, config = keeper.keys, keeper.settings.config
        return WandbSession(
            project=self.project,
            entity=self.entity,
            id=keeper.record["wandb_id"],
            name=keeper.folder.path.name,
            group="-".join(filter(None, (keys["dataset"], keys["method"], keys["target_domain"])))[:128],
            job_type=keeper.record["command"],
            dir=keeper.folder.path,
            config=keys | {section: config[section] for section in ("model", "data", "trainer", "ood")},
        )


class _ShieldedLogger(WandbLogger):
    """Never raises. Ranks other than the first have no session."""

    def __init__(self, session: WandbSession | None, keeper: RunKeeper) -> None:
        super().__init__(experiment=session.run if session else None, save_dir=keeper.folder.path)
        self._session = session

    def log_hyperparams(self, params: Any) -> None:
        if self._session is not None and self._session.run is not None:
            with self._session.shielded():
                super().log_hyperparams(params)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self._session is not None and self._session.run is not None:
            with self._session.shielded():
                super().log_metrics(metrics, step)


def _tables_and_histograms(outcome: Outcome) -> dict[str, Any]:
    import wandb

    final: dict[str, Any] = {"accuracy": wandb.Table(dataframe=outcome.accuracy)}
    if outcome.results is not None and outcome.scores is not None:
        final["results"] = wandb.Table(dataframe=outcome.results)
        for detector, scores in outcome.scores.drop(columns=["set", "sample"]).items():
            edges = np.histogram_bin_edges(scores, _HISTOGRAM_BINS)  # shared, so that the sets compare
            for name, values in scores.groupby(outcome.scores["set"]):
                final[f"scores/{detector}/{name}"] = wandb.Histogram(np_histogram=np.histogram(values, edges))
    return final
