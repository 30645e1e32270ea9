from torch import Tensor

from dfc.ood.detector import Detector
from dfc.ood.features import Features, required


class MSP(Detector):
    """−max softmax(z) (Hendrycks and Gimpel 2017), in float64 so that confident images do not all tie at −1."""

    reads = ("logits",)

    def forward(self, batch: Features) -> Tensor:
        return -required(batch.logits, "logits").double().softmax(dim=1).amax(dim=1)
