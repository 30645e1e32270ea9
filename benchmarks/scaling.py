"""How `layered` grows with the training images, on random features of DINOv2's width, on the CPU."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import torch

from benchmarks.measure import Line, peak_memory, seconds
from dfc.ood.detectors.layered import Layered
from dfc.ood.features import Features

_WIDTH, _CLASSES, _TISSUE = 3072, 8, 165_000


class _Cost(NamedTuple):
    seconds: float
    gigabytes: float  # the features included
    stored_megabytes: float


def _fit(images: int) -> _Cost:
    detector = Layered()
    with peak_memory() as growth:
        train = Features(torch.randn(images, _WIDTH), labels=torch.arange(images) % _CLASSES)
        val = Features(torch.randn(1000, _WIDTH))
        taken = seconds(lambda: detector.fit(train, val), time.process_time)
    return _Cost(taken, max(growth) / 1e9, sum(tensor.nbytes for tensor in detector.state_dict().values()) / 1e6)


def scaling() -> Iterator[Line]:
    tissue, many, few = _fit(_TISSUE), _fit(50_000), _fit(5000)  # the largest first, while the process is small
    detail = f"{many.seconds:.0f} against {few.seconds:.0f} CPU s; {many.gigabytes:.2f} against {few.gigabytes:.2f} GB"
    yield Line("Fitting `layered` on 50,000 images, over 5,000", many.seconds / few.seconds, "≤ 10", detail)
    detail = f"{tissue.gigabytes:.2f} GB, inputs included, and {tissue.seconds:.0f} CPU s for {_TISSUE:,} images"
    detail += f"; it stores {tissue.stored_megabytes:.0f} MB"
    yield Line("Its peak memory at Tissue's size, over 4 GB", tissue.gigabytes / 4, "≤ 1", detail)
