"""`predict`: the run's guard on new images or on the test split."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import LightningModule
from PIL import Image

from dfc.cli.guard import existing_images, score_files
from dfc.data.pixels.augmentation import to_float
from dfc.data.pixels.decoding import UnreadableImage
from dfc.data.pixels.preprocessing import Preprocessing
from dfc.datamodules.base import ImageDataModule
from dfc.errors import DfcError
from dfc.features.precision import full_precision
from dfc.guard import inputs, storage
from dfc.guard.networks import choose_device
from dfc.guard.scoring import judge_images
from dfc.guard.screening import screen, write_verdicts
from dfc.guard.verdicts import UNREADABLE, Verdict
from dfc.networks.blueprint import blueprint_of
from dfc.networks.classifier import as_classifier
from dfc.records import is_run, read_record

log = logging.getLogger(__name__)

_BATCH = 64


def predict(model: LightningModule, data: ImageDataModule, checkpoint: Path, images: str | None, out: Path) -> None:
    run = checkpoint.absolute().parents[1]
    guard = None
    if checkpoint.name == "best.ckpt" and (run / "guard").is_dir():
        guard = storage.load(run, None if blueprint_of(as_classifier(model)) else model)
    if guard is not None and images is not None:
        score_files(guard, [Path(images)], out, None)
        return

    if images is None:
        tested = data.splits.collection.images.take(data.splits.indices("test"))
        names, sources = list(tested.names), map(tested.open, range(len(tested)))
    else:
        paths = list(inputs.each_image(existing_images([Path(images)])))
        names, sources = list(map(str, paths)), iter(paths)  # type: ignore[assignment]
    if guard is not None:
        rate = guard.false_alarm_rate
        judged = zip(names, judge_images(guard, sources, rate), strict=True)
        named = ((replace(verdict, path=name), features) for name, (verdict, features) in judged)
        print(*screen(named, out, rate, len(guard.judge.calibration)).summary(), sep="\n")
    else:
        reason = read_record(run).get("guard", "saved") if is_run(run) else "saved"
        reason = "A guard belongs to best.ckpt of a run with OOD evaluation." if reason == "saved" else reason
        log.warning(f"This checkpoint has no guard, so the images get labels but no verdicts. {reason}")
        classes = getattr(model, "classes", None) or data.classes
        labelled = zip(names, _labels_alone(model, classes, data.preprocessing, sources), strict=True)
        write_verdicts((replace(verdict, path=name) for name, verdict in labelled), out)
    print(f"Wrote {out}")


def _labels_alone(
    model: LightningModule, classes: list[str], view: Preprocessing, images: Iterable[Path | Image.Image]
) -> Iterator[Verdict]:
    device = choose_device(None, None)
    classifier = as_classifier(model).to(device).eval()
    if classifier.linear_head() is None:
        raise DfcError("This model has no class head, so it can predict only through its guard.")

    def load(image: Path | Image.Image) -> np.ndarray | None:
        try:
            return view(inputs.open_image(image))
        except UnreadableImage:
            return None

    loaded = map(load, images)
    while batch := list(islice(loaded, _BATCH)):
        blank = np.zeros((3, view.size, view.size), np.uint8)
        pixels = torch.from_numpy(np.stack([blank if image is None else image for image in batch]))
        with full_precision(device):
            confidences, labels = classifier(to_float(pixels.to(device))).logits.softmax(dim=1).max(dim=1)
        for image, label, confidence in zip(batch, labels.tolist(), confidences.tolist(), strict=True):
            yield Verdict(UNREADABLE) if image is None else Verdict("", classes[label], confidence)
