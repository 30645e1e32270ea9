"""From features to verdicts: the part of a guard that knows no images."""

import copy
from collections.abc import Mapping
from typing import NamedTuple, Self

from torch import Tensor

from dfc.ood.conformal import p_values
from dfc.ood.detector import StatefulModule
from dfc.ood.detectors.fused import Fused
from dfc.ood.record import Features


class Finding(NamedTuple):
    """What a judge's detectors say of each image, before any rate is chosen."""

    scores: Tensor  # [N]
    is_foreign: Tensor  # [N] whether an alarm would be `out_of_domain`
    logits: Tensor  # [N, C]


class Judgement(NamedTuple):
    """Each tensor has one entry for each image."""

    kinds: Tensor  # positions in KINDS
    labels: Tensor
    confidences: Tensor
    p_values: Tensor
    scores: Tensor


class Judge(StatefulModule):
    """Ranks a fused score among calibration scores. Its tensors' paths are keys of the stored format."""

    calibration: Tensor  # scores of images that nothing else has used

    def __init__(self, fused: Fused) -> None:
        super().__init__()
        self.fused = fused
        self._declare("calibration")

    @property
    def terms(self) -> Mapping[str, float]:
        """The fused score's weights, by detector."""
        return self.fused.terms

    @property
    def promised_classes(self) -> list[int]:
        """Those for which the rate holds on their own."""
        return []

    @property
    def lowest_rate(self) -> float:
        """The least p-value that it can give."""
        return 1 / (len(self.calibration) + 1)

    def examine(self, batch: Features) -> Finding:
        """Run the detectors."""
        raise NotImplementedError

    def rank(self, finding: Finding) -> Tensor:
        """[N] p-values."""
        return p_values(self.calibration, finding.scores)

    def classes_short_of(self, rate: float) -> list[int]:
        """Those of the promised classes whose own calibration images are too few for the rate."""
        return []

    def calibrated_on(self, scores: Tensor) -> Self:
        """A copy that ranks among these scores, of images with no labels."""
        judge = copy.deepcopy(self)
        judge.calibration = scores
        return judge

    def forward(self, batch: Features, rate: float) -> Judgement:
        return self.decide(self.examine(batch), rate)

    def decide(self, finding: Finding, rate: float) -> Judgement:
        """Apply a rate."""
        p = self.rank(finding)
        kinds = (p <= p.new_tensor(rate)).long() * (1 + finding.is_foreign.long())
        probabilities = finding.logits.softmax(dim=1)
        return Judgement(kinds, probabilities.argmax(dim=1), probabilities.amax(dim=1), p, finding.scores)
