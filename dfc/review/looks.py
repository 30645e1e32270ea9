"""Faults of a picture that an operator can act on: it is blank, dark, bright or soft beside its like."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

_SIDE = 96
_BLANK_CONTRAST = 1.0  # grey levels
_CLEARLY = 2.0  # times less than in any of the known pictures


class _Looks(NamedTuple):
    light: float
    shade: float  # the way left to white
    contrast: float
    sharpness: float  # steps between neighbouring pixels, for its contrast


def visible_fault(picture: Image.Image, known: Sequence[Image.Image]) -> str | None:
    """A sentence, if the picture plainly differs from all of the `known` ones."""
    own = _looks(picture)
    least = _Looks(*np.min([_looks(other) for other in known], axis=0)) if known else _Looks(0, 0, np.inf, 0)
    if own.contrast < _BLANK_CONTRAST and _CLEARLY * own.contrast < least.contrast:
        return "It is blank: check that the camera works and is not covered."
    if _CLEARLY * own.light < least.light:
        return "It is much darker than the known images beside it: check the light."
    if _CLEARLY * own.shade < least.shade:
        return "It is much brighter than the known images beside it: check the exposure."
    if _CLEARLY * own.sharpness < least.sharpness:
        return "It is much less sharp than the known images beside it: check the focus."
    return None


def _looks(picture: Image.Image) -> _Looks:
    grey = np.asarray(picture.convert("L").resize((_SIDE, _SIDE), Image.Resampling.BILINEAR), dtype=float)
    steps = np.hypot(np.diff(grey, axis=0).std(), np.diff(grey, axis=1).std())
    return _Looks(grey.mean(), 255 - grey.mean(), grey.std(), steps / max(grey.std(), _BLANK_CONTRAST))
