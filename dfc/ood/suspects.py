"""Which images of a labelled set are foreign to it, and which look like another class than their label."""

from typing import NamedTuple

import torch
from torch import Tensor

from dfc.ood import kernel
from dfc.ood.held_out import held_out_outputs
from dfc.ood.neighbours import kth_distances
from dfc.ood.remoteness import (
    FEWEST_OF_A_CLASS,
    FEWEST_SCENES,
    first_rows,
    geometry_of,
    held_out_distances,
    over_typical,
)

DOUBTFUL_MARGIN = 0.25

_FOREIGN_REMOTENESS = 2.3
_NEIGHBOUR = 30  # so that fewer images of one kind of junk cannot vouch for each other
_ORDINARY_SHARE = 0.9  # of each class, which alone set the scale: junk would otherwise vouch for itself
_RIDGE = 0.3  # far more than a guard's, since some of the labels are wrong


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
        return _worst_above(self.margins.where(self.remoteness <= _FOREIGN_REMOTENESS, 0), DOUBTFUL_MARGIN)


def find_suspects(features: Tensor, outputs: Tensor, labels: Tensor, scenes: Tensor) -> Suspects:
    """`features` are a frozen network's richest, and `outputs` its last. `labels` count from 0 with no gap.

    Images that share a number in `scenes` cannot vouch for each other.
    """
    firsts = first_rows(scenes)[0]
    fitted = firsts[kernel.choose_landmarks(labels[firsts], kernel.MOST_LANDMARKS)]
    remoteness = torch.ones(len(labels))
    if len(firsts) >= FEWEST_SCENES:
        to_classes = held_out_distances(features, labels, scenes, _ordinary_among(features, labels, firsts))
        (to_neighbours,) = kth_distances(outputs[fitted], outputs, [min(_NEIGHBOUR, len(fitted) // 4)])
        remoteness = over_typical(to_classes * to_neighbours, labels, firsts).sqrt()
    return Suspects(remoteness, *label_margins(features, labels, scenes, torch.arange(len(labels))))


def label_margins(features: Tensor, labels: Tensor, scenes: Tensor, witnesses: Tensor) -> tuple[Tensor, Tensor]:
    """The `margins` and `likelier` of Suspects, from the rows `witnesses` alone.

    The other images of a scene cannot vouch for a label, since the whole scene may be misfiled, but they can speak
    against it. So each image is judged without its scene, and again with it, and the worse result counts.
    """
    margins, likelier = _margins(features, labels, scenes, witnesses)
    if len(scenes.unique()) == len(scenes):
        return margins, likelier
    singly, other = _margins(features, labels, torch.arange(len(labels)), witnesses)
    return margins.maximum(singly), likelier.where(margins >= singly, other)


def _margins(features: Tensor, labels: Tensor, scenes: Tensor, witnesses: Tensor) -> tuple[Tensor, Tensor]:
    firsts = witnesses[first_rows(scenes[witnesses])[0]]
    if len(firsts) < FEWEST_SCENES or not labels.any():
        return torch.zeros(len(labels)), labels
    fitted = firsts[kernel.choose_landmarks(labels[firsts], kernel.MOST_LANDMARKS)]
    geometry = geometry_of(features, labels, _ordinary_among(features, labels, firsts))
    votes = held_out_outputs(geometry, features, labels, fitted, _RIDGE, first_rows(scenes)[1])
    best_other, likelier = votes.scatter(1, labels[:, None], -1).max(dim=1)
    margins = best_other - votes.gather(1, labels[:, None])[:, 0]
    is_judged = labels[firsts].bincount(minlength=votes.shape[1])[labels] >= FEWEST_OF_A_CLASS
    return margins.where(is_judged, 0), likelier


def _ordinary_among(features: Tensor, labels: Tensor, rows: Tensor) -> Tensor:
    """Those of `rows` that are among the nearest to the centre of all in their class."""
    geometry = geometry_of(features, labels, rows)
    lengths = torch.cat([geometry.standardise(features[chunk]).norm(dim=1) for chunk in rows.split(kernel.CHUNK)])
    is_ordinary = torch.empty(len(rows), dtype=torch.bool)
    for label in labels[rows].unique():
        own = labels[rows] == label
        is_ordinary[own] = lengths[own] <= lengths[own].quantile(_ORDINARY_SHARE)
    return rows[is_ordinary]


def _worst_above(scores: Tensor, level: float) -> Tensor:
    return scores.argsort(descending=True, stable=True)[: int((scores > level).sum())]
