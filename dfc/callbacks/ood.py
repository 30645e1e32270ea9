"""The callback that evaluates a classifier's OOD detection: an adapter from Lightning's hooks to `evaluation`."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from dfc.data.splits.stratified import SHARES
from dfc.datamodules.base import ImageDataModule
from dfc.datamodules.own import OwnData, image_data
from dfc.errors import DfcError
from dfc.evaluation import meter
from dfc.evaluation.curves import curve_point, untrained_bounds
from dfc.evaluation.extraction import Extraction
from dfc.evaluation.final import FinalEvaluation
from dfc.evaluation.outcome import Outcome
from dfc.evaluation.sets import Sets, dataset_parts, find_outside, outside_set
from dfc.evaluation.settings import EvaluationSettings
from dfc.evaluation.shifted import changed_set, site_set
from dfc.features import ranks
from dfc.features.encoder import DomainEncoder, Encoders
from dfc.features.sets import ImageSet
from dfc.guard.finishing import Conclusion, conclude, save_guard
from dfc.guard.from_run import RunNetworks
from dfc.models.own import encoder_of, model_config_of
from dfc.models.own_check import check_evaluation_matches_validation
from dfc.ood.detectors.domain_filter import check_enough_for_k
from dfc.ood.precision import full_precision
from dfc.runs.checkpoints import read_checkpoint
from dfc.runs.features import FeatureStore
from dfc.runs.folder import RunFolder
from dfc.runs.record import RunRecord
from dfc.runs.settings import Settings

log = logging.getLogger(__name__)

_CURVE_SHARE = 0.1  # of training time
_TRAINING_COST = 3  # a training step, in forward passes
_DETECTOR_COST = 2  # a curve point, in multiples of its forward passes


class RunOwner(Callback):
    """The callback that keeps a command's run. Without one, the tables and the guard go to the trainer's log_dir."""

    folder: RunFolder
    settings: Settings
    earlier: RunRecord | None = None  # the folder's record from before the command

    def keep(self, conclusion: Conclusion) -> None:
        """Save the results. Only rank 0 is asked to."""
        raise NotImplementedError


def owner_in(trainer: Trainer) -> RunOwner | None:
    """None in a user's own Trainer."""
    return next((one for one in trainer.callbacks if isinstance(one, RunOwner)), None)  # type: ignore[attr-defined]


