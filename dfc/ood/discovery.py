"""Judging a batch together, where images of one new class give each other away, and grouping what is found."""

import torch
from scipy.cluster import hierarchy
from torch import Tensor

from dfc.ood import kernel
from dfc.ood.conformal import p_values
from dfc.ood.geometry import Geometry
from dfc.ood.held_out import held_out_outputs

NO_GROUP = 0

_RIDGE = 1.0
_MOST_KNOWN, _MOST_POOLED, _MOST_CLUSTERED = 2048, 2048, 2048
_SMALLEST_GROUP = 5
_GROUP_WIDTH = 0.4  # on the way from the mean distance within a known class to that between two


def batch_p_values(geometry: Geometry, known: Tensor, labels: Tensor, calibration: Tensor, batch: Tensor) -> Tensor:
    """[len(batch)], after AdaDetect (Marandon et al., arXiv 2208.06685).

    The calibration images and the batch are pooled under a label of their own, beside the `known` images' classes. An
    image's score is its held-out output for the pool, less its best class's. Nothing here tells the pool's two sides
    apart, so ranks among the calibration scores are valid p-values.
    """
    rows = kernel.choose_landmarks(labels, _MOST_KNOWN)
    classes, labels = labels[rows].unique(return_inverse=True)
    pooled = len(calibration) + len(batch)
    drawn = torch.randperm(pooled, generator=torch.Generator().manual_seed(0))[:_MOST_POOLED]
    outputs = held_out_outputs(
        geometry,
        torch.cat([known[rows], calibration, batch]),
        torch.cat([labels, torch.full((pooled,), len(classes))]),
        torch.cat([torch.arange(len(rows)), len(rows) + drawn]),
        _RIDGE,
    )
    best, likeliest = outputs[:, :-1].max(dim=1)
    scores = outputs[:, -1] - best
    # A batch that is rich in one known class raises that class's scores, and its known images' just as much.
    usual = torch.stack([scores[: len(rows)][labels == label].median() for label in range(len(classes))])
    _, calibration_scores, batch_scores = (scores - usual[likeliest]).split([len(rows), len(calibration), len(batch)])
    return p_values(calibration_scores, batch_scores)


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
        clusters[others] = clusters[rows[(found[others] @ found[rows].T).argmax(dim=1)]]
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
