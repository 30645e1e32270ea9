from collections.abc import Sequence

import torch
from torch import Tensor

from dfc.ood.detector import SweptDetector
from dfc.ood.features import Features, head_of

PERCENTILES = (65, 70, 75, 80, 85, 90, 95)  # OpenOOD's sweep


class ASH(SweptDetector):
    """−logsumexp(Wh′ + b), where h′ shares the sum of h equally among its k largest entries and is 0 elsewhere.

    This is ASH-B (Djurisic et al. 2023). The k entries are those above a percentile of the image's own.
    """

    reads = ("features", "head")
    setting_name = "percentile"

    def __init__(self) -> None:
        super().__init__(90, PERCENTILES)

    def sweep(self, batch: Features, settings: Sequence[float]) -> Tensor:
        features, (weight, bias) = batch.features, head_of(batch)
        # A stable order, since ReLU leaves many ties at 0, which topk would break differently on each device.
        order = features.argsort(dim=1, descending=True, stable=True)
        scores = []
        for percentile in settings:
            kept = entries_above(percentile, features.shape[1])
            share = (features.sum(dim=1, keepdim=True) / kept).expand(-1, kept)
            shaped = torch.zeros_like(features).scatter(1, order[:, :kept], share)
            scores.append(-(shaped @ weight.T + bias).logsumexp(dim=1))
        return torch.stack(scores)


def entries_above(percentile: float, width: int) -> int:
    """How many of a feature's entries lie above that percentile; at least one."""
    return max(1, width - round(width * percentile / 100))
