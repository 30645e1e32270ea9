from collections.abc import Sequence

import torch
from torch import Tensor

from dfc.ood.detector import SweptDetector
from dfc.ood.detectors.ash import PERCENTILES, entries_above
from dfc.ood.features import Features, head_of


class Scale(SweptDetector):
    """−logsumexp(W·h·exp(r) + b), with r the sum of h over that of its entries above a percentile (Xu et al. 2024)."""

    reads = ("features", "head")
    setting_name = "percentile"

    def __init__(self) -> None:
        super().__init__(85, PERCENTILES)

    def sweep(self, batch: Features, settings: Sequence[float]) -> Tensor:
        features, (weight, bias) = batch.features, head_of(batch)
        sums = features.double().sort(dim=1, descending=True).values.cumsum(dim=1)  # [N, D] of the largest entries
        products = (features @ weight.T).double()
        scores = []
        for percentile in settings:
            largest = sums[:, entries_above(percentile, features.shape[1]) - 1]
            ratio = torch.where(largest > 0, sums[:, -1] / largest, 0)  # a feature with no positive part is not scaled
            scores.append(-(products * ratio.exp()[:, None] + bias).logsumexp(dim=1))
        return torch.stack(scores)
