"""The demo's images, which need no download: a Fashion-MNIST sample, and what scikit-learn ships."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from dfc.data.collection import Collection
from dfc.data.images import ArrayImages, texts
from dfc.data.readers.layouts import FASHION_CLASSES

SAMPLE_FILE = Path(__file__).parents[1] / "sample" / "fashion.npz"
_TILE = 40


def read_sample() -> Collection:
    """The Fashion-MNIST images that ship with the package."""
    with np.load(SAMPLE_FILE) as sample:
        return Collection(ArrayImages.of(sample["images"]), texts(FASHION_CLASSES)[sample["labels"]])


def _digits() -> np.ndarray:
    from sklearn.datasets import load_digits

    # Each value counts the ink in a 4 × 4 block of a 32 × 32 bitmap, so this is the size that they were drawn at.
    return np.rint(load_digits().images * (255 / 16)).astype(np.uint8).repeat(4, axis=1).repeat(4, axis=2)


def _tiles(photograph: str) -> np.ndarray:
    from sklearn.datasets import load_sample_image

    windows = np.lib.stride_tricks.sliding_window_view(load_sample_image(photograph), (_TILE, _TILE, 3))
    return windows[::_TILE, ::_TILE].reshape(-1, _TILE, _TILE, 3)


OOD_SETS: dict[str, Callable[[], np.ndarray]] = {
    "sklearn_digits": _digits,
    "sklearn_china": lambda: _tiles("china.jpg"),
    "sklearn_flower": lambda: _tiles("flower.jpg"),
}
