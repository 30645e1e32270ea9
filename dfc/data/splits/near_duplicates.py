"""Which images are almost equal, judged from small thumbnails.

Two images are near-duplicates if their fine detail agrees and neither shows anything that the other lacks. Detail is
the step from each pixel to the next, clipped to a few grey levels: faint texture then counts as much as an outline,
so two sea tiles, or two objects of one shape, differ. Every sum is of small whole numbers, which float32 holds
exactly, so the result does not depend on the machine's linear algebra.
"""

import math
from collections.abc import Iterator

import numpy as np

from dfc.data.pixels.preprocessing import Preprocessing

THUMBNAIL = Preprocessing(24, "squash")

_STEP_LIMIT = 9  # three grey levels, summed over the channels
_LEAST_DETAIL = 400  # the sum of squared steps below which an image is blank, and agreement is chance
_LEAST_AGREEMENT = 0.8  # the cosine between two images' steps
# A few strokes on a clean background, as in a digit, agree by chance far more often, so they must agree closely.
_SPARSE_SHARE, _SPARSE_AGREEMENT = 0.4, 0.95
_TOLERANCE = 20  # grey levels by which a pixel may lie outside the range of the other image's pixels around it
_CHAIN_SHARE, _CHAIN_IMAGES = 0.1, 50  # past both, a group takes only what resembles its own first image
_BLOCK, _PASSES = 1024, 10
_ALL_PAIRS = 4096  # up to this many images, one block of all is cheaper than the passes


def near_duplicate_groups(thumbnails: np.ndarray) -> np.ndarray:
    """For each image, the position of the first image of its group; its own, if it has no near-duplicate.

    `thumbnails` is uint8 [N, 3, 24, 24], each made by `THUMBNAIL`.
    """
    if not len(thumbnails):
        return np.empty(0, dtype=np.int64)
    if thumbnails.dtype != np.uint8 or thumbnails.shape[1:] != (3, THUMBNAIL.size, THUMBNAIL.size):
        raise ValueError(f"Expected what THUMBNAIL makes, stacked, not {thumbnails.dtype} {thumbnails.shape}.")
    groups = _Groups(thumbnails)
    for block in _blocks(groups.steps):
        groups.join_within(block)
    _, firsts, numbers = np.unique(groups.leaders, return_index=True, return_inverse=True)
    return firsts[numbers]


def is_still(thumbnails: np.ndarray) -> bool:
    """Whether most of these images differ by sensor noise alone, with nothing moved."""
    deviations = np.abs(thumbnails - np.median(thumbnails, axis=0)).max(axis=(1, 2, 3))
    return bool(np.median(deviations) <= _TOLERANCE / 2)


class _Groups:
    """Groups that grow by joining. Each is known by its leader, the image that it grew from."""

    def __init__(self, thumbnails: np.ndarray) -> None:
        self.thumbnails = thumbnails
        self.steps = np.concatenate([_steps(chunk) for chunk in _chunks(thumbnails)])
        self.leaders = np.arange(len(thumbnails))
        self._images: dict[int, list[int]] = {}  # by leader, for groups of more than one
        self._longest_chain = max(_CHAIN_IMAGES, _CHAIN_SHARE * len(thumbnails))

    def join_within(self, block: np.ndarray) -> None:
        """In rounds, every image tries its best match outside its group, until a round joins nothing."""
        agreement = _agreement(self.steps[block])
        while True:
            leaders = self.leaders[block]
            agreement[leaders[:, None] == leaders] = 0
            rows = np.flatnonzero(agreement.max(axis=1) >= _LEAST_AGREEMENT)
            matches = agreement[rows].argmax(axis=1)
            agreement[rows, matches] = 0
            pairs = np.column_stack([block[rows], block[matches]])
            confirmed = pairs[_show_the_same(self.thumbnails[pairs[:, 0]], self.thumbnails[pairs[:, 1]])]
            joined = [self._join(one, other) for one, other in confirmed]
            if not any(joined):
                return

    def _join(self, one: int, other: int) -> bool:
        leaders = [int(self.leaders[one]), int(self.leaders[other])]
        if leaders[0] == leaders[1]:
            return False
        smaller, larger = sorted((self._images.get(leader, [leader]) for leader in leaders), key=len)
        if len(smaller) + len(larger) > self._longest_chain and not self._are_alike(*leaders):
            return False
        self.leaders[smaller] = larger[0]
        self._images.pop(smaller[0], None)
        larger.extend(smaller)
        self._images[larger[0]] = larger
        return True

    def _are_alike(self, one: int, other: int) -> bool:
        if _agreement(self.steps[[one, other]])[0, 1] < _LEAST_AGREEMENT:
            return False
        return bool(_show_the_same(self.thumbnails[[one]], self.thumbnails[[other]])[0])


