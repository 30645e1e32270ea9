"""Putting any score on one scale: how rare it is among in-distribution images."""

import torch
from torch import Tensor

from dfc.ood.detector import StatefulModule

_KNOTS = 64
TAIL_SHARE = 0.1


class Surprise(StatefulModule):
    """−log of a score's upper-tail probability: linear between quantiles, then an exponential tail.

    The tail is fitted to the top tenth, so that scores beyond every in-distribution image stay ordered.
    """

    knots: Tensor  # [K] rising scores
    levels: Tensor  # [K] their surprise
    tail_scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self._declare("knots", "levels", "tail_scale")

    def fit(self, scores: Tensor) -> None:
        scores = scores.double()
        shares = torch.linspace(0, 1 - TAIL_SHARE, _KNOTS, dtype=torch.float64, device=scores.device)
        self.knots, self.levels = scores.quantile(shares), -(1 - shares).log()
        excess = (scores - self.knots[-1]).clamp(min=0).sum() / (scores > self.knots[-1]).sum().clamp(min=1)
        self.tail_scale = excess.clamp(min=1e-6 * (1 + self.knots[-1].abs().item()))

    @property
    def usual_score(self) -> Tensor:
        """One that about half of the in-distribution images pass."""
        return self.knots[_KNOTS // 2]

    @property
    def high_score(self) -> Tensor:
        """One that a tenth of them pass."""
        return self.knots[-1]

    def forward(self, scores: Tensor) -> Tensor:
        # A sum of ramps rather than a sorted search, which ONNX lacks.
        scores = scores.double()
        widths = (self.knots[1:] - self.knots[:-1]).clamp(min=1e-30)
        ramps = ((scores[:, None] - self.knots[:-1]) / widths).clamp(0, 1)
        body = (ramps * (self.levels[1:] - self.levels[:-1])).sum(dim=1)
        return body + (scores - self.knots[-1]).clamp(min=0) / self.tail_scale
