from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from dfc.ood.detector import SweptDetector
from dfc.ood.features import Features, required

_GRID = list(product((0.01, 0.1, 0.5, 1, 2, 5, 10), (10, 50, 100, 200, 500, 1000)))  # OpenOOD's γ and M


class GEN(SweptDetector):
    """Σ p^γ (1 − p)^γ over the M largest softmax probabilities p (Liu et al. 2023).

    Its setting is a position in the grid of γ and M.
    """

    reads = ("logits",)

    def __init__(self) -> None:
        super().__init__(_GRID.index((0.1, 100)), range(len(_GRID)))

    def sweep(self, batch: Features, settings: Sequence[float]) -> Tensor:
        shares = required(batch.logits, "logits").double().softmax(dim=1).sort(dim=1, descending=True).values
        rest = 1 - shares
        rest[:, 0] = shares[:, 1:].sum(dim=1)  # 1 − p rounds to 0 for a confident image, and a small γ magnifies that
        pairs = (_GRID[int(setting)] for setting in settings)
        return torch.stack([(shares * rest)[:, :most].pow(gamma).sum(dim=1) for gamma, most in pairs])

    def hyperparameters(self) -> dict[str, float]:
        return dict(zip(("gamma", "classes"), _GRID[int(self.setting.item())], strict=True))
