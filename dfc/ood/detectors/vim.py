from collections.abc import Sequence

import torch
from torch import Tensor

from dfc.ood.detector import SweptDetector
from dfc.ood.features import Features
from dfc.ood.matmul import gram, product

_DIMENSIONS = (256, 1000)  # OpenOOD's sweep
_CHUNK = 4096  # rows held in float64 at a time


class ViM(SweptDetector):
    """α‖Rᵀ(h − o)‖ − logsumexp(z), with R spanning all but the leading directions around o = −W⁺b (Wang et al. 2022).

    α makes the first term as large as the top logit, on average over the training images. In a space with no head,
    o is the training mean and the score is the residual's length alone.
    """

    setting_name = "dimensions"
    origin: Tensor  # [D]
    directions: Tensor  # [D, D], the leading one first
    dimensions: Tensor  # the settings that leave a residual
    alphas: Tensor  # one for each of them

    def __init__(self) -> None:
        super().__init__(_DIMENSIONS[0], _DIMENSIONS)
        self._declare("origin", "directions", "dimensions", "alphas")

    def fit(self, train: Features, val: Features) -> None:
        features, head = train.features, train.head
        width = features.shape[1]
        self.origin = features.mean(dim=0) if head is None else -(torch.linalg.pinv(head.weight) @ head.bias)
        scatter = features.new_zeros(width, width, dtype=torch.float64)
        for rows in features.split(_CHUNK):
            centred = (rows - self.origin).double()
            scatter.add_(gram(centred))
        self.directions = torch.linalg.eigh(scatter).eigenvectors.flip(1).float().contiguous()

        rank = min(width, len(train) - 1)  # past it, the training images have no residual to set α by
        usable = [count for count in _DIMENSIONS if count < rank] or [rank // 2]
        self.dimensions = torch.tensor(usable, device=features.device)
        self.choose(usable[0])
        self.alphas = features.new_ones(len(usable))
        if (logits := _logits_of(train)) is not None:
            residuals = torch.cat([self._residuals(rows, usable) for rows in features.split(_CHUNK)], dim=1)
            self.alphas = logits.amax(dim=1).mean() / residuals.mean(dim=1).clamp(min=1e-12)

    def usable_candidates(self) -> list[float]:
        return self.dimensions.tolist()

    def sweep(self, batch: Features, settings: Sequence[float]) -> Tensor:
        alphas = self.alphas[[self.usable_candidates().index(setting) for setting in settings]]
        scores = alphas[:, None] * self._residuals(batch.features, settings)
        logits = _logits_of(batch)
        return scores if logits is None else scores - logits.logsumexp(dim=1)

    def _residuals(self, features: Tensor, settings: Sequence[float]) -> Tensor:
        coordinates = product(features - self.origin, self.directions)
        return torch.stack([coordinates[:, int(count) :].norm(dim=1) for count in settings])


def _logits_of(record: Features) -> Tensor | None:
    return None if record.head is None else record.features @ record.head.weight.T + record.head.bias
