"""Scoring files into a CSV file, with a guard or, where a run has none, with its classifier alone."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dfc.errors import DfcError
from dfc.features.encoder import Encoders
from dfc.features.streaming import stream_features
from dfc.guard.monitor import Monitor
from dfc.guard.scoring import Judged
from dfc.guard.verdicts import UNREADABLE, Verdict
from dfc.guard.verdicts_file import write_verdicts
from dfc.progress import progress_bar


def score_to_file(
    monitor: Monitor,
    images: Any,
    out: Path,
    *,
    names: Iterable[str] | None = None,
    watcher: Callable[[Judged], None] | None = None,
) -> None:
    """`names` stand for the paths of images that are no files. `watcher` is shown each image."""
    monitor.known.guard.image_encoders()
    judged = monitor.watch(images)
    if names is not None:
        named = zip(names, judged, strict=True)
        judged = (one._replace(verdict=replace(one.verdict, path=name)) for name, one in named)

    def noted() -> Iterator[Verdict]:
        for one in judged:
            if watcher is not None:
                watcher(one)
            yield one.verdict

    _write_with_progress(noted(), out)


def _write_with_progress(verdicts: Iterable[Verdict], out: Path) -> None:
    with progress_bar("Scoring", None) as bar:
        write_verdicts(verdicts, out, lambda _: bar.update())


def label_to_file(
    encoders: Encoders,
    classes: Sequence[str],
    images: Any,
    out: Path,
    device: torch.device,
    names: Iterable[str] | None,
) -> None:
    """The same table with labels, and no verdicts."""
    if "logits" not in encoders.offers:
        raise DfcError("This model has no class head, so it can predict only through its guard.")
    verdicts = _labels(encoders.to(device), classes, images, device)
    if names is not None:
        verdicts = (replace(verdict, path=name) for name, verdict in zip(names, verdicts, strict=True))
    _write_with_progress(verdicts, out)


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
