"""`predict`: the run's guard on new images or on the test split."""

import logging
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule

from dfc.datamodules.own import image_data
from dfc.features import inputs
from dfc.features.encoder import Encoders, choose_device
from dfc.guard import storage
from dfc.guard.from_run import SAVED
from dfc.guard.monitor import Monitor
from dfc.guard.outputs import label_to_file, score_to_file
from dfc.models.own import encoder_of
from dfc.networks.blueprint import blueprint_of
from dfc.networks.classifier import as_classifier
from dfc.runs.folder import RunFolder

log = logging.getLogger(__name__)


def predict(
    model: LightningModule, datamodule: LightningDataModule, checkpoint: Path, images: str | None, out: Path
) -> list[str]:
    """Write the table, and return the lines that sum it up. `model` has the checkpoint's weights."""
    sources: Any
    if images is None:
        splits = image_data(datamodule).splits
        tested = splits.collection.images.take(splits.indices("test"))
        sources, names = map(tested.open, range(len(tested))), list(tested.names)
    else:
        sources, names = [Path(images)], None
        inputs.check_paths(sources)

    run = RunFolder.holding(checkpoint)
    if run is not None and checkpoint.absolute() == run.best_checkpoint and storage.holds_guard(run.guard):
        guard = storage.load(run.guard, None if blueprint_of(as_classifier(model)) else model)
        monitor = Monitor(guard)
        score_to_file(monitor, sources, out, names=names)
        return [monitor.summary]

    reason = SAVED if run is None else run.record().get("guard", SAVED)
    reason = "A guard belongs to best.ckpt of a run with OOD evaluation." if reason == SAVED else reason
    log.warning(f"This checkpoint has no guard, so the images get labels but no verdicts. {reason}")
    data = image_data(datamodule)
    classes = getattr(model, "classes", None) or data.classes
    label_to_file(Encoders(classifier=encoder_of(model, data)), classes, sources, out, choose_device(None), names)
    return []
