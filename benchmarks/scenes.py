"""How the search for related images grows with their number, on random features of DINOv2's width, on the CPU."""

import time
from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.measure import Line, peak_memory, seconds
from dfc.ood.scenes import find_scenes

_WIDTH, _CLASSES, _FRAMES = 3072, 8, 2
_FEW, _MANY = 5000, 50_000


def _cost(images: int) -> tuple[float, float]:
    """CPU seconds, and gigabytes with the features."""
    labels = np.arange(images) // _FRAMES % _CLASSES
    with peak_memory() as growth:
        rows = torch.randn(images // _FRAMES, _WIDTH).repeat_interleave(_FRAMES, dim=0)
        for chunk in rows.split(1000):
            chunk.add_(torch.randn_like(chunk), alpha=0.3)
        taken = seconds(lambda: find_scenes(rows, labels, np.arange(images)), time.process_time)
    return taken, max(growth) / 1e9


def scenes() -> Iterator[Line]:
    (few, few_gigabytes), (many, many_gigabytes) = _cost(_FEW), _cost(_MANY)
    detail = f"{many:.0f} against {few:.1f} CPU s; {many_gigabytes:.2f} against {few_gigabytes:.2f} GB"
    yield Line(f"Finding scenes among {_MANY:,} images, over {_FEW:,}", many / few, "about 10", detail)
