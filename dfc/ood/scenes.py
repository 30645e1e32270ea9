"""Which images show one subject, judged from a frozen network's features: exposures, frames and augmented copies.

The leading directions of the features hold light and class. Damping them leaves what is particular to an image. Two
images are then related if they are nearer than independent ones come by chance. Among independent points that fill d
dimensions, k · (distance / distance to the k-th neighbour)^d are expected within a distance, which is the measure here.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor
from torch.nn import functional

from dfc.ood import kernel
from dfc.ood.geometry import leading_directions, spread_of
from dfc.ood.matmul import product
from dfc.ood.precision import full_precision

_FEWEST_IMAGES = 10
_CANDIDATES = 8  # neighbours that an image may be linked to
_SAMPLE, _RANK = 1000, 20  # an image's spacing is its distance to the 20th nearest of a sample: 2% of a large set
_MOST_WHITENED = 2048
_CELL, _PROBES = 512, 8
_ALIGNMENT_STEPS = 3
# Expected numbers of chance neighbours. The first marks near-copies, and links are made up to the second. The third
# tells whether a class is full of repeats, and in such a class links are made up to the fourth.
_NEAR_COPY, _CERTAIN, _LIKELY, _POSSIBLE = 1e-5, 0.003, 0.1, 0.7
# The likely links leave less than this share of the scenes in a set that is full of repeats, and in a single class.
_REPEATS_IN_SET, _REPEATS_IN_CLASS = 0.78, 0.6
# In a whole set, this share of the most unusual quarter must have a likely link too. Look-alikes are typical images.
_REPEATS_AMONG_UNUSUAL = 0.55
_STRAY_LINKS = 0.05  # a share of the images
_MOST_DIMENSIONS = 50  # noise fills hundreds, where any small difference in distance would count as a link
_FEWEST_OF_A_CLASS = 50  # below which a class goes with the whole set


class _Links(NamedTuple):
    """Candidate pairs, the least likely by chance first."""

    ends: np.ndarray  # [L, 2] rows
    chance: np.ndarray  # [L] how many independent images would be expected as near
    most_images: int  # of a scene that uncertain links may form, since they chain
    is_unusual: np.ndarray  # [N] among the quarter of the images that lie farthest from their mean


def find_scenes(features: Tensor, classes: np.ndarray, linked: np.ndarray, *, generous: bool = False) -> np.ndarray:
    """Group related images, in time and memory that grow linearly with their number.

    Args:
        features: [N, D] from a network that was not trained on these images.
        classes: [N] equal for the images of one class, or of one unlabelled batch.
        linked: [N] equal for images that are already known to belong together.
        generous: Make the likely links too, in a set that has only some repeats. A few are then made by chance.

    Returns:
        [N] for each image, the row of the first image of its scene.
    """
    classes, linked = (np.unique(column, return_inverse=True)[1] for column in (classes, linked))
    if len(features) < _FEWEST_IMAGES:
        return _first_rows(linked)
    links = _candidate_links(features.float().cpu(), classes)
    has_repeats = _are_full_of_repeats(linked, links, classes)
    limits = np.where(has_repeats[links.ends].all(axis=1), _POSSIBLE, _LIKELY if generous else _CERTAIN)
    return _join(linked, links, links.chance < limits)


def subjects_among(features: Tensor) -> np.ndarray | None:
    """[N] scenes within a set that looks like one, if nearly every image is far nearer to a few than to the rest.

    The frames of one subject are all about equally near, and so are single images of subjects that look alike. No
    distance tells those two apart, so both give None.
    """
    if len(features) <= _RANK:
        return None
    links = _candidate_links(features.float().cpu(), np.zeros(len(features), dtype=int))
    scenes = _join(np.arange(len(features)), links, links.chance < _CERTAIN)
    is_alone = np.bincount(scenes)[scenes] == 1
    return scenes if is_alone.mean() <= _STRAY_LINKS else None


def related_to(features: Tensor, known: Tensor, known_classes: np.ndarray) -> np.ndarray:
    """[N] whether each image shows the subject of a `known` one, as it was or after a change common to these images."""
    if len(features) + len(known) < _FEWEST_IMAGES or not len(known):
        return np.zeros(len(features), dtype=bool)
    features, known = features.float().cpu(), known.float().cpu()
    classes = np.unique(known_classes, return_inverse=True)[1]
    as_given = _linked_to(features, known, classes)
    if len(features) < _FEWEST_IMAGES:
        return as_given
    return as_given | _linked_to(features - _common_step(features, known, classes), known, classes)


def one_of_each(scenes: np.ndarray) -> np.ndarray:
    """Sorted rows: one image of each scene, as if drawn at random. The images of a scene are one draw, not many."""
    shuffled = np.random.RandomState(0).permutation(len(scenes))
    return np.sort(shuffled[np.unique(scenes[shuffled], return_index=True)[1]])


def _linked_to(features: Tensor, known: Tensor, known_classes: np.ndarray) -> np.ndarray:
    """A few links are put down to chance."""
    classes = np.concatenate([np.zeros(len(features), dtype=int), 1 + known_classes])
    links = _candidate_links(torch.cat([features, known]), classes)
    ends = np.sort(links.ends, axis=1)
    is_across = (ends[:, 0] < len(features)) & (ends[:, 1] >= len(features))
    chance = np.full(len(features), np.inf)
    np.minimum.at(chance, ends[is_across, 0], links.chance[is_across])
    is_related = chance < (_POSSIBLE if (chance < _LIKELY).mean() > 1 - _REPEATS_IN_CLASS else _CERTAIN)
    return is_related & (is_related.mean() > _STRAY_LINKS)


@full_precision(torch.device("cpu"))
def _common_step(features: Tensor, known: Tensor, known_classes: np.ndarray) -> Tensor:
    """[D] the mean offset from the nearest class's mean, found by assigning and moving in turn.

    Offsets from single known images would move a few new subjects right onto those.
    """
    labels, spread = torch.from_numpy(known_classes), spread_of(known)
    sums = known.new_zeros(int(labels.max()) + 1, known.shape[1]).index_add_(0, labels, known)
    centre = known.mean(dim=0)
    means = (sums / labels.bincount()[:, None] - centre) / spread
    points = (features[_sample(len(features), _SAMPLE)] - centre) / spread
    step = points.mean(dim=0)  # which also holds any difference in the mix of classes
    for _ in range(_ALIGNMENT_STEPS):
        nearest = kernel.distances_between(points - step, means).argmin(dim=1)
        step = (points - means[nearest]).mean(dim=0)
    return step * spread


@full_precision(torch.device("cpu"))
def _candidate_links(features: Tensor, classes: np.ndarray) -> _Links:
    points, cells, remoteness = _points_and_cells(features)
    spacings, rank, dimensions = _spacings(points)
    for label in np.flatnonzero(np.bincount(classes) < 4 * rank):  # or a small, compact class would be one scene
        rows = torch.from_numpy(np.flatnonzero(classes == label))
        if len(rows) > 2:
            within = _distances(points, rows, rows[_sample(len(rows), 100)]).median(dim=1).values
            spacings[rows] = spacings[rows].minimum(within)
    distances, neighbours = _neighbours(points, cells)
    ratios = distances / spacings[:, None].minimum(spacings[neighbours])
    chance = (rank * ratios.double() ** (dimensions / 2)).flatten().numpy()  # these distances are squares
    ends = np.column_stack([np.arange(len(points)).repeat(_CANDIDATES), neighbours.flatten().numpy()])
    order = np.argsort(chance, kind="stable")
    is_unusual = (remoteness >= remoteness.quantile(0.75)).numpy()
    return _Links(ends[order], chance[order], max(_RANK, round(rank)), is_unusual)


def _points_and_cells(features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Unit-length points with the leading directions damped, their nearest cells, and their distances from the mean."""
    sample = features[_sample(len(features), _MOST_WHITENED)]
    centre, spread = sample.mean(dim=0), sample.std(dim=0)
    spread = spread.clamp(min=0.1 * spread.mean().item()).where(spread > 0, 1)
    variances, directions = leading_directions((sample - centre) / spread)
    floor = variances[len(variances) // 4].clamp(min=1e-3 * variances[0].item() + 1e-12)
    removed = 1 - ((variances[-1] + floor) / (variances + floor)).sqrt()
    points, leading = torch.empty_like(features), features.new_empty(len(features), len(variances))
    remoteness = features.new_empty(len(features))
    for rows in torch.arange(len(features)).split(kernel.CHUNK):
        standard = (features[rows] - centre) / spread
        leading[rows], remoteness[rows] = product(standard, directions), standard.norm(dim=1)
        points[rows] = functional.normalize(standard - product(leading[rows] * removed, directions.T))
    return points, _nearest_cells(functional.normalize(leading * (1 - removed))), remoteness


def _nearest_cells(points: Tensor) -> Tensor:
    """[N, probes], nearest first, after a few steps of k-means. A small set is one cell, and is searched exactly."""
    if len(points) <= _CELL * _PROBES:
        return torch.zeros(len(points), 1, dtype=torch.long)
    centres = points[_sample(len(points), math.ceil(len(points) / _CELL))]
    for _ in range(5):
        centres = functional.normalize(centres.index_add(0, (points @ centres.T).argmax(dim=1), points))
    return (points @ centres.T).topk(_PROBES).indices


def _spacings(points: Tensor) -> tuple[Tensor, float, float]:
    """Each point's spacing, the rank among all points that it stands for, and the dimensions that they fill."""
    sample = _sample(len(points), _SAMPLE)
    rank = min(_RANK, (len(sample) - 1) // 2)
    chunks = (_distances(points, rows, sample) for rows in torch.arange(len(points)).split(kernel.CHUNK))
    ring = torch.cat([chunk.topk(2 * rank, largest=False).values[:, rank - 1 :] for chunk in chunks])
    steps = ring.log().diff(dim=1)  # of the squared distance, while the neighbours double
    whole, largest = steps.sum(dim=1), steps.amax(dim=1)
    # One step that makes most of the growth is the edge of a small class, and says nothing of the space.
    growth = whole.where(largest < whole / 2, whole - largest).median().item()
    dimensions = 2 * math.log(2) / max(growth, 2 * math.log(2) / _MOST_DIMENSIONS)
    return ring[:, 0].clone(), rank * len(points) / len(sample), dimensions


def _neighbours(points: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    """Distances and rows, each [N, candidates]."""
    distances = points.new_full((len(points), _CANDIDATES), torch.inf)
    neighbours = torch.zeros_like(distances, dtype=torch.long)
    for cell in cells[:, 0].unique():
        others = torch.nonzero((cells == cell).any(dim=1))[:, 0]
        for rows in torch.nonzero(cells[:, 0] == cell)[:, 0].split(kernel.CHUNK):
            count = min(_CANDIDATES, len(others))
            distances[rows, :count], places = _distances(points, rows, others).topk(count, largest=False)
            neighbours[rows, :count] = others[places]
    return distances, neighbours


def _distances(points: Tensor, rows: Tensor, others: Tensor) -> Tensor:
    """Cosine distances, no less than float32's rounding, and infinite from an image to itself."""
    distances = (1 - product(points[rows], points[others].T)).clamp_(min=1e-6)
    return distances.masked_fill_(rows[:, None] == others, torch.inf)


def _are_full_of_repeats(linked: np.ndarray, links: _Links, classes: np.ndarray) -> np.ndarray:
    """[N] whether each image's class is, or the whole set, by the scenes without and with the likely links."""
    before, after = (_join(linked, links, links.chance < limit) for limit in (_NEAR_COPY, _LIKELY))
    many, fewer = (np.bincount(classes, scenes == np.arange(len(scenes))) for scenes in (before, after))
    by_class = (fewer < _REPEATS_IN_CLASS * many) & (many >= _FEWEST_OF_A_CLASS)
    has_link = np.isin(np.arange(len(linked)), links.ends[links.chance < _LIKELY, 0])
    are_unusual_repeated = has_link[links.is_unusual].mean() >= _REPEATS_AMONG_UNUSUAL
    return by_class[classes] | (are_unusual_repeated and fewer.sum() < _REPEATS_IN_SET * many.sum())


def _join(linked: np.ndarray, links: _Links, is_made: np.ndarray) -> np.ndarray:
    scenes = DisjointSet(range(len(linked)))
    for row, first in enumerate(_first_rows(linked).tolist()):
        scenes.merge(row, first)
    for (one, other), chance in zip(links.ends[is_made].tolist(), links.chance[is_made], strict=True):
        most = links.most_images * (3 if chance < _CERTAIN else 1)
        if chance < _NEAR_COPY or scenes.subset_size(one) + scenes.subset_size(other) <= most:
            scenes.merge(one, other)
    return _first_rows(np.array([scenes[row] for row in range(len(linked))]))


def _first_rows(keys: np.ndarray) -> np.ndarray:
    _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
    return firsts[numbers]


def _sample(count: int, most: int) -> Tensor:
    return kernel.choose_landmarks(torch.zeros(count), most)
