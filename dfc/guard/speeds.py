"""The speeds that a guard is fitted at. Each is one more encoder, on whose own features it is calibrated."""

from dataclasses import replace
from typing import NamedTuple

from dfc.errors import DfcError, suggestion
from dfc.features.encoder import DomainEncoder, Encoder
from dfc.features.int8 import Int8Encoder, check_installed


class Speed(NamedTuple):
    """How the frozen network is run."""

    image_size: int  # unless the user gives one
    depth: float = 1.0  # the share of its blocks that is kept
    is_int8: bool = False


SPEEDS = {"exact": Speed(224), "balanced": Speed(168, is_int8=True), "fast": Speed(112, depth=0.5, is_int8=True)}
_DRAFT_MARGIN = 2  # as in Pillow's thumbnails, where the shortcut is said not to show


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
