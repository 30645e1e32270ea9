"""The learning rate at each step."""

import math
from typing import Literal

ScheduleName = Literal["cosine", "constant"]

_WARMUP_START = 0.02  # SSD warms up from 0.01 to 0.5


def rate_factor(step: int, *, schedule: ScheduleName, total_steps: float, warmup_steps: int, floor: float) -> float:
    """The multiple of the base rate: a linear warm-up, then constant or half a cosine down to `floor`."""
    if step < warmup_steps:
        return _WARMUP_START + (1 - _WARMUP_START) * step / warmup_steps
    if schedule == "constant":
        return 1.0
    progress = (step - warmup_steps) / max(1, total_steps - warmup_steps)
    return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2
