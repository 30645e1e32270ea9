import torch
from torch import Tensor

from dfc.ood.detectors.mahalanobis import Mahalanobis
from dfc.ood.neighbours import unit


class MahalanobisPP(Mahalanobis):
    """Mahalanobis on unit-length features (Müller and Hein 2025), with Ledoit and Wolf's (2004) shrinkage."""

    def prepare(self, features: Tensor) -> Tensor:
        return unit(features)

    def regularise(self, covariance: Tensor, residual_norms: Tensor) -> Tensor:
        """`residual_norms` are the training residuals' squared lengths."""
        target = torch.diag(covariance.diagonal().mean().expand(len(covariance)))
        distance = (covariance - target).square().sum()
        noise = (residual_norms.square().mean() - covariance.square().sum()) / len(residual_norms)
        return covariance.lerp(target, (noise / distance).nan_to_num().clamp(0, 1))
