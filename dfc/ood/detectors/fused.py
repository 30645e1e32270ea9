"""Calibrated evidence from both feature spaces, added up: a weighted Fisher combination."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dfc.ood.detector import Combination, Detector, Reading
from dfc.ood.detectors.energy import Energy
from dfc.ood.detectors.mahalanobis_pp import MahalanobisPP
from dfc.ood.record import Features
from dfc.ood.surprise import Surprise


class Fused(Combination):
    def __init__(self, weights: Sequence[float], parts: Sequence[Detector]) -> None:
        super().__init__(parts)
        self.weights = list(weights)
        self.surprises = nn.ModuleList(Surprise() for _ in parts)

    def calibrate(self, val: Features) -> None:
        for surprise, part in zip(self.surprises, self.parts, strict=True):
            surprise.fit(part(val))

    def combine(self, scores: Sequence[Tensor]) -> Tensor:
        terms = zip(self.weights, self.surprises, scores, strict=True)
        return torch.stack([weight * surprise(score) for weight, surprise, score in terms]).sum(dim=0)
