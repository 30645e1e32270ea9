"""The callback that evaluates a classifier's OOD detection: an adapter from Lightning's hooks to `evaluation`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from dfc.datamodules.base import ImageDataModule
from dfc.datamodules.own import image_data
from dfc.errors import DfcError
from dfc.evaluation import meter
from dfc.evaluation.curves import curve_point, untrained_bounds
from dfc.evaluation.extraction import Extraction
from dfc.evaluation.final import FinalEvaluation
from dfc.evaluation.outcome import Outcome
from dfc.evaluation.sets import Sets, dataset_parts, outside_set
from dfc.evaluation.settings import EvaluationSettings
from dfc.features import ranks
from dfc.features.encoder import DomainEncoder, Encoders
from dfc.features.sets import ImageSet
from dfc.guard import storage
from dfc.guard.from_run import fit_run_guard
from dfc.guard.report_card import report_card
from dfc.models.own import encoder_of, recipe_of, warn_of_batch_hooks
from dfc.ood.detectors.domain_filter import check_enough_for_k
from dfc.ood.precision import full_precision
from dfc.runs.checkpoints import read_checkpoint
from dfc.runs.features import FeatureStore
from dfc.runs.folder import RunFolder

_CURVE_SHARE = 0.1  # of training time
_TRAINING_COST = 3  # a training step, in forward passes
_DETECTOR_COST = 2  # a curve point, in multiples of its forward passes


class OODEvaluation(EvaluationSettings, Callback):
    """OOD curves during training; accuracy, the results table and the guard from the best checkpoint."""

    outcome: Outcome | None = None

    # The command sets these three. Without them, the tables and the guard go to the trainer's log_dir.
    run_folder: RunFolder | None = None
    deliver: Callable[[Outcome], None] | None = None
    model_config: dict[str, Any] | None = None

    _data: ImageDataModule | None = None
    _filter: DomainEncoder | None = None  # None for accuracy alone
    _control: meter.Bounds = {}  # noqa: RUF012 - replaced, never changed

    def prepare(self, data: ImageDataModule, pl_module: LightningModule) -> None:
        """Fetch the weights and the sets and check the settings, so that nothing fails after training."""
        if self._data is data:
            return
        self._sets = Sets(data.classes, dataset_parts(data.splits, data.domains, data.evaluation_pixels))
        self._filter = None
        classifier = encoder_of(pl_module, data)
        warn_of_batch_hooks(pl_module, data)
        if self.enabled and "test" in self._sets.parts:
            self._filter = self.make_filter(whole=data.shows_whole)
            if self.suite(classifier.offers | self._filter.offers).uses_filter:
                check_enough_for_k(self.k, len(self._sets.parts["train"]))
            self._sets = self._sets.with_outside(self, partial(self._decoded_set, data))
        self._data = data

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = image_data(trainer.datamodule)  # type: ignore[attr-defined]
        self.prepare(data, pl_module)
        if self.run_folder is None and not _is_dry_run(trainer) and trainer.state.fn != "validate":
            self._folder(trainer).refuse_foreign_results()
        found = {"dataset": data.splits.fingerprint, "out-of-domain sets": self._sets.outside_fingerprint}
        for what, fingerprint in found.items():
            if len(set(ranks.gather(fingerprint))) > 1:
                raise DfcError(f"The ranks found different images in the {what}. Give every node the same DFC_DATA.")

    on_test_start = on_fit_start

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "validate":
            self.on_fit_start(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._filter and trainer.global_step == 0 and self.every_n_epochs != 0 and not _is_dry_run(trainer):
            with self._extracting(trainer, pl_module) as extraction:
                unfiltered = replace(extraction, encoders=Encoders(classifier=extraction.encoders.roles["classifier"]))
                self._control = untrained_bounds(self._sets.samples(self), unfiltered.for_detectors)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """In this hook the ranks' BatchNorm statistics agree, and logging is still allowed."""
        if self._filter and not trainer.sanity_checking and self._curve_is_due(trainer):
            with self._extracting(trainer, pl_module) as extraction:
                suite = self.suite(extraction.encoders.offers)
                metrics = curve_point(self._sets.samples(self), extraction.for_detectors, suite)
            pl_module.log_dict(trainer.strategy.broadcast(metrics | meter.as_metrics(self._control)))

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Not `on_train_end`, which Lightning skips when a run resumes after its last epoch."""
        if _is_dry_run(trainer):
            return
        with _best_weights(trainer, pl_module):
            outcome = self._evaluate(trainer, pl_module)
        for logger in trainer.loggers:
            last = {"epoch": max(0, trainer.fit_loop.epoch_progress.total.ready - 1)}  # current_epoch lags on resuming
            logger.log_metrics(outcome.metrics() | last, step=max(0, trainer.global_step - 1))
            logger.save()

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not _is_dry_run(trainer):
            pl_module.log_dict(self._evaluate(trainer, pl_module).metrics())

    def state_dict(self) -> dict[str, Any]:
        return {"control": meter.as_plain(self._control)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._control = meter.from_plain(state_dict["control"])

    def _decoded_set(self, data: ImageDataModule, name: str) -> ImageSet:
        members = outside_set(self, name)
        return replace(members, decoded=data.pixels_of(members.source))

    def _curve_is_due(self, trainer: Trainer) -> bool:
        samples, data = self._sets.samples(self), self._data
        if self.every_n_epochs == 0 or ("adjacent_val" not in samples.parts and samples.tuning is None):
            return False
        if trainer.state.fn == "validate":
            return True
        assert data is not None
        # Sized by counts rather than by the clock, so that ranks, seeds and resumed runs agree.
        batch = min(data.batch_size * len(data.source_domains), len(self._sets.parts["train"]))
        epoch_cost = _TRAINING_COST * trainer.num_training_batches * batch * data.augmentation.views
        point_cost = _DETECTOR_COST * sum(map(len, samples.all))
        every = self.every_n_epochs or math.ceil(point_cost / (_CURVE_SHARE * epoch_cost))
        return (trainer.current_epoch + 1) % math.lcm(every, trainer.check_val_every_n_epoch or 1) == 0

    def _folder(self, trainer: Trainer) -> RunFolder:
        return self.run_folder or RunFolder(Path(trainer.log_dir or trainer.default_root_dir))

    @contextmanager
    def _extracting(
        self, trainer: Trainer, pl_module: LightningModule, store: FeatureStore | None = None
    ) -> Iterator[Extraction]:
        """Whatever a detector draws, training's random numbers stay as they were."""
        assert self._data is not None
        device = trainer.strategy.root_device
        with full_precision(device), torch.random.fork_rng([device] if device.type == "cuda" else []):
            encoders = Encoders(classifier=encoder_of(pl_module, self._data), domain=self._filter)
            yield Extraction(encoders, self, device, store)

    def _evaluate(self, trainer: Trainer, pl_module: LightningModule) -> Outcome:
        assert self._data is not None
        folder = self._folder(trainer)
        store = FeatureStore(folder.features) if self.run_folder and self.save_features else None
        with self._extracting(trainer, pl_module, store) as extraction:
            evaluation = FinalEvaluation(self._sets, extraction, extraction.device)
            if self._filter is None:
                outcome = evaluation.classify()
            else:
                suite = self.suite(extraction.encoders.offers)
                outcome = evaluation.detect(suite, self, self._control)
                if self.save_guard:
                    guard, outcome.details["guard"] = fit_run_guard(evaluation, suite, self.false_alarm_rate)
                    if guard is not None and trainer.is_global_zero:
                        recipe = recipe_of(pl_module, self.model_config)
                        guard = replace(guard, encoders=extraction.encoders, recipe=recipe)
                        storage.save(guard, folder.guard)
                        outcome.guard_card = report_card(guard)
                if store is not None and "calibration" in self._sets.parts:  # for a guard that is asked for later
                    evaluation.read(self._sets.parts["calibration"])
                outcome.details["filter_images_computed"] = self._filter.images_forwarded
            outcome.details |= {"encoders": extraction.fingerprints, "control": meter.as_plain(self._control)}
        if trainer.is_global_zero:
            if self.deliver is None:
                folder.write_results(outcome.files({"dataset": self._data.name}))
            else:
                self.deliver(outcome)
            outcome.print()
        self.outcome = outcome
        return outcome


def _is_dry_run(trainer: Trainer) -> bool:
    return bool(trainer.fast_dev_run)  # type: ignore[attr-defined]


@contextmanager
def _best_weights(trainer: Trainer, pl_module: LightningModule) -> Iterator[None]:
    """The module on its device with the best checkpoint's weights, and afterwards as it was."""
    paths = [getattr(c, "best_model_path", "") for c in trainer.checkpoint_callbacks if getattr(c, "monitor", None)]
    final = {name: tensor.clone() for name, tensor in pl_module.state_dict().items()}
    best = read_checkpoint(paths[0])["state_dict"] if trainer.is_global_zero and paths and paths[0] else final
    device = pl_module.device
    pl_module.load_state_dict(trainer.strategy.broadcast(best))
    pl_module.to(trainer.strategy.root_device)
    try:
        yield
    finally:
        pl_module.to(device).load_state_dict(final)
