"""Blank frames and masks, told by their pixels. The exported guard uses this too, so it imports no torch."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

_SIDE = 64
_CONTRASTS = (4, 2, 1, 0.5, 0.25)  # grey levels
_COLOURS = (8, 4, 2)
_STRAY_SHARE = 0.002
_MASK_WORDS = ("mask", "ground_truth", "groundtruth", "segmentation")


def measure_pixels(image: Image.Image) -> np.ndarray:
    """An RGB image's contrast and number of colours, from a grid of its pixels."""
    grid = image.resize((_SIDE, _SIDE), Image.Resampling.NEAREST)
    contrast = np.asarray(grid, dtype=np.float32).reshape(-1, 3).std(axis=0).max()
    colours = grid.getcolors(2 * _COLOURS[0])
    return np.array([contrast, np.inf if colours is None else len(colours)], dtype=np.float32)


@dataclass(frozen=True)
class BlankRule:
    """Up to which contrast an image is blank, and up to how many colours it is a mask."""

    contrast: float = 0
    colours: float = 1

    @classmethod
    def fit(cls, measures: np.ndarray, labels: np.ndarray) -> Self:
        """From `measure_pixels` of labelled images. Calm seas and wafer maps keep their limits low, and so pass."""
        names = [name for name in set(labels) if name != "gt" and not any(word in name.lower() for word in _MASK_WORDS)]
        quartiles = [np.quantile(measures[labels == name], 0.75, axis=0, method="higher") for name in names]
        lowest = np.min(quartiles, axis=0) if names else (0, 0)
        return cls(_limit(measures[:, 0], _CONTRASTS, lowest[0], 0), _limit(measures[:, 1], _COLOURS, lowest[1], 1))

    def reason(self, measures: np.ndarray) -> str | None:
        """Why an image with these measures is never learnt and is always an alarm, if that is so."""
        contrast, colours = measures
        if contrast <= self.contrast:
            return "it is blank"
        return f"it has only {colours:.0f} colours, like a mask" if colours <= self.colours else None


def _limit(values: np.ndarray, candidates: tuple[float, ...], lowest_class: float, default: float) -> float:
    """The highest candidate that a clear gap sets apart from the ordinary images of every class."""
    for limit in candidates:
        if 2 * limit < lowest_class and ((limit < values) & (values <= 2 * limit)).mean() <= _STRAY_SHARE:
            return limit
    return default
