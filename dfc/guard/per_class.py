"""A false-alarm rate that holds for each class: an image is an alarm only if no class would accept it."""

import torch
from torch import Tensor
from torch.nn import functional

from dfc.guard.judge import Finding
from dfc.ood.detector import StatefulModule

_PENALTY, _MOST_PENALTY = 3, 6
_ROWS = 256  # compared with all the calibration images at a time


class ClassRanks(StatefulModule):
    """Ranks an image within each class's calibration images, as if it were of that class, and keeps the best rank.

    That is at least its rank in its true class, so the promise holds there however the image is labelled.
    """

    classes: Tensor  # [K] those with enough calibration images; none if the rate is not promised by class
    counts: Tensor  # [K] of those images
    labels: Tensor  # [n] theirs, sorted
    scores: Tensor  # [n] each as a member of its own class

    def __init__(self) -> None:
        super().__init__()
        self._declare("classes", "counts", "labels", "scores")

    @property
    def fewest(self) -> int:
        """The calibration images of the smallest of its classes."""
        return int(self.counts.min())

    def fit(self, finding: Finding, labels: Tensor, fewest: int) -> None:
        """From the calibration images of the classes that have `fewest` or more."""
        rows = labels.argsort(stable=True)
        rows = rows[labels.bincount()[labels[rows]] >= fewest]
        self.labels, self.scores = labels[rows], _as_each_class(finding)[rows, labels[rows]]
        self.classes, self.counts = self.labels.unique(return_counts=True)

    def forward(self, finding: Finding, overall: Tensor) -> Tensor:
        """[N] p-values, which are at least those `overall`, so that the promise over all classes holds too."""
        if not len(self.classes):
            return overall
        scores = _as_each_class(finding)
        chunks = [scores] if torch.compiler.is_exporting() else scores.split(_ROWS)
        return overall.maximum(torch.cat([self._best_rank(chunk) for chunk in chunks]))

    def _best_rank(self, scores: Tensor) -> Tensor:
        so_far = (self.scores >= scores[:, self.labels]).long().cumsum(dim=1)[:, self.counts.cumsum(dim=0) - 1]
        as_high = so_far - functional.pad(so_far[:, :-1], (1, 0))  # [N, K]
        return ((1 + as_high).double() / (1 + self.counts).double()).amax(dim=1)


def _as_each_class(finding: Finding) -> Tensor:
    """[N, C] the score plus a penalty for the log-odds against each class, so that a lax one shelters only its like.

    The penalty is capped, or one plainly mislabelled calibration image would make its class lax.
    """
    odds = finding.logits.amax(dim=1, keepdim=True) - finding.logits
    return finding.scores[:, None] + (_PENALTY * odds).clamp(max=_MOST_PENALTY).double()
