from dataclasses import replace

import torch
from torch import Tensor

from dfc.ood.detectors.mahalanobis import Mahalanobis
from dfc.ood.features import Features, required


class RMDS(Mahalanobis):
    """The Mahalanobis distance to the nearest class, less that to all training images together (Ren et al. 2021)."""

    def __init__(self) -> None:
        super().__init__()
        self.background = Mahalanobis()

    def fit(self, train: Features, val: Features) -> None:
        super().fit(train, val)
        self.background.fit(replace(train, labels=torch.zeros_like(required(train.labels, "labels"))), val)

    def forward(self, batch: Features) -> Tensor:
        return super().forward(batch) - self.background(batch)
