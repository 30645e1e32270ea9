"""What a run logs to Weights & Biases: online when logged in, otherwise offline. It never stops a run."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger

from dfc.callbacks.ood import RunOwner, owner_in
from dfc.training import wandb_results
from dfc.training.wandb_session import WandbSession, is_logged


class WandbTracking(Callback):
    """Logging to Weights & Biases.

    Args:
        enabled: Set to false to log to metrics.csv alone.
        project: The project's name, or team/name. By default WANDB_PROJECT, or else dfc.
        entity: The team or user; by default your own.
    """

    _session: WandbSession | None = None  # on rank 0

    def __init__(self, enabled: bool = True, project: str | None = None, entity: str | None = None) -> None:
        """These declare the flags. A session reads them from the run's config, as it does when it reopens a run."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        owner = owner_in(trainer)
        assert owner is not None
        self._owner: RunOwner = owner
        if trainer.is_global_zero and is_logged(owner.folder, is_starting=True):
            self._session = WandbSession(owner.folder)
            wandb_results.forget_earlier_figures(self._session)
        if trainer.strategy.broadcast(self._session is not None and self._session.run is not None):
            trainer.loggers = [*trainer.loggers, _ShieldedLogger(self._session, owner)]

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        every, accumulated = trainer.log_every_n_steps, trainer.accumulate_grad_batches  # type: ignore[attr-defined]
        is_due = every and (trainer.global_step - 1) % every == 0 and (batch_idx + 1) % accumulated == 0
        if is_due and self._session is not None and isinstance(outputs, Mapping) and "loss" in outputs:
            with self._session.shielded() as run:
                if run is not None:  # Lightning has divided the loss by the batches that it accumulates
                    loss = accumulated * float(outputs["loss"])
                    run.log({"train/loss_step": loss, "trainer/global_step": trainer.global_step - 1})

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._session is not None:
            wandb_results.finish(self._session, self._owner.earlier)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._session is not None:
            wandb_results.finish(self._session, self._owner.earlier, exit_code=1)


class _ShieldedLogger(WandbLogger):
    """Never raises. Ranks other than the first have no session."""

    def __init__(self, session: WandbSession | None, owner: RunOwner) -> None:
        super().__init__(experiment=session.run if session else None, save_dir=owner.folder.path)
        self._session = session

    def log_hyperparams(self, params: Any) -> None:
        """They are in the config already, under `model` and `data`."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self._session is not None and self._session.run is not None:
            with self._session.shielded():
                super().log_metrics(metrics, step)