def _steps(thumbnails: np.ndarray) -> np.ndarray:
    grey = thumbnails.sum(axis=1, dtype=np.int16)
    down, across = (np.diff(grey, axis=axis).reshape(len(grey), -1) for axis in (1, 2))
    return np.hstack([down, across]).clip(-_STEP_LIMIT, _STEP_LIMIT).astype(np.int8)


def _agreement(steps: np.ndarray) -> np.ndarray:
    """The cosine of every pair of rows; discounted for a sparse image, and 0 for a blank one."""
    rows = steps.astype(np.float32)
    products = rows @ rows.T
    detail = products.diagonal()
    lengths = np.where(detail < _LEAST_DETAIL, np.inf, np.sqrt(detail))
    is_sparse = np.count_nonzero(steps, axis=1) < _SPARSE_SHARE * steps.shape[1]
    lengths[is_sparse] *= math.sqrt(_SPARSE_AGREEMENT / _LEAST_AGREEMENT)
    products /= lengths[:, None] * lengths
    return products


def _show_the_same(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each pair: a shift explains every difference. It tells apart objects before one fixed background."""
    return _is_covered(ones, others) & _is_covered(others, ones)


def _is_covered(images: np.ndarray, covers: np.ndarray) -> np.ndarray:
    darkest, brightest = (_over_neighbours(extreme, covers).astype(np.int16) for extreme in (np.minimum, np.maximum))
    is_within = (images >= darkest - _TOLERANCE) & (images <= brightest + _TOLERANCE)
    return np.asarray(is_within.all(axis=(1, 2, 3)))


def _over_neighbours(extreme: np.ufunc, images: np.ndarray) -> np.ndarray:
    """The extreme of each 3 × 3 window; many times faster than SciPy's filters on images this small."""
    padded = np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)], mode="edge")
    rows = extreme(extreme(padded[:, :, :-2], padded[:, :, 1:-1]), padded[:, :, 2:])
    return extreme(extreme(rows[..., :-2], rows[..., 1:-1]), rows[..., 2:])


def _blocks(steps: np.ndarray) -> Iterator[np.ndarray]:
    """Positions to compare among themselves. Each pass halves the images along random directions until blocks are
    small; a near-duplicate pair falls on the same side of most cuts, and so shares a block in some pass."""
    everything = np.arange(len(steps))
    if len(steps) <= _ALL_PAIRS:
        yield everything
        return
    cuts = math.ceil(math.log2(len(steps) / _BLOCK))
    random = np.random.RandomState(0)
    for _ in range(_PASSES):
        directions = random.choice([-1, 1], (steps.shape[1], cuts)).astype(np.float32)
        projections = np.concatenate([chunk @ directions for chunk in _chunks(steps)])
        blocks = [everything]
        for along in projections.T:
            ordered = [block[np.argsort(along[block], kind="stable")] for block in blocks]
            blocks = [half for block in ordered for half in np.array_split(block, 2)]
        yield from blocks


def _chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    return (array[start : start + _BLOCK] for start in range(0, len(array), _BLOCK))
