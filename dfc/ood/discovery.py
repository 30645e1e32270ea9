"""Judging a batch together, where images of one new class give each other away, and grouping what is found."""

import torch
from scipy.cluster import hierarchy
from torch import Tensor

from dfc.ood import kernel
from dfc.ood.geometry import Geometry
from dfc.ood.held_out import outputs_without_neighbours
from dfc.ood.matmul import product

NO_GROUP = 0

_RIDGE = 1.0
_LEFT_OUT = 4  # an image and its nearest, which may show its subject although the search for scenes has missed that
_WEIGHT_ALONE = 0.3  # an image with no like in its batch gets no output for the pool, however strange it is
_MOST_KNOWN, _MOST_CLUSTERED = 2048, 2048
_SMALLEST_GROUP = 5
_GROUP_WIDTH = 0.4  # on the way from the mean distance within a known class to that between two


def batch_scores(geometry: Geometry, known: Tensor, labels: Tensor, pool: Tensor, alone: Tensor) -> Tensor:
    """[len(pool)], after AdaDetect (Marandon et al., arXiv 2208.06685).

    The `pool`, of calibration images and a batch, gets a label of its own beside the `known` images' classes. An
    image's score is its held-out output for the pool less its best class's, plus some of its score `alone`. Nothing
    here tells the pool's two sides apart, so ranks among the calibration images' scores are valid p-values.
    """
    rows = kernel.choose_landmarks(labels, _MOST_KNOWN)
    classes, labels = labels[rows].unique(return_inverse=True)
    # No more than the known ones, or the pool's label would win everywhere.
    drawn = torch.randperm(len(pool), generator=torch.Generator().manual_seed(0))[: len(rows)]
    outputs = outputs_without_neighbours(
        geometry,
        torch.cat([known[rows], pool]),
        torch.cat([labels, torch.full((len(pool),), len(classes))]),
        torch.cat([torch.arange(len(rows)), len(rows) + drawn]),
        _RIDGE,
        _LEFT_OUT,
    )
    best, likeliest = outputs[:, :-1].max(dim=1)
    scores = outputs[:, -1] - best
    # A batch that is rich in one known class raises that class's scores, and its known images' just as much.
    usual = torch.stack([scores[: len(rows)][labels == label].median() for label in range(len(classes))])
    of_known, of_pool = (scores - usual[likeliest]).split([len(rows), len(pool)])
    return of_pool / of_known.std(correction=0).clamp(min=1e-6) + _WEIGHT_ALONE * alone


def candidate_groups(known: Tensor, labels: Tensor, found: Tensor) -> Tensor:
    """[len(found)] from 1, the largest group first, or NO_GROUP. Both sets are unit-length points.

    Images are joined while a group is little wider than a known class (average linkage).
    """
    if len(found) < _SMALLEST_GROUP:
        return torch.full((len(found),), NO_GROUP)
    width = _widest_group(known, labels)
    rows = kernel.choose_landmarks(torch.zeros(len(found)), _MOST_CLUSTERED)
    distances = kernel.distances_between(found[rows], found[rows])
    tree = hierarchy.linkage(distances[tuple(torch.triu_indices(len(rows), len(rows), 1))].numpy(), "average")
    clusters = torch.empty(len(found), dtype=torch.long)
    clusters[rows] = torch.from_numpy(hierarchy.fcluster(tree, width, "distance")).long()
    for others in kernel.other_rows(len(found), rows):
        clusters[others] = clusters[rows[product(found[others], found[rows].T).argmax(dim=1)]]
    sizes = clusters.bincount()
    numbers = 1 + sizes.argsort(descending=True, stable=True).argsort()
    return numbers.where(sizes >= _SMALLEST_GROUP, NO_GROUP)[clusters]


def _widest_group(known: Tensor, labels: Tensor) -> float:
    rows = kernel.choose_landmarks(labels, _MOST_KNOWN)
    distances, same_class = kernel.distances_between(known[rows], known[rows]), labels[rows, None] == labels[rows]
    between = distances[~same_class].mean()
    within = distances[same_class.fill_diagonal_(False)].mean()
    if between.isnan() or within.isnan():  # one class is centred on itself, and shows no width: take 60 degrees
        return 1.0
    return (within + _GROUP_WIDTH * (between - within)).item()
