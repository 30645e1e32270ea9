"""From a stream of images to a stream of verdicts, in bounded memory."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from dfc.data.pixels.decoding import UnreadableImage
from dfc.data.pixels.threads import map_in_threads
from dfc.features.precision import full_precision
from dfc.guard import inputs
from dfc.guard.contents import Contents
from dfc.guard.networks import Networks
from dfc.guard.verdicts import KINDS, UNREADABLE, Verdict

_BATCH = 128


def judge_images(contents: Contents, images: inputs.Input, rate: float) -> Iterator[tuple[Verdict, Tensor | None]]:
    """Each verdict with the image's domain features."""
    loaded = map_in_threads(partial(_load, contents.networks), inputs.each_image(images))
    while batch := list(islice(loaded, _BATCH)):
        rows: Iterator[tuple[Any, ...]] = iter(())
        if readable := [pixels for _, pixels in batch if not isinstance(pixels, str)]:
            record = contents.networks.read(readable).to("cpu")
            with full_precision(record.features.device):
                columns = [column.tolist() for column in contents.judge(record, rate)]
            rows = zip(*columns, record.reading("domain").features, strict=True)
        for path, pixels in batch:
            if isinstance(pixels, str):
                yield Verdict(UNREADABLE, path=path, reason=pixels), None
                continue
            kind, label, confidence, p_value, score, features = next(rows)
            label, confidence = (contents.classes[label], confidence) if contents.classes else (None, None)
            yield Verdict(KINDS[kind], label, confidence, p_value, score, path), features


def _load(networks: Networks, image: Any) -> tuple[str | None, list[np.ndarray] | str]:
    """The path, with the pixels for each network or the reason why there are none."""
    path = str(image) if isinstance(image, Path) else None
    try:
        return path, networks.prepare(inputs.open_image(image))
    except UnreadableImage as error:
        return path, str(error)
