from torch import Tensor

from dfc.ood.detector import Detector
from dfc.ood.features import Features, required


class Energy(Detector):
    """−logsumexp(z), at temperature 1 (Liu et al. 2020)."""

    reads = ("logits",)

    def forward(self, batch: Features) -> Tensor:
        return -required(batch.logits, "logits").logsumexp(dim=1)
