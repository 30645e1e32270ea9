"""How the audit, discovery, updating and the drift watch grow with the images, apart from the network, on the CPU."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.measure import Line, peak_memory, seconds
from dfc.guard.guard import Guard
from dfc.ood.suspects import find_suspects

_WIDTH, _OUTPUT_WIDTH, _CLASSES = 3072, 384, 8
_FEW, _MANY = 2000, 20_000


def _rows(labels: Tensor) -> Tensor:
    """Random features of DINOv2's width, around a point for each class."""
    centres = torch.randn(_CLASSES + 1, _WIDTH, generator=torch.Generator().manual_seed(0))
    return torch.randn(len(labels), _WIDTH).add_(centres[labels], alpha=0.5)


def _audit(rows: Tensor, labels: Tensor) -> object:
    return find_suspects(rows, rows[:, :_OUTPUT_WIDTH], labels, torch.arange(len(rows)))


def _cost(job: Callable[[Tensor, Tensor], object], images: int) -> tuple[float, float]:
    labels = torch.arange(images) % (_CLASSES + 1)
    with peak_memory() as growth:
        taken = seconds(partial(job, _rows(labels), labels), time.process_time)
    return taken, max(growth) / 1e9


def review() -> Iterator[Line]:
    known = torch.arange(_FEW) % _CLASSES
    guard = Guard.fit_features(_rows(known), known)
    jobs: dict[str, Callable[[Tensor, Tensor], object]] = {
        "Auditing": _audit,
        "Discovering in": lambda rows, _: guard.discover(rows),
        "Updating with": guard.update,
        "Scoring and watching": lambda rows, _: guard.monitor()(rows),
    }
    for name, job in jobs.items():
        (few, few_gigabytes), (many, many_gigabytes) = _cost(job, _FEW), _cost(job, _MANY)
        detail = f"{many:.0f} against {few:.1f} CPU s; {many_gigabytes:.2f} against {few_gigabytes:.2f} GB"
        yield Line(f"{name} {_MANY:,} images, over {_FEW:,}", many / few, "about 10", detail)
