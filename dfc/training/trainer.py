"""Running `fit`, `validate` and `test`: the model, the data and the Trainer that dfc sets up around them."""

import logging
import sys
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar, TQDMProgressBar
from lightning.pytorch.plugins import LayerSync
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.utilities.model_helpers import is_overridden

from dfc.data.pixels.ahead import decoding_workers
from dfc.datamodules.base import ImageDataModule
from dfc.datamodules.own import OwnData, for_trainer, image_data
from dfc.datamodules.single_domain import SingleDomainDataModule
from dfc.errors import DfcError
from dfc.models import ClassifierModule, ExternalModule, LoraModule
from dfc.networks.finished import head_layers
from dfc.networks.names import is_built_in
from dfc.networks.weights import find_weights
from dfc.networks.weights_file import WeightsFile
from dfc.training.batch_norm import SyncBatchNorm
from dfc.training.checkpoints import AtomicCheckpointIO, BestAndLast
from dfc.training.cluster import check_processes, choose_environment
from dfc.training.interruption import Interruptible
from dfc.training.optimizers import configure_chosen
from dfc.training.progress_lines import ProgressLines
from dfc.training.restoring import prepared_data
from dfc.training.run_keeper import RunKeeper
from dfc.training.start import Start
from dfc.training.stopping import Stopping

log = logging.getLogger(__name__)


def run_trainer(start: Start, parts: Any) -> None:
    """Long preparation happens here, before any process group exists whose timeout it could run into."""
    name, model, datamodule = start.command.name, parts.model, parts.data
    if isinstance(model, ClassifierModule):  # missing weights stop the run before any download of data
        model.find_start() if start.checkpoint is None else model.on_load_checkpoint(start.checkpoint)
    if parts.ood.enabled and isinstance(datamodule, SingleDomainDataModule):
        find_weights(*parts.ood.filter_network())
    data = image_data(datamodule)
    trainer = _make_trainer(start, parts)
    data = prepared_data(start, data, partial(parts.ood.frozen_network, trainer.strategy.root_device))
    datamodule = for_trainer(data)
    data.setup(name)
    if isinstance(model, ClassifierModule):
        model.build_for(data)
        if name == "fit" and start.checkpoint is None and 0 in (trainer.max_epochs, trainer.max_steps):
            _check_untrained(model)
        parts.ood.prepare(data, model)
    parts.ood.find_sets(data)
    optimizer, scheduler = map(start.settings.config.get, ("optimizer", "lr_scheduler"))
    if name == "fit" and (optimizer or scheduler):
        log.info(f"The model's own {'optimiser and schedule are' if optimizer else 'schedule is'} replaced, as asked.")
        model.configure_optimizers = partial(configure_chosen, model, optimizer, scheduler)
    if name == "test":
        datamodule = _testable(model, datamodule, data)

    if start.checkpoint is not None:  # Lightning reads its own copy of the rest
        start.checkpoint = {key: value for key, value in start.checkpoint.items() if key == "dfc"}
    options = {"ckpt_path": start.checkpoint_path and str(start.checkpoint_path), "weights_only": parts.weights_only}
    if name == "test":
        options["verbose"] = False
    try:
        with decoding_workers(data.num_workers):
            getattr(trainer, name)(model, datamodule=datamodule, **options)
    except ValueError as error:
        if "val_check_interval" not in str(error):  # Lightning checks it only once it has counted the batches
            raise
        raise DfcError(str(error).strip()) from error


def _check_untrained(model: ClassifierModule) -> None:
    """A run of no steps may be meant for the detectors that need no head. LoRA starts its head at the class means."""
    if isinstance(model, ExternalModule | LoraModule) or model.network.linear_head() is None:
        return
    name, weights = model.find_start()
    is_users = model.hparams["weights"] is not None or not is_built_in(name)
    if weights is not None and is_users and head_layers(model.network.backbone, WeightsFile.read(weights)):
        raise DfcError(
            f"With no training, the head in {weights} would be replaced by a random one. To evaluate that classifier "
            "as it is, add --config configs/method/external.yaml, or use `lightning test` if dfc has trained it."
        )
    log.warning("With no training the head is random, so the accuracy and the detectors that read logits mean nothing.")


def _testable(model: LightningModule, datamodule: Any, data: ImageDataModule) -> Any:
    """Lightning tests only with a test step and a test loader, though the evaluation needs neither."""
    lacks_loader = isinstance(data, OwnData) and not data.has_test_loader
    if lacks_loader or not is_overridden("test_step", model):
        model.test_step = lambda *_: None  # type: ignore[method-assign]
    return data if lacks_loader else datamodule


def _make_trainer(start: Start, parts: Any) -> Trainer:
    settings, name = vars(parts.trainer).copy(), start.command.name
    own, stopping = _as_list(settings["callbacks"]), Stopping()
    if name != "fit":
        own = [callback for callback in own if not isinstance(callback, ModelCheckpoint)]
        settings["enable_checkpointing"] = False
    callbacks: list[Callback] = [*own, Interruptible(start.settings.values["seed_everything"]), stopping, parts.ood]
    if name != "validate" and not settings["fast_dev_run"]:
        run = RunKeeper(start, parts.ood, stopping)
        callbacks += [run, parts.wandb]
        if name == "fit" and settings["enable_checkpointing"] is not False:
            callbacks.insert(0, BestAndLast(run, stopping))
    if settings["enable_progress_bar"] is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
        callbacks.append(TQDMProgressBar() if sys.stdout.isatty() else ProgressLines())
    plugins = [*_as_list(settings["plugins"]), AtomicCheckpointIO()]
    if settings["sync_batchnorm"] and not any(isinstance(plugin, LayerSync) for plugin in plugins):
        plugins.append(SyncBatchNorm())
    given = [*plugins, getattr(settings["strategy"], "cluster_environment", None)]
    environment = None if any(isinstance(plugin, ClusterEnvironment) for plugin in given) else choose_environment()
    plugins += [environment] if environment else []
    try:
        trainer = Trainer(**settings | {"callbacks": callbacks, "plugins": plugins, "sync_batchnorm": False})
    except (ValueError, TypeError) as error:
        raise DfcError(str(error)) from error
    check_processes(trainer, environment)
    return trainer


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
