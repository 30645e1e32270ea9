"""`fit`, `validate`, `test` and `predict`."""

import logging
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning_utilities.core.rank_zero import rank_zero_only

from dfc.datamodules.base import ImageDataModule
from dfc.datamodules.own import for_trainer, image_data
from dfc.errors import DfcError
from dfc.evaluation.extraction import detector_device
from dfc.evaluation.sets import sets_at_hand
from dfc.experiments.evaluating import evaluate_again
from dfc.runs.settings import dropping_notice
from dfc.training import layering
from dfc.training.identity import has_data_of
from dfc.training.interruption import end_on_sigterm
from dfc.training.predict import predict
from dfc.training.restoring import as_trained, prepared_data, with_weights
from dfc.training.start import Start, find_start
from dfc.training.trainer import run_trainer

log = logging.getLogger(__name__)

# Advice that does not apply: the store needs no workers, values are logged by epoch, the evaluation's are equal on
# all ranks, and layering one method over another is meant to drop arguments.
_NOISE = (
    *("does not have many workers", "smaller than the logging interval", "WeightAveraging callback"),
    *("Due to class_path change", "Changing class_path", "only one JsonargparseDeprecationWarning", "LeafSpec"),
    *("but have no logger configured", "DistributedSampler", "callbacks used to create the checkpoint"),
    "The `srun` command is available",
    r"self\.log\('((val|test)_(ood|shift)/|(test_)?collapse/|test/accuracy').*sync_dist=True",
)


def main(name: str, arguments: Sequence[str]) -> int:
    """Run the command, and return its exit status."""
    end_on_sigterm()
    for phrase in _NOISE:
        warnings.filterwarnings("ignore", f"(?s).*{phrase}")
    for logger in ("lightning.pytorch.utilities.rank_zero", "timm"):
        logging.getLogger(logger).setLevel(logging.WARNING)
    try:
        _dispatch(find_start(name, layering.split_flags(arguments)))
    except MisconfigurationException as error:
        raise DfcError(str(error)) from error
    return 0


def _dispatch(start: Start) -> None:
    command, options = start.command, start.command.config
    parts = command.instantiate()
    if start.is_trained:
        _evaluate_if_changed(start, parts)
    elif command.name == "predict":
        assert start.checkpoint is not None and start.checkpoint_path is not None
        images = options.images or layering.last_value(command.flags, "data.path")
        data = parts.data
        if images is None:
            data = for_trainer(
                prepared_data(start, image_data(data), partial(parts.ood.frozen_network, _device(start)))
            )
        elif start.origin and isinstance(data, ImageDataModule):
            data = as_trained(data, start.origin)
        model = with_weights(parts.model, start.checkpoint)
        lines = predict(model, data, start.checkpoint_path, images, Path(options.out), _device(start))
        print(*lines, f"Wrote {options.out}", sep="\n")
    else:
        run_trainer(start, parts)


def _device(start: Start) -> torch.device:
    """The GPU that `--trainer.accelerator` and `--trainer.devices` choose, or else the CPU."""
    options = start.command.config.trainer
    chosen = {"accelerator": options.accelerator, "devices": options.devices}
    return detector_device(Trainer(**chosen, barebones=True, plugins=[LightningEnvironment()]).strategy.root_device)


@rank_zero_only
def _evaluate_if_changed(start: Start, parts: Any) -> None:
    folder = start.folder
    assert folder is not None
    record = folder.record()
    if not has_data_of(folder, as_trained(image_data(parts.data), record)):
        raise DfcError(f"The run in {folder} was trained on other images or labels. Choose a new --run_name.")
    changes = list(start.settings.evaluation_changes(folder.required_settings()))
    if not changes and record.ood_fingerprint:
        changes = record.changed_sets(sets_at_hand(parts.ood, folder.dataset_digests(), record.mapping, fetch=True))
    if changes or not folder.finished:
        log.info(
            f"The run in {folder} is already trained. Evaluating it again; changed: {', '.join(changes) or 'nothing'}."
        )
        if dropped := start.settings.dropped_rows(folder.required_settings()):
            log.warning(dropping_notice(dropped))
        evaluate_again(folder, start.settings, _device(start)).print()
    else:
        log.info(f"The run in {folder} has already finished.")
