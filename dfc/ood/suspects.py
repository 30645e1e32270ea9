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

OTHER_DOMAIN = 3.0  # times a typical squared distance to the nearest class; other domains nearly always lie past it

_FOREIGN_REMOTENESS, _DOUBTFUL_REMOTENESS = 2.3, 1.5
_WELL_KNOWN_CLASS = 30  # scenes
_UNEXPLAINED = 0.8  # of that level, since junk explains a little of other junk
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
    firsts, scene_of = _first_rows(scenes)
    ordinary = firsts[_are_ordinary(features, labels, firsts)]
    fitted = firsts[kernel.choose_landmarks(labels[firsts], kernel.MOST_LANDMARKS)]

    to_classes = _held_out_distances(features, labels, scenes, ordinary)
    (to_neighbours,) = kth_distances(outputs[fitted], outputs, [min(_NEIGHBOUR, len(fitted) // 4)])
    remoteness = _over_typical(to_classes * to_neighbours, labels, firsts).sqrt()

    votes = held_out_outputs(_fitted(features, labels, ordinary), features, labels, fitted, _RIDGE, scene_of)
    best_other, likelier = votes.scatter(1, labels[:, None], -1).max(dim=1)
    margins = best_other - votes.gather(1, labels[:, None])[:, 0]
    is_judged = labels[firsts].bincount(minlength=votes.shape[1])[labels] >= FEWEST_OF_A_CLASS
    return Suspects(remoteness, margins.where(is_judged & (votes.shape[1] > 1), 0), likelier)


def clearly_foreign(features: Tensor, labels: Tensor, scenes: Tensor, suspects: Suspects) -> Tensor:
    """[N] which suspects are as remote as another domain, and are not explained by other images either.

    A rare but real look, such as another stain, is far from the ordinary images too, but its images explain each other.
    """
    firsts = _first_rows(scenes)[0]

    def remoteness(learnt: Tensor) -> Tensor:
        return _over_typical(_held_out_distances(features, labels, scenes, learnt), labels, firsts)

    # A few scenes show only some of a class's looks, so beside them an image must be plainly foreign.
    class_sizes = labels[firsts].bincount(minlength=int(labels.max()) + 1)[labels]
    least = torch.where(class_sizes >= _WELL_KNOWN_CLASS, _DOUBTFUL_REMOTENESS, _FOREIGN_REMOTENESS)
    is_foreign = (class_sizes >= FEWEST_OF_A_CLASS) & (suspects.remoteness > least)
    if not is_foreign.any():
        return is_foreign
    from_all = remoteness(firsts)
    # Distances vary widely in few dimensions. The upper quartile shows by how much, whatever the junk.
    level = max(OTHER_DOMAIN, from_all[firsts].quantile(0.75).item() ** 4)
    is_foreign &= from_all > _UNEXPLAINED * level
    return is_foreign & (remoteness(firsts[~is_foreign[firsts]]) > level)


def _first_rows(scenes: Tensor) -> tuple[Tensor, Tensor]:
    """The first row of each scene, and each image's place among those."""
    _, scene_of = scenes.unique(return_inverse=True)
    firsts = torch.full((int(scene_of.max()) + 1,), len(scenes))
    return firsts.scatter_reduce_(0, scene_of, torch.arange(len(scenes)), "amin"), scene_of


def _held_out_distances(features: Tensor, labels: Tensor, scenes: Tensor, learnt: Tensor) -> Tensor:
    """[N] to the nearest class of the rows `learnt`. Each half judges the other: a learnt image lies too near."""
    firsts, scene_of = _first_rows(scenes)
    half = torch.zeros_like(firsts)
    half[labels[firsts].argsort(stable=True)] = torch.arange(len(firsts)) % 2
    distances = features.new_empty(len(labels))
    for own in (0, 1):
        rows = torch.nonzero(half[scene_of] == own)[:, 0]
        geometry = _fitted(features, labels, learnt[half[scene_of[learnt]] != own])
        chunks = rows.split(kernel.CHUNK)
        distances[rows] = torch.cat([geometry(features[chunk]).to_classes.amin(dim=1) for chunk in chunks])
    return distances


def _over_typical(values: Tensor, labels: Tensor, firsts: Tensor) -> Tensor:
    """In multiples of the median, or of the class's own if that is higher: a varied class is not foreign as a whole."""
    typical = values[firsts].median().clamp(min=1e-12).repeat(int(labels.max()) + 1)
    for label in torch.nonzero(labels[firsts].bincount() >= FEWEST_OF_A_CLASS)[:, 0]:
        typical[label] = typical[label].maximum(values[firsts[labels[firsts] == label]].median())
    return values / typical[labels]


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


def _worst_above(scores: Tensor, level: float) -> Tensor:
    return scores.argsort(descending=True, stable=True)[: int((scores > level).sum())]
