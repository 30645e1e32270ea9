"""Scoring files into a CSV file and a page, with a guard or, where a run has none, with its classifier alone."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dfc.errors import DfcError
from dfc.features.encoder import Encoders
from dfc.features.streaming import stream_features
from dfc.guard.contents import Contents
from dfc.guard.page import check_page_path, write_page
from dfc.guard.scoring import judge_inputs
from dfc.guard.screening import screen, write_verdicts
from dfc.guard.verdicts import UNREADABLE, Verdict


def score_to_files(
    guard: Contents,
    images: Any,
    out: Path,
    *,
    rate: float | None = None,
    html: Path | None = None,
    names: Iterable[str] | None = None,
) -> list[str]:
    """Returns the summary's lines. `names` stand for the paths of images that are no files."""
    guard.image_encoders()
    rate = guard.rate(rate)
    if html is not None:
        if html.resolve() == out.resolve():
            raise DfcError(f"The table and the page would both be {out}. Give --out a name that ends in .csv.")
        check_page_path(html)
    judged = judge_inputs(guard, images, rate)
    if names is not None:
        judged = (
            one._replace(verdict=replace(one.verdict, path=name)) for name, one in zip(names, judged, strict=True)
        )
    screening = screen((one[:2] for one in judged), out, rate, len(guard.judge.calibration))
    if html is not None:
        write_page(screening, guard.gallery, html)
    return screening.summary()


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
    write_verdicts(verdicts, out)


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
