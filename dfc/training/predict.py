"""`predict`: the run's guard on new images or on the test split."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule

from dfc.datamodules.own import image_data
from dfc.errors import DfcError
from dfc.features import inputs
from dfc.features.encoder import Device, Encoders, choose_device
from dfc.features.streaming import stream_features
from dfc.guard import storage
from dfc.guard.from_run import SAVED
from dfc.guard.guard import Guard
from dfc.guard.score import with_progress
from dfc.guard.verdicts import UNREADABLE, Verdict, write_verdicts
from dfc.models.own import encoder_of
from dfc.networks.blueprint import blueprint_of
from dfc.networks.classifier import as_classifier
from dfc.runs.folder import RunFolder

log = logging.getLogger(__name__)


def predict(
    model: LightningModule,
    datamodule: LightningDataModule,
    checkpoint: Path,
    images: str | None,
    out: Path,
    device: Device = None,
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

    def write(verdicts: Iterable[Verdict]) -> None:
        if names is not None:
            verdicts = (replace(verdict, path=name) for name, verdict in zip(names, verdicts, strict=True))
        write_verdicts(with_progress(verdicts), out)

    run, chosen = RunFolder.holding(checkpoint), choose_device(device)
    if run is not None and checkpoint.absolute() == run.best_checkpoint and storage.holds_guard(run.guard):
        own = None if blueprint_of(as_classifier(model)) else model
        monitor = Guard.load(run.guard, classifier=own, device=chosen).monitor()
        write(monitor.stream(sources))
        return [monitor.summary]

    reason = SAVED if run is None else run.record().guard or SAVED
    reason = "A guard belongs to best.ckpt of a run with OOD evaluation." if reason == SAVED else reason
    log.warning(f"This checkpoint has no guard, so the images get labels but no verdicts. {reason}")
    data = image_data(datamodule)
    encoders = Encoders(classifier=encoder_of(model, data)).to(chosen)
    if "logits" not in encoders.offers:
        raise DfcError("This model has no class head, so it can predict only through its guard.")
    write(_labels(encoders, getattr(model, "classes", None) or data.classes, sources, chosen))
    return []


def _labels(encoders: Encoders, classes: Sequence[str], images: Any, device: torch.device) -> Iterator[Verdict]:
    for frames, features in stream_features(encoders, images, device):
        rows = iter(torch.empty(0) if features is None else features.space("logits").softmax(dim=1))
        for frame in frames:
            if frame.fault is not None:
                yield Verdict(UNREADABLE, path=frame.path, reason=frame.fault)
                continue
            probabilities = next(rows)
            label = int(probabilities.argmax())
            name = classes[label] if label < len(classes) else str(label)
            yield Verdict("", name, probabilities[label].item(), path=frame.path)
