from collections.abc import Sequence

import torch
from torch import Tensor

from dfc.ood.detector import SweptDetector
from dfc.ood.features import Features, head_of, required
from dfc.ood.neighbours import unit


class NCI(SweptDetector):
    """−(w_ŷ·(h − μ)/‖h − μ‖₂ + α‖h‖₁), with μ the mean training feature (Liu and Qin 2025)."""

    reads = ("features", "logits", "head")
    setting_name = "alpha"
    mean: Tensor

    def __init__(self) -> None:
        super().__init__(1e-4, [1e-4, 1e-3, 1e-2, 1e-1])
        self._declare("mean")

    def fit(self, train: Features, val: Features) -> None:
        self.mean = train.features.mean(dim=0)
        self.choose(self.default)

    def sweep(self, batch: Features, settings: Sequence[float]) -> Tensor:
        predicted = required(batch.logits, "logits").argmax(dim=1)
        proximity = (head_of(batch).weight[predicted] * unit(batch.features - self.mean)).sum(dim=1)
        length = batch.features.abs().sum(dim=1)
        return torch.stack([-(proximity + alpha * length) for alpha in settings])
