"""Which images of a labelled set are foreign to it, and which look like another class than their label."""

from typing import NamedTuple

import torch
from torch import Tensor

from dfc.ood import kernel
from dfc.ood.geometry import Geometry
from dfc.ood.held_out import held_out_outputs
from dfc.ood.neighbours import kth_distances

FEWEST_IMAGES = 20
FEWEST_OF_A_CLASS = 5  # below which the others of its class say too little about an image's label

_FOREIGN_REMOTENESS = 2.3
_NEIGHBOUR = 30  # so that fewer images of one kind of junk cannot vouch for each other
_DOUBTFUL_MARGIN = 0.25
_RIDGE = 0.3  # far more than a guard's, since some of the labels are wrong
_ORDINARY_SHARE = 0.9  # of each class, which alone set the scale: junk would otherwise vouch for itself
_MOST_MEASURED = 1024  # images that a geometry is fitted on


class Suspects(NamedTuple):
    """Each tensor has one entry for each image."""

    remoteness: Tensor  # from the nearest class and from its neighbours, in multiples of a typical image's
    margins: Tensor  # by how much another class's output beats the label's: about 1 at most, and below 0 if none does
    likelier: Tensor  # that other class

    @property
    def foreign(self) -> Tensor:
        """Rows, worst first."""
        return _worst_above(self.remoteness, _FOREIGN_REMOTENESS)

    @property
    def mislabelled(self) -> Tensor:
        """Rows, worst first. A foreign image has no right label, and is not among them."""
        return _worst_above(self.margins.where(self.remoteness <= _FOREIGN_REMOTENESS, 0), _DOUBTFUL_MARGIN)


def find_suspects(features: Tensor, outputs: Tensor, labels: Tensor, scenes: Tensor) -> Suspects:
    """`features` are a frozen network's richest, and `outputs` its last. `labels` count from 0 with no gap.

    Images that share a number in `scenes` cannot vouch for each other.
    """
    _, scene_of = scenes.unique(return_inverse=True)
    firsts = torch.full((int(scene_of.max()) + 1,), len(labels))
    firsts.scatter_reduce_(0, scene_of, torch.arange(len(labels)), "amin")
    ordinary = firsts[_are_ordinary(features, labels, firsts)]
    fitted = firsts[kernel.choose_landmarks(labels[firsts], kernel.MOST_LANDMARKS)]

    to_classes = features.new_empty(len(labels))
    half = torch.zeros_like(firsts)
    half[labels[firsts].argsort(stable=True)] = torch.arange(len(firsts)) % 2
    for own in (0, 1):  # an image that helped to fit a geometry lies too near in it
        rows = torch.nonzero(half[scene_of] == own)[:, 0]
        other_half = _fitted(features, labels, ordinary[half[scene_of[ordinary]] != own])
        to_classes[rows] = _to_nearest_class(other_half, features, rows)
    (to_neighbours,) = kth_distances(outputs[fitted], outputs, [min(_NEIGHBOUR, len(fitted) // 4)])
    product = to_classes * to_neighbours
    remoteness = (product / _typical(product[firsts], labels[firsts], int(labels.max()) + 1)[labels]).sqrt()

    votes = held_out_outputs(_fitted(features, labels, ordinary), features, labels, fitted, _RIDGE)[firsts[scene_of]]
    best_other, likelier = votes.scatter(1, labels[:, None], -1).max(dim=1)
    margins = best_other - votes.gather(1, labels[:, None])[:, 0]
    is_judged = labels[firsts].bincount(minlength=votes.shape[1])[labels] >= FEWEST_OF_A_CLASS
    return Suspects(remoteness, margins.where(is_judged & (votes.shape[1] > 1), 0), likelier)


def _typical(values: Tensor, labels: Tensor, classes: int) -> Tensor:
    """[classes] the median of all, or a class's own if that is higher: a varied class is not foreign as a whole."""
    typical = values.median().clamp(min=1e-12).repeat(classes)
    for label in torch.nonzero(labels.bincount() >= FEWEST_OF_A_CLASS)[:, 0]:
        typical[label] = typical[label].maximum(values[labels == label].median())
    return typical


def _are_ordinary(features: Tensor, labels: Tensor, rows: Tensor) -> Tensor:
    """Of `rows`, those among the nearest to the centre of all in their class."""
    geometry = _fitted(features, labels, rows)
    lengths = torch.cat([geometry.standardise(features[chunk]).norm(dim=1) for chunk in rows.split(kernel.CHUNK)])
    is_ordinary = torch.empty(len(rows), dtype=torch.bool)
    for label in labels[rows].unique():
        own = labels[rows] == label
        is_ordinary[own] = lengths[own] <= lengths[own].quantile(_ORDINARY_SHARE)
    return is_ordinary


def _fitted(features: Tensor, labels: Tensor, rows: Tensor) -> Geometry:
    rows = rows[kernel.choose_landmarks(labels[rows], _MOST_MEASURED)]
    geometry = Geometry()
    geometry.fit(features[rows], labels[rows].unique(return_inverse=True)[1], torch.arange(len(rows)))
    return geometry


def _to_nearest_class(geometry: Geometry, features: Tensor, rows: Tensor) -> Tensor:
    return torch.cat([geometry(features[chunk]).to_classes.amin(dim=1) for chunk in rows.split(kernel.CHUNK)])


def _worst_above(scores: Tensor, level: float) -> Tensor:
    return scores.argsort(descending=True, stable=True)[: int((scores > level).sum())]
