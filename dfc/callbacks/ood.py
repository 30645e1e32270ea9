"""The callback that evaluates a classifier's OOD detection."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from dfc.callbacks.evaluation import Bounds, FinalEvaluation, Sets, curve_point, flat_bounds, untrained_bounds
from dfc.callbacks.outcome import Outcome
from dfc.callbacks.records import Recorder, dataset_sets, outside_sets
from dfc.callbacks.run_guard import guard_of_run
from dfc.data.sources.ood_sets import OOD_SETS, TUNING_SET
from dfc.datamodules.base import ImageDataModule
from dfc.datamodules.single_domain import SingleDomainDataModule
from dfc.errors import DfcError
from dfc.features import ranks
from dfc.features.domain_encoder import DomainEncoder
from dfc.features.precision import full_precision
from dfc.networks import dinov2
from dfc.networks.classifier import Classifier, as_classifier
from dfc.networks.weights import find_weights
from dfc.ood.collapse import Bound
from dfc.ood.conformal import images_needed
from dfc.ood.detector import Detector
from dfc.ood.detectors.domain_filter import check_enough_for_k
from dfc.ood.suite import DEFAULT_NAMES, Suite
from dfc.training.checkpoints import read_checkpoint
from dfc.training.run_folder import RunFolder

log = logging.getLogger(__name__)

_CURVE_SHARE = 0.1  # of training time
_TRAINING_COST = 3  # a training step, in forward passes
_DETECTOR_COST = 2  # a curve point, in multiples of its forward passes


class OODEvaluation(Callback):
    """OOD curves during training; accuracy, the results table and the guard from the best checkpoint.

    Args:
        enabled: Set to false to report accuracy alone.
        detectors: The table's rows: X, df_X (behind the filter), df98_X (at another percentile) or X@z.
        percentiles: Further percentiles, such as [98, 99.9], for every filtered detector.
        custom: Your own detectors by name, each with a class_path.
        k: The domain filter's neighbour.
        p: The share of training images that the domain filter accepts.
        sweep_k: Choose the filter's K from 50, 100 and 200 on the tuning set.
        filter_model: The frozen network: facebook/dinov2-small or any timm model.
        filter_weights: A local weights file for it.
        filter_image_size: Its input side, in pixels.
        sets: Out-of-domain test sets, from the catalogue or from DFC_DATA/ood/<name>.
        folders: Further out-of-domain sets, as name: folder.
        tuning_set: The set, or the name in `folders`, that chooses hyperparameters and is never tested.
        max_images: A fixed sample of each out-of-domain set.
        every_n_epochs: Between curve points; 0 for none. By default they cost at most a tenth of training.
        curve_images: The most images of each kind in a curve point; its training bank has four times as many.
        save_guard: Save the best checkpoint's guard in the run folder.
        false_alarm_rate: That guard's default rate.
    """

    def __init__(
        self,
        enabled: bool = True,
        detectors: list[str] = list(DEFAULT_NAMES),  # noqa: B006 - a list, so that `--ood.detectors+` appends
        percentiles: list[float] | None = None,
        custom: dict[str, Detector] | None = None,
        k: int = 50,
        p: float = 0.99,
        sweep_k: bool = False,
        filter_model: str = dinov2.NAME,
        filter_weights: str | None = None,
        filter_image_size: int = 224,
        sets: list[str] = list(OOD_SETS),  # noqa: B006
        folders: dict[str, str] | None = None,
        tuning_set: str | None = TUNING_SET,
        max_images: int | None = 10_000,
        every_n_epochs: int | None = None,
        curve_images: int = 1000,
        save_guard: bool = True,
        false_alarm_rate: float = 0.05,
    ) -> None:
        images_needed(false_alarm_rate)
        if (
            min(curve_images, filter_image_size, 1 if max_images is None else max_images) < 1
            or (every_n_epochs or 0) < 0
        ):
            raise DfcError("The --ood image counts and size must be at least 1, and every_n_epochs not negative.")
        self.enabled, self.detectors, self.percentiles, self.custom = enabled, detectors, percentiles or [], custom
        self.k, self.p, self.sweep_k = k, p, sweep_k
        self.filter_options = (filter_model, filter_image_size, filter_weights)
        self.set_names, self.folders, self.tuning_set, self.max_images = sets, folders or {}, tuning_set, max_images
        self.every_n_epochs, self.curve_images = every_n_epochs, curve_images
        self.save_guard, self.false_alarm_rate = save_guard, false_alarm_rate

        self.run_folder: RunFolder | None = None  # without one, files go to the trainer's log_dir
        self.listeners: list[Callable[[Outcome], None]] = []
        self.outcome: Outcome | None = None
        self._encoder: DomainEncoder | None = None
        self._data: ImageDataModule | None = None
        self._control: Bounds = {}

    def check_weights(self, data: ImageDataModule) -> None:
        """Quick, and needs no images: missing weights should stop a run before a long download."""
        if self.enabled and isinstance(data, SingleDomainDataModule):
            name, _, weights = self.filter_options
            find_weights(name, weights)

    def prepare(self, data: ImageDataModule, pl_module: LightningModule) -> None:
        """Fetch the weights and the sets and check the settings, so that nothing fails after training."""
        if self._data is data:
            return
        parts = dataset_sets(data)
        self._detects = self.enabled and "test" in parts
        self._sets = Sets(parts, {}, None)
        if self._detects:
            suite = self._suite(as_classifier(pl_module))
            if suite.uses_filter:
                check_enough_for_k(self.k, len(parts["train"]))
            self._encoder = DomainEncoder(*self.filter_options)
            self._sets = Sets(
                parts, *outside_sets(data, self.set_names, self.folders, self.tuning_set, self.max_images)
            )
        self._data = data

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.prepare(trainer.datamodule, pl_module)  # type: ignore[attr-defined]
        assert self._data is not None
        found = {"dataset": self._data.splits.fingerprint, "out-of-domain sets": self._sets.outside_fingerprint}
        for what, fingerprint in found.items():
            if len(set(ranks.gather(fingerprint))) > 1:
                raise DfcError(f"The ranks found different images in the {what}. Give every node the same DFC_DATA.")

    on_test_start = on_fit_start

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "validate":
            self.on_fit_start(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._detects and trainer.global_step == 0 and self.every_n_epochs != 0 and not _is_dry_run(trainer):
            with self._recording(trainer, pl_module) as recorder:
                self._control = untrained_bounds(self._curve_sets(), recorder)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """In this hook the ranks' BatchNorm statistics agree, and logging is still allowed."""
        if self._detects and not trainer.sanity_checking and self._curve_is_due(trainer):
            with self._recording(trainer, pl_module) as recorder:
                metrics = curve_point(self._curve_sets(), recorder, self._suite(recorder.classifier))
            pl_module.log_dict(trainer.strategy.broadcast(metrics | flat_bounds(self._control)))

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
        pl_module.log_dict(self._evaluate(trainer, pl_module).metrics())

    def state_dict(self) -> dict[str, Any]:
        return {"control": {name: {r: list(b) for r, b in bounds.items()} for name, bounds in self._control.items()}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        stored = state_dict["control"]
        self._control = {name: {r: Bound(*b) for r, b in bounds.items()} for name, bounds in stored.items()}

    def _suite(self, classifier: Classifier) -> Suite:
        filtered = [name.removeprefix("df") for name in self.detectors if name.startswith("df_")]
        names = [*self.detectors, *(f"df{percentile:g}{name}" for percentile in self.percentiles for name in filtered)]
        names.append("fused")  # in every table, and the guard rests on it
        if "knn" in names:
            names += [f"knn@{variant}" for variant in classifier.variant_names]
        return Suite(
            names,
            has_logits=classifier.linear_head() is not None,
            variants=classifier.variant_names,
            custom=self.custom,
            k=self.k,
            p=self.p,
            sweep_k=self.sweep_k,
        )

    def _curve_sets(self) -> Sets:
        return self._sets.for_curves(self.curve_images, least_training=self.k + 1)

    def _curve_is_due(self, trainer: Trainer) -> bool:
        sets = self._curve_sets()
        if self.every_n_epochs == 0 or ("adjacent_val" not in sets.parts and sets.tuning is None):
            return False
        if trainer.state.fn == "validate":
            return True
        assert self._data is not None
        # Sized by counts rather than by the clock, so that ranks, seeds and resumed runs agree.
        batch = min(self._data.batch_size * len(self._data.source_domains), len(self._sets.parts["train"]))
        epoch_cost = _TRAINING_COST * trainer.num_training_batches * batch * self._data.augmentation.views
        every = self.every_n_epochs or math.ceil(_DETECTOR_COST * sets.images / (_CURVE_SHARE * epoch_cost))
        return (trainer.current_epoch + 1) % math.lcm(every, trainer.check_val_every_n_epoch or 1) == 0

    @contextmanager
    def _recording(self, trainer: Trainer, pl_module: LightningModule) -> Iterator[Recorder]:
        """Whatever a detector draws, training's random numbers stay as they were."""
        device = trainer.strategy.root_device
        with full_precision(device), torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield Recorder(as_classifier(pl_module), self._encoder, device)

    def _evaluate(self, trainer: Trainer, pl_module: LightningModule) -> Outcome:
        assert self._data is not None
        folder = self.run_folder.path if self.run_folder else Path(trainer.log_dir or trainer.default_root_dir)
        with self._recording(trainer, pl_module) as recorder:
            evaluation = FinalEvaluation(self._sets, recorder, self._data.domains)
            if self._detects and self._encoder is not None:
                suite = self._suite(recorder.classifier)
                outcome = evaluation.detect(suite, self._curve_sets(), self._control)
                if self.save_guard:
                    outcome.details["guard"] = guard_of_run(
                        evaluation, suite, self._data, self.false_alarm_rate, folder
                    )
                outcome.details["filter_images_computed"] = self._encoder.images_forwarded
            else:
                outcome = Outcome(evaluation.accuracy(), details={"ood_sets": [], "not_applicable": []})
        if trainer.is_global_zero:
            outcome.write(folder, self.run_folder.keys if self.run_folder else {"dataset": self._data.name})
            if self.run_folder:
                self.run_folder.record |= outcome.details
            for listener in self.listeners:
                listener(outcome)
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
