"""The speeds that a guard is fitted at, each being one more encoder, and how fast a guard is on this machine."""

import statistics
import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from dfc.data.pixels.mapping import PixelMapping, is_mapped
from dfc.errors import DfcError, suggestion
from dfc.features.encoder import DomainEncoder, Encoder
from dfc.features.int8 import Int8Encoder, Int8Network, check_installed
from dfc.guard.score import judge_batches
from dfc.guard.state import GuardState


class Speed(NamedTuple):
    """How the frozen network is run."""

    image_size: int  # unless the user gives one
    depth: float = 1.0  # the share of its blocks that is kept
    is_int8: bool = False


SPEEDS = {"exact": Speed(224), "balanced": Speed(168, is_int8=True), "fast": Speed(112, depth=0.5, is_int8=True)}
_DRAFT_MARGIN = 2  # as in Pillow's thumbnails, where the shortcut is said not to show
_FRAME = (480, 640)
_FEWEST_FRAMES, _MOST_FRAMES, _SECONDS = 3, 15, 0.3


def speed_named(name: str) -> Speed:
    """Refuse one that is mistyped, or whose libraries are missing."""
    if name not in SPEEDS:
        raise DfcError(f"The speed is one of {', '.join(SPEEDS)}, not {name!r}.{suggestion(str(name), SPEEDS)}")
    if SPEEDS[name].is_int8:
        check_installed(f"The speed {name!r}")
    return SPEEDS[name]


def at_speed(exact: DomainEncoder, speed: Speed, *, is_alone: bool) -> Encoder:
    """Large images are decoded at a reduced size only if the network `is_alone` in reading them."""
    if not speed.is_int8:
        return exact
    view = exact.preprocessing
    return Int8Encoder.of(exact, speed.depth, replace(view, draft_side=_DRAFT_MARGIN * view.size) if is_alone else view)


def speed_line(state: GuardState) -> list[str]:
    """A line for the report card, unless the guard takes arrays."""
    if state.encoders is None:
        return []
    frozen, delay = state.encoders.roles["domain"], _delay(state)
    form, place = f"{frozen.preprocessing.size} px", f"{torch.get_num_threads()} CPU thread(s)"
    if isinstance(frozen.network, Int8Network):
        form, place = f"{form}, {frozen.network.blocks} blocks, int8", "one CPU core"
    elif state.device.type != "cpu":
        place = str(state.device)
    return [
        f"Speed: {1 / delay:,.1f} camera frames a second here, one at a time ({1000 * delay:,.0f} ms each; {form}; "
        f"{place})."
    ]


def _delay(state: GuardState) -> float:
    """The median leaves out the first call, which builds the kernels."""
    frame = _frame_for(state.image_encoders().mapping)
    delays: list[float] = []
    while len(delays) < _FEWEST_FRAMES or (len(delays) < _MOST_FRAMES and sum(delays) < _SECONDS):
        start = time.perf_counter()
        list(judge_batches(state, frame, state.false_alarm_rate))
        delays.append(time.perf_counter() - start)
    return statistics.median(delays)


def _frame_for(mapping: PixelMapping | None) -> np.ndarray:
    """Noise of the type that the guard takes."""
    taken = mapping if mapping and is_mapped(mapping) else PixelMapping("8-bit", 0, 255)
    noise = np.random.default_rng(0).random((*_FRAME, taken.band_count or 3), np.float32)
    if taken.kind == "8-bit":
        return (255 * noise).astype(np.uint8)
    values = taken.black + (taken.white - taken.black) * noise
    return values if taken.kind == "float" else values.astype(np.uint16 if taken.bits else np.int32)
