"""How far images lie from the classes of a set, in multiples of a typical squared distance, and which are junk."""

from typing import NamedTuple

import torch
from scipy import stats
from torch import Tensor

from dfc.ood import kernel
from dfc.ood.geometry import Geometry

FEWEST_SCENES = 20  # below which nothing is typical
FEWEST_OF_A_CLASS = 5  # scenes, below which they say too little about each other
OTHER_DOMAIN = 3.0  # other domains nearly always lie past this, and hardly any images of known classes do
FARTHEST_CLASS = 8.0  # very distinct classes and rare looks of one domain can lie as far as this

_EXPLAINED = OTHER_DOMAIN**0.5  # the inner half of the way there, as for a gap
_CORE_SHARE = 0.6  # junk is sought from these
_LOOK_SHARE, _PLAINLY_COMMON = 1 / 6, 1 / 5  # too many for an accident: if they vary as others do, and in any case
_MOST_IN_GAP = 0.25  # for each image beyond it
_SIGNIFICANCE = 0.01
_MOST_MEASURED = 1024  # images that a geometry is fitted on


class Foreign(NamedTuple):
    """Each tensor has one entry for each image."""

    remoteness: Tensor  # in multiples of a typical image's squared distance
    is_foreign: Tensor  # as remote as another domain, which the end of a heavy tail is too
    is_junk: Tensor  # foreign, and beyond a gap

    @classmethod
    def of(cls, remoteness: Tensor) -> "Foreign":
        """By remoteness alone."""
        return cls(remoteness, remoteness > OTHER_DOMAIN, _beyond_a_gap(remoteness))

    def sparing(self, is_spared: Tensor) -> "Foreign":
        """With those images neither foreign nor junk."""
        return self._replace(is_foreign=self.is_foreign & ~is_spared, is_junk=self.is_junk & ~is_spared)

    def sparing_nearest(self, labels: Tensor, scenes: Tensor, rows: Tensor) -> "Foreign":
        """Spares the least remote scene of `rows` in each class, since a tiny class may be foreign throughout."""
        nearest_first = rows[self.remoteness[rows].argsort(stable=True)]
        nearest = nearest_first[first_rows(labels[nearest_first])[0]]
        pairs = scenes * (labels.max() + 1) + labels
        return self.sparing(torch.isin(pairs, pairs[nearest[self.is_foreign[nearest]]]))


def find_foreign(features: Tensor, labels: Tensor, scenes: Tensor, witnesses: Tensor) -> Foreign:
    """Judged from the rows `witnesses` alone. `labels` count from 0 with no gap.

    Junk would vouch for itself, so images are judged from the core of the set. Those that are foreign to it may still
    be another look of the source, such as night frames or another stain, whose images explain each other as well as
    ordinary ones do. They count as that if they are common, or no farther away than a class can be. So do images that
    show their classes, however they vary, since the labels of junk are arbitrary.
    """
    firsts = witnesses[first_rows(scenes[witnesses])[0]]
    if len(firsts) < FEWEST_SCENES:
        return Foreign.of(torch.ones(len(labels)))

    def judged_by(rows: Tensor) -> Tensor:
        return over_typical(held_out_distances(features, labels, scenes, rows), labels, firsts)

    # The core has lost the tails of the classes, which one more round takes back.
    from_core = judged_by(core_of(features, labels, firsts))
    remoteness = judged_by(firsts[from_core[firsts] <= OTHER_DOMAIN])
    found = Foreign.of(remoteness)
    if not found.is_foreign[firsts].any():
        return found
    from_all, foreign = judged_by(firsts), firsts[found.is_foreign[firsts]]
    if _show_their_classes(features, labels, foreign, firsts[~found.is_foreign[firsts]]):
        return Foreign.of(from_all / from_all[foreign].median().clamp(min=1).where(found.is_foreign, 1))
    if len(foreign := witnesses[found.is_foreign[witnesses]]) >= _LOOK_SHARE * len(witnesses):
        # Image by image, since a small look that lies far from all else passes for a few scenes.
        singly = held_out_distances(features, labels, torch.arange(len(labels)), witnesses)
        singly = over_typical(singly, labels, witnesses)
        least = 0 if len(foreign) >= _PLAINLY_COMMON * len(witnesses) else 1 / _EXPLAINED  # a dead camera's hardly vary
        if least <= singly[foreign].median() <= _EXPLAINED:
            return Foreign.of(singly)
    return found.sparing((remoteness <= FARTHEST_CLASS) & (from_all <= _EXPLAINED))  # a rare look


