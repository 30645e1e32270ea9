"""How fast a guard is on the machine at hand."""

import statistics
import time

import numpy as np
import torch

from dfc.features.int8 import Int8Network
from dfc.guard.scoring import judge_inputs
from dfc.guard.state import GuardState

_FRAME = (480, 640, 3)
_FEWEST_FRAMES, _MOST_FRAMES, _SECONDS = 3, 15, 0.3


def speed_line(guard: GuardState) -> list[str]:
    """A line for the report card, unless the guard takes arrays."""
    if guard.encoders is None:
        return []
    frozen, delay = guard.encoders.roles["domain"], _delay(guard)
    form, place = f"{frozen.preprocessing.size} px", f"{torch.get_num_threads()} CPU thread(s)"
    if isinstance(frozen.network, Int8Network):
        form, place = f"{form}, {frozen.network.blocks} blocks, int8", "one CPU core"
    elif guard.device.type != "cpu":
        place = str(guard.device)
    return [
        f"Speed: {1 / delay:,.1f} camera frames a second here, one at a time ({1000 * delay:,.0f} ms each; {form}; "
        f"{place})."
    ]


def _delay(guard: GuardState) -> float:
    """The median leaves out the first call, which builds the kernels."""
    frame = np.random.default_rng(0).integers(0, 256, _FRAME, dtype=np.uint8)
    delays: list[float] = []
    while len(delays) < _FEWEST_FRAMES or (len(delays) < _MOST_FRAMES and sum(delays) < _SECONDS):
        start = time.perf_counter()
        list(judge_inputs(guard, frame, guard.false_alarm_rate))
        delays.append(time.perf_counter() - start)
    return statistics.median(delays)