class OODEvaluation(EvaluationSettings, Callback):
    """Evaluates out-of-distribution (OOD) detection. Changing these settings never retrains a run.

    During training it logs OOD curves. At the end it evaluates the best checkpoint on the test images, prints the
    results and saves a guard. In a Trainer of your own, the tables and the guard go to the trainer's `log_dir`.

    Args:
        enabled: Set to false to report accuracy alone.
        detectors: The rows of the results table. A name is a detector X, df_X (X behind the domain filter), df98_X
            (the same at another percentile) or X@space (X on other features).
        percentiles: Further percentiles of the filter's threshold, such as [98, 99.9], for every filtered detector.
        custom: Your own detectors by name. In a config, each has a class_path.
        k: The domain filter measures the distance to the k-th nearest training image.
        p: The share of training images that the domain filter accepts.
        sweep_k: Choose the filter's k from 50, 100 and 200 on the tuning set.
        filter_model: The filter's frozen network: any timm or Hugging Face image model, or a finished run.
        filter_weights: A local weights file or checkpoint for that network.
        filter_image_size: The side of that network's input, in pixels.
        sets: The out-of-domain test sets, from the catalogue or from DFC_DATA/ood/<name>.
        folders: Further out-of-domain sets by name. Each is a folder or an OpenOOD image list.
        tuning_set: The set, or the name in `folders`, that chooses hyperparameters. It is never tested.
        max_images: Use a fixed sample of at most this many images from each out-of-domain set and each site.
        every_n_epochs: The epochs between points of the OOD curves, or 0 for no curves. By default the points are
            spaced to cost at most a tenth of the training time.
        curve_images: The most images of each kind for one point of the curves. Four times as many training images
            are used to fit the detectors.
        save_guard: Save a guard for the best checkpoint in the run folder.
        false_alarm_rate: That guard's default share of known images that raise an alarm. It also sets the
            detectors' thresholds in shift.csv.
        save_features: Store the features in the run folder, so that evaluating again needs no network.
        filter_precision: float16 computes the filter's features faster on a GPU. They are cached separately.
        shifts: Also test on the known images under these changes: jpeg, blur, light, zoom, noise, webp, resize,
            vignette, haze, tilt and denoise. The results are in shift.csv.
        shifted_folders: Also test on images of the known classes from other sites, by name. Each is a folder of
            classes, or a table or list of labelled images.

    Attributes:
        outcome: The tables of the final evaluation as DataFrames, such as `outcome.results`. It is None until then.

    Raises:
        DfcError: If a setting is out of range, or, before training starts, if the module or the data cannot be
            evaluated correctly.

    Example:
        evaluation = OODEvaluation(detectors=["knn", "df_knn"], sets=["mnist"])
        Trainer(max_epochs=10, callbacks=[evaluation]).fit(module, datamodule=data)
        print(evaluation.outcome.results)
    """

    outcome: Outcome | None = None
    sets: Sets[ImageSet]
    dataset_digests: set[str]

    _data: ImageDataModule | None = None
    _checked: tuple[ImageDataModule, LightningModule] | None = None
    _filter: DomainEncoder | None = None  # None for accuracy alone
    _made: DomainEncoder | None = None  # it has checked the data, and becomes the filter
    _control: meter.Bounds = {}  # noqa: RUF012 - replaced, never changed

    def frozen_network(self, device: torch.device, whole: bool) -> DomainEncoder | None:
        """The filter's network, with which a user's images are checked before they are split."""
        self._made = self.make_filter(whole=whole).to(device) if self.enabled else None
        return self._made

    def find_sets(self, data: ImageDataModule) -> None:
        """Fetch the weights and the sets, so that nothing fails after training."""
        if self._data is data:
            return
        parts = dataset_parts(data.splits, data.domains, data.evaluation_pixels)
        is_sampled = data.max_images is not None and not isinstance(data, OwnData)
        self.dataset_digests = set((data.load() if is_sampled else data.splits.collection).images.digests)
        shifted = {name: self._shifted_set(data, parts, name) for name in self.shifted_names}
        self.sets = Sets(data.classes, parts, shifted=shifted)
        self._filter, self._found = None, {}
        if self.enabled and "test" in self.sets.parts:
            self._filter, self._made = self._made or self.make_filter(whole=data.shows_whole), None
            self._found = find_outside(self, partial(self._decoded_set, data))
            self.sets = self.sets.with_outside(self, self._found)
        self._data = data

    def prepare(self, data: ImageDataModule, pl_module: LightningModule) -> None:
        """Find the sets, and refuse a module or detectors that could not be evaluated."""
        if self._checked != (data, pl_module):
            self.find_sets(data)
            classifier = encoder_of(pl_module, data)
            check_evaluation_matches_validation(pl_module, data)
            if self._filter and self.suite(classifier.offers | self._filter.offers).uses_filter:
                check_enough_for_k(self.k, len(self.sets.parts["train"]))
            self._checked = data, pl_module

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Keep only the sets that every rank has, since a download may fail on one node alone."""
        if stage == "predict":
            return
        data = image_data(trainer.datamodule)  # type: ignore[attr-defined]
        self.find_sets(data)
        by_rank = ranks.gather(set(self._found))
        if disputed := set.union(*by_rank) - set.intersection(*by_rank):
            log.warning(f"These sets are missing on some processes, and are left out: {', '.join(sorted(disputed))}.")
            self._found = {name: image_set for name, image_set in self._found.items() if name not in disputed}
            self.sets = self.sets.with_outside(self, self._found)
        found = {"dataset": data.splits.fingerprint, "out-of-domain sets": self.sets.details["ood_fingerprint"]}
        found["shifted folders"] = repr(self.sets.site_fingerprints)
        for what, fingerprint in found.items():
            if len(set(ranks.gather(fingerprint))) > 1:
                raise DfcError(f"The ranks found different images in the {what}. Give every node the same DFC_DATA.")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Refuse what could not be evaluated or saved, before any training."""
        self.prepare(image_data(trainer.datamodule), pl_module)  # type: ignore[attr-defined]
        if owner_in(trainer) is None and not _is_dry_run(trainer) and trainer.state.fn != "validate":
            _log_folder(trainer).refuse_foreign_results()

    on_test_start = on_fit_start

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Make the same checks for `validate`."""
        if trainer.state.fn == "validate":
            self.on_fit_start(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Read the collapse meter on the untrained network, as a control."""
        if self._filter and trainer.global_step == 0 and self.every_n_epochs != 0 and not _is_dry_run(trainer):
            with self._extracting(trainer, pl_module) as extraction:
                self._control = untrained_bounds(self.sets.samples(self), extraction.unfiltered.for_detectors)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Log a point of the curves. In this hook the ranks' BatchNorm statistics agree, and logging is allowed."""
        if self._filter and not trainer.sanity_checking and self._curve_is_due(trainer):
            with self._extracting(trainer, pl_module) as extraction:
                suite = self.suite(extraction.encoders.offers)
                metrics = curve_point(self.sets.samples(self), extraction.for_detectors, suite)
            pl_module.log_dict(trainer.strategy.broadcast(metrics | meter.as_metrics(self._control)))

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Evaluate the best checkpoint. Lightning would skip `on_train_end` for a run resumed after its last epoch."""
        if _is_dry_run(trainer):
            return
        with _best_weights(trainer, pl_module):
            outcome = self._evaluate(trainer, pl_module)
        for logger in trainer.loggers:
            last = {"epoch": max(0, trainer.fit_loop.epoch_progress.total.ready - 1)}  # current_epoch lags on resuming
            logger.log_metrics(outcome.metrics() | last, step=max(0, trainer.global_step - 1))
            logger.save()

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Run the final evaluation on the weights that are being tested."""
        if not _is_dry_run(trainer):
            pl_module.log_dict(self._evaluate(trainer, pl_module).metrics())

    def state_dict(self) -> dict[str, Any]:
        """Keep the collapse meter's control in checkpoints."""
        return {"control": self._control}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore that control."""
        self._control = state_dict["control"]

    def _decoded_set(self, data: ImageDataModule, name: str) -> ImageSet:
        image_set = outside_set(self, name, self.dataset_digests, data.mapping)
        return replace(image_set, decoded=data.pixels_of(image_set.source))

    def _shifted_set(self, data: ImageDataModule, parts: dict[str, ImageSet], name: str) -> ImageSet:
        if name in self.sites:
            return site_set(self, name, data.classes, data.splits.held_out, self.dataset_digests, data.mapping)
        return changed_set(name, parts)

    def _curve_is_due(self, trainer: Trainer) -> bool:
        if self.every_n_epochs == 0 or ("adjacent_val" not in self.sets.parts and self.sets.tuning is None):
            return False
        if trainer.state.fn == "validate":
            return True
        every = self.every_n_epochs or self._epochs_between_points(trainer)
        return (trainer.current_epoch + 1) % math.lcm(every, trainer.check_val_every_n_epoch or 1) == 0

    def _epochs_between_points(self, trainer: Trainer) -> int:
        """From counts that no seed changes, and not from the clock, so that ranks, seeds and resumed runs agree."""
        data, limits = self._data, self.sets.sample_limits(self)
        assert data is not None
        collection = data.splits.collection
        known = len(collection.images) * len(data.classes) / len(collection.classes)  # as if classes were of one size
        sizes = {"train": SHARES["train"] * known, "val": SHARES["val"] * known}
        sizes["adjacent_val"] = SHARES["val"] * max(0, len(collection.images) - known)
        sizes |= {name: len(image_set) for name, image_set in self._found.items() if name in limits}
        point_cost = _DETECTOR_COST * sum(min(size, limits[name]) for name, size in sizes.items())

        batch = min(data.batch_size * len(data.source_domains), sizes["train"])
        steps, limit = getattr(data, "steps_per_epoch", sizes["train"] / batch), trainer.limit_train_batches
        steps = min(steps, limit) if isinstance(limit, int) else steps * limit
        return math.ceil(point_cost / (_CURVE_SHARE * _TRAINING_COST * steps * batch * data.augmentation.views))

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
        data, owner = self._data, owner_in(trainer)
        assert data is not None
        store = FeatureStore(owner.folder.features) if owner and self.save_features else None
        class_of = dict(zip(data.splits.collection.images.names, data.splits.collection.labels, strict=True))
        with self._extracting(trainer, pl_module, store) as extraction:
            final, encoders = FinalEvaluation(self.sets, extraction, extraction.device, class_of), extraction.encoders
            suite = None if self._filter is None else self.suite(encoders.offers)
            config = owner.settings.config["model"] if owner else None
            train, device = self.sets.parts["train"], extraction.device
            conclusion = conclude(
                final,
                self,
                suite,
                self._control,
                lambda: RunNetworks(encoders, model_config_of(pl_module, config), train, device),
            )
            if self._filter and store and "calibration" in self.sets.parts:  # for a guard that is asked for later
                final.read(self.sets.parts["calibration"])
            computed = self._filter and self._filter.images_forwarded
            conclusion.outcome.details |= {"encoders": extraction.fingerprints, "filter_images_computed": computed}
        self.outcome, folder = conclusion.outcome, None if owner else _log_folder(trainer)
        if trainer.is_global_zero:
            if owner:
                owner.keep(conclusion)
            elif folder:
                save_guard(folder, conclusion)
                folder.write_results(self.outcome.files({"dataset": data.name}))
            self.outcome.print()
        return self.outcome


def _log_folder(trainer: Trainer) -> RunFolder:
    """All ranks must ask, since `log_dir` is a collective."""
    return RunFolder(Path(trainer.log_dir or trainer.default_root_dir))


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
