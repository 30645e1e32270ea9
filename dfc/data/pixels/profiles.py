"""What is remembered of each image's values, so that a pixel mapping can be chosen without opening it again."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dfc.data.pixels.raster import PixelType, Raster, Tags

_TAIL = 0.001  # of a band's pixels at each end, which do not count towards its range
_SAMPLED_SIDE = 256
_LOW_FILL, _HIGH_FILL = -999, 65535  # an extreme value beyond these marks missing data, as -9999 does
_FAR = 3  # times the span of an image's content; what lies farther from that content is no part of it


class Profile(NamedTuple):
    """One image's."""

    type: PixelType = PixelType()
    ranges: Sequence[Sequence[float]] = ()  # see `ranges_of`
    fault: str = ""  # why it cannot be read without a mapping
    depends_on_tags: bool = False


ORDINARY = Profile()  # an 8-bit picture's


def stored_profile(fields: Sequence[Any]) -> Profile:
    """From the lists that JSON makes of one."""
    (*found, (*tags, names)), *rest = fields
    return Profile(PixelType._make([*found, Tags._make([*tags, tuple(names)])]), *rest)


def ranges_of(raster: Raster) -> list[list[float]]:
    """For each band, its lowest and highest value, and then those of its content; or NaN if it has no values.

    The content leaves out what may be hot pixels, or a fill value that no tag declares.
    """
    ranges = []
    for band in range(raster.values.shape[2]):
        blocks = _blocks(raster.values[..., band]).astype(float)
        is_valid = np.isfinite(blocks)
        if raster.missing is not None:
            is_valid &= ~_blocks(raster.missing[..., band])
        known = blocks[is_valid]
        is_valid &= (blocks > known.min(initial=_LOW_FILL)) & (blocks < known.max(initial=_HIGH_FILL))
        values = blocks[0, is_valid[0]]
        low, high = _limits_of_content(blocks[:, is_valid.all(axis=0)])
        ranges.append([*_range(values), *_range(values[(low <= values) & (values <= high)])])
    return ranges


def _blocks(band: np.ndarray) -> np.ndarray:
    """[4, N]: a grid of pixels, each with three neighbours."""
    rows, columns = (np.arange(0, side, math.ceil(side / _SAMPLED_SIDE)) for side in band.shape)
    below, beside = np.minimum(rows + 1, band.shape[0] - 1), np.minimum(columns + 1, band.shape[1] - 1)
    return np.stack([band[ys][:, xs].ravel() for ys in (rows, below) for xs in (columns, beside)])


def _limits_of_content(blocks: np.ndarray) -> tuple[float, float]:
    """A hot or dead pixel never fills a block, and a fill value is one number that lies far from all others."""
    lows, highs = blocks.max(axis=0), blocks.min(axis=0)
    low, high = lows.min(initial=np.inf), highs.max(initial=-np.inf)
    next_low, next_high = lows[lows > low].min(initial=np.inf), highs[highs < high].max(initial=-np.inf)
    if (margin := _FAR * (next_high - next_low)) > 0:
        flat = lows[lows == highs]
        low = next_low if low < next_low - margin and low in flat else low
        high = next_high if high > next_high + margin and high in flat else high
    margin = _FAR * (high - low)
    return (low - margin, high + margin) if margin > 0 else (-np.inf, np.inf)


def _range(values: np.ndarray) -> list[float]:
    return np.quantile(values if values.size else np.nan, [_TAIL, 1 - _TAIL], method="nearest").tolist()
