from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dfc.ood.detector import SweptDetector
from dfc.ood.features import Features, head_of


class ReAct(SweptDetector):
    """−logsumexp(W·min(h, c) + b), with c a percentile of all validation activations (Sun et al. 2021)."""

    reads = ("features", "head")
    setting_name = "percentile"
    clips: Tensor  # one for each candidate

    def __init__(self) -> None:
        super().__init__(90, [85, 90, 95, 99])
        self._declare("clips")

    def fit(self, train: Features, val: Features) -> None:
        # NumPy, because torch.quantile refuses more than 16 million values.
        self.clips = val.features.new_tensor(np.percentile(val.features.cpu().numpy(), self.candidates))
        self.choose(self.default)

    def sweep(self, batch: Features, settings: Sequence[float]) -> Tensor:
        weight, bias = head_of(batch)
        clips = (self.clips[self.candidates.index(setting)] for setting in settings)
        return torch.stack([-(batch.features.minimum(clip) @ weight.T + bias).logsumexp(dim=1) for clip in clips])
