"""A false-alarm rate that holds for each class: an image is an alarm only if no class would accept it."""

import torch
from torch import Tensor

from dfc.guard.judge import Finding
from dfc.ood.detector import StatefulModule


class ClassRanks(StatefulModule):
    """Ranks an image within each class's calibration images, as if it were of that class, and keeps the best rank.

    That is at least its rank in its true class, so the promise holds there however the image is labelled.
    """

    classes: Tensor  # [K] those with enough calibration images; none if the rate is not promised by class
    members: Tensor  # [n, K] one-hot, for those images
    scores: Tensor  # [n] each as a member of its own class

    def __init__(self) -> None:
        super().__init__()
        self._declare("classes", "members", "scores")

    @property
    def fewest(self) -> int:
        """The calibration images of the smallest of its classes."""
        return int(self.members.sum(dim=0).min())

    def fit(self, finding: Finding, labels: Tensor, fewest: int) -> None:
        """From the calibration images of the classes that have `fewest` or more."""
        self.classes = torch.nonzero(labels.bincount() >= fewest)[:, 0]
        rows = torch.isin(labels, self.classes)
        self.members = (labels[rows, None] == self.classes).double()
        self.scores = _as_each_class(finding).gather(1, labels[:, None])[rows, 0]

    def forward(self, finding: Finding) -> Tensor:
        """[N] p-values."""
        against_each = _as_each_class(finding)[:, self.classes[self.members.argmax(dim=1)]]  # [N, n]
        as_high = (self.scores >= against_each).double() @ self.members
        return ((1 + as_high) / (1 + self.members.sum(dim=0))).amax(dim=1)


def _as_each_class(finding: Finding) -> Tensor:
    """[N, C] the score plus the log-odds against each class, so that a lax class shelters only its own like."""
    return finding.scores[:, None] + (finding.logits.amax(dim=1, keepdim=True) - finding.logits).double()