def _show_their_classes(features: Tensor, labels: Tensor, foreign: Tensor, ordinary: Tensor) -> bool:
    """Whether the ordinary images predict most labels of the foreign ones, once the step between the two is removed."""
    classes = labels[ordinary].unique()
    foreign = foreign[torch.isin(labels[foreign], classes)]
    if len(labels[foreign].unique()) < 2:
        return False
    geometry = geometry_of(features, labels, ordinary)
    step = features[foreign].mean(dim=0) - features[ordinary].mean(dim=0)
    right = int((classes[geometry(features[foreign] - step).to_classes.argmin(dim=1)] == labels[foreign]).sum())
    chance = labels[foreign].bincount().max().item() / len(foreign)
    return right / len(foreign) >= (1 + chance) / 2 and stats.binom.sf(right - 1, len(foreign), chance) < _SIGNIFICANCE


def _beyond_a_gap(remoteness: Tensor) -> Tensor:
    """[N] which images are foreign, and have almost no other images in the outer half of the way to them.

    Half is on a logarithmic scale, which makes it the stretch from √r to r. A heavy tail thins out steadily, so it has
    more images in that stretch than beyond it.
    """
    ordered = remoteness.double().sort().values
    cuts = ordered[ordered > OTHER_DOMAIN]
    nearer = torch.searchsorted(ordered, cuts)
    in_gap = nearer - torch.searchsorted(ordered, cuts.sqrt())
    clearness = _MOST_IN_GAP * (len(ordered) - nearer) - in_gap
    if not (clearness >= 0).any():
        return torch.zeros_like(remoteness, dtype=torch.bool)
    return remoteness.double() >= cuts[clearness.argmax()]


def first_rows(scenes: Tensor) -> tuple[Tensor, Tensor]:
    """The first row of each scene, and each image's place among those."""
    _, scene_of = scenes.unique(return_inverse=True)
    firsts = torch.full((int(scene_of.max()) + 1,), len(scenes))
    return firsts.scatter_reduce_(0, scene_of, torch.arange(len(scenes)), "amin"), scene_of


def held_out_distances(features: Tensor, labels: Tensor, scenes: Tensor, learnt: Tensor) -> Tensor:
    """[N] to the nearest class of the rows `learnt`, one of each scene.

    Each half of those judges the other, since a learnt image lies too near. The two share out all other scenes.
    """
    scene_of = first_rows(scenes)[1]
    half = torch.arange(int(scene_of.max()) + 1) % 2
    by_class = learnt[labels[learnt].argsort(stable=True)]
    turns = torch.arange(len(learnt)) % 2
    for row in torch.nonzero(labels[by_class].bincount()[labels[by_class]] == 1)[:, 0]:
        half[scene_of[labels == labels[by_class[row]]]] = 1 - turns[row]  # only one half knows this class
    half[scene_of[by_class]] = turns
    distances = features.new_empty(len(labels))
    for own in (0, 1):
        rows = torch.nonzero(half[scene_of] == own)[:, 0]
        geometry = geometry_of(features, labels, learnt[half[scene_of[learnt]] != own])
        chunks = rows.split(kernel.CHUNK)
        distances[rows] = torch.cat([geometry(features[chunk]).to_classes.amin(dim=1) for chunk in chunks])
    return distances


def over_typical(values: Tensor, labels: Tensor, rows: Tensor) -> Tensor:
    """In multiples of the median of `rows`, or of a class's own if that is higher: a varied class is not foreign."""
    typical = values[rows].median().clamp(min=1e-12).repeat(int(labels.max()) + 1)
    for label in torch.nonzero(labels[rows].bincount() >= FEWEST_OF_A_CLASS)[:, 0]:
        typical[label] = typical[label].maximum(values[rows[labels[rows] == label]].median())
    return values / typical[labels]


def core_of(features: Tensor, labels: Tensor, rows: Tensor) -> Tensor:
    """Those of `rows` that are nearest to the median of their class. Junk would drag a mean towards itself."""
    sample = features[rows[kernel.choose_landmarks(labels[rows], _MOST_MEASURED)]]
    spread = sample.std(dim=0, correction=0)
    spread = spread.clamp(min=0.1 * spread.mean().item() + 1e-30)
    core = []
    for label in labels[rows].unique():
        own = rows[labels[rows] == label]
        centre = features[own[kernel.choose_landmarks(labels[own], _MOST_MEASURED)]].median(dim=0).values
        lengths = torch.cat([((features[chunk] - centre) / spread).norm(dim=1) for chunk in own.split(kernel.CHUNK)])
        core.append(own[lengths <= lengths.quantile(_CORE_SHARE, interpolation="higher")])
    return torch.cat(core).sort().values


def geometry_of(features: Tensor, labels: Tensor, rows: Tensor) -> Geometry:
    """Fitted on those rows, or on a sample of them."""
    rows = rows[kernel.choose_landmarks(labels[rows], _MOST_MEASURED)]
    geometry = Geometry()
    geometry.fit(features[rows], labels[rows].unique(return_inverse=True)[1], torch.arange(len(rows)))
    return geometry
