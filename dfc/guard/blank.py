"""The images that are alarms whatever their score. The exported guard uses this too, so it imports no torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from dfc.data.pixels.blank import BLANK_LEVELS, is_blank

_IS_BLANK = "it is blank"
_GRID = 64


@dataclass(frozen=True)
class BlankRule:
    """A blank frame is an alarm, unless `levels` is None because the user has declared such frames genuine."""

    levels: float | None = BLANK_LEVELS

    def __call__(self, image: Image.Image, in_full: Callable[[], Image.Image]) -> str | None:
        """Why an RGB image is an alarm, if it is. Reducing it may have hidden noise or spots, which show `in_full`."""
        if self.levels is None or not is_blank(image, self.levels):
            return None
        return _IS_BLANK if is_blank(in_full(), self.levels) else None


@dataclass(frozen=True)
class GridRule:
    """The rule of guards up to format version 3: limits on the contrast and the colours of a grid of pixels."""

    contrast: float = 0
    colours: float = 1

    def __call__(self, image: Image.Image, in_full: Callable[[], Image.Image]) -> str | None:
        """Why this RGB image is an alarm, if it is."""
        grid = image.resize((_GRID, _GRID), Image.Resampling.NEAREST)
        if np.asarray(grid, dtype=np.float32).reshape(-1, 3).std(axis=0).max() <= self.contrast:
            return _IS_BLANK
        colours = grid.getcolors(int(self.colours))
        return None if colours is None else f"it has only {len(colours)} colours, like a mask"


def stored_rule(fields: Mapping[str, Any]) -> BlankRule | GridRule:
    """The rule that has these fields."""
    return BlankRule(**fields) if "levels" in fields else GridRule(**fields)
