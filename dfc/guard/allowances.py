"""What keeps a guard from rejecting most images of a rare class. Its tensors' paths are stored keys.

The rate holds over all classes together, which says nothing of a class that is rare among the calibration images. Such
a class has its scores scaled down before they are calibrated, or ranks of its own if it has enough for a promise.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dfc.ood.detector import StatefulModule

_PENALTY, _MOST_PENALTY = 3, 6
_ROWS = 256  # compared with all the classes' scores at a time


class Scored(NamedTuple):
    """What the detectors say of each image, before any rate is chosen."""

    scores: Tensor  # [N]
    logits: Tensor  # [N, C]
    remoteness: Tensor  # [N] the squared distance to the nearest class, in multiples of a known image's
    is_foreign: Tensor  # [N] whether an alarm would be `out_of_domain`

    @property
    def labels(self) -> Tensor:
        """[N] the likeliest classes."""
        return self.logits.argmax(dim=1)

    def take(self, rows: Tensor) -> "Scored":
        """Those images alone."""
        return Scored(*(part[rows] for part in self))

    def as_each_class(self) -> Tensor:
        """[N, C] the score plus a penalty for the odds against each class, so that a lax class shelters only its like.

        The penalty is capped, or one plainly mislabelled calibration image would make its class lax.
        """
        odds = self.logits.amax(dim=1, keepdim=True) - self.logits
        return self.scores[:, None] + (_PENALTY * odds).clamp(max=_MOST_PENALTY).double()


class Allowances(StatefulModule):
    """Scales down the score of an image that gets a rare class's label, unless the image is out of domain.

    The calibration images are scaled too, so an allowance neither breaks the rate nor leaves a part of it unused.
    """

    factors: Tensor  # [C] at most 1; or empty, if no class has an allowance
    limits: Tensor  # [C] up to this remoteness, an image with that label is in the domain, since the class is so varied

    def __init__(self) -> None:
        super().__init__()
        self._declare("factors", "limits")

    def forward(self, scored: Scored) -> Scored:
        if not len(self.factors):
            return scored
        labels = scored.labels
        is_foreign = scored.is_foreign & (scored.remoteness > self.limits[labels])
        scores = torch.where(is_foreign, scored.scores, scored.scores * self.factors[labels])
        return scored._replace(scores=scores, is_foreign=is_foreign)


class ClassRanks(StatefulModule):
    """Ranks an image among the scores of its label's class too, and keeps the better rank.

    For a rate that is to hold for each class, the image is also ranked as a member of the classes whose label it did
    not get. Its best rank is then at least that in its true class, however it is labelled.
    """

    classes: Tensor  # [K]
    counts: Tensor  # [K] of their scores
    labels: Tensor  # [n] sorted
    scores: Tensor  # [n] each as a member of its own class
    takes_any_label: Tensor  # [K]
    # Guards up to format version 3 rank foreign images too, and also have ranks for classes with no promise.
    takes_foreign: Tensor  # [K]
    is_promised: Tensor  # [K]

    def __init__(self) -> None:
        super().__init__()
        self._declare("classes", "counts", "labels", "scores", "takes_any_label", "takes_foreign", "is_promised")

    def fit(self, pools: dict[int, Tensor], for_any_label: set[int]) -> None:
        """From each promised class's scores."""
        self.classes = torch.tensor(sorted(pools), dtype=torch.long)
        self.counts = torch.tensor([len(pools[label]) for label in sorted(pools)], dtype=torch.long)
        self.labels = self.classes.repeat_interleave(self.counts)
        self.scores = torch.cat([torch.empty(0, dtype=torch.float64), *(pools[label] for label in sorted(pools))])
        self.takes_any_label = torch.tensor([label in for_any_label for label in sorted(pools)], dtype=torch.bool)
        self.takes_foreign = torch.zeros_like(self.takes_any_label)
        self.is_promised = torch.ones_like(self.takes_any_label)

    def forward(self, scored: Scored, overall: Tensor) -> Tensor:
        """[N] p-values, which are at least those `overall`, so that the promise over all classes holds too."""
        if not len(self.classes):
            return overall
        scores = scored.as_each_class()
        chunks = [scores] if torch.compiler.is_exporting() else scores.split(_ROWS)
        ranks = torch.cat([self._ranks(chunk) for chunk in chunks])
        has_label = self.takes_any_label | (scored.labels[:, None] == self.classes)
        is_ranked = has_label & (self.takes_foreign | ~scored.is_foreign[:, None])
        return overall.maximum((ranks * is_ranked.double()).amax(dim=1))

    def _ranks(self, scores: Tensor) -> Tensor:
        """[N, K]."""
        so_far = (self.scores >= scores[:, self.labels]).long().cumsum(dim=1)[:, self.counts.cumsum(dim=0) - 1]
        as_high = so_far - functional.pad(so_far[:, :-1], (1, 0))
        ranks = (1 + as_high).double() / (1 + self.counts).double()
        return ranks * (self.is_promised | (as_high > 0)).double()
