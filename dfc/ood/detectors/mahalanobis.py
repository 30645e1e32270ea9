import torch
from torch import Tensor

from dfc.ood.detector import Detector
from dfc.ood.features import Features, required
from dfc.ood.matmul import gram, product

_CHUNK = 4096  # rows held in float64 at a time


class Mahalanobis(Detector):
    """min_c (h − μ_c)ᵀ Σ⁺ (h − μ_c), with one covariance shared by the classes (Lee et al. 2018).

    As in OpenOOD, Σ has divisor N and is pseudo-inverted in float64. Scoring whitens once, for any number of classes.
    """

    centre: Tensor  # [D]
    whitening: Tensor  # [D, rank]
    class_means: Tensor  # [C, rank], whitened

    def __init__(self) -> None:
        super().__init__()
        self._declare("centre", "whitening", "class_means")

    def prepare(self, features: Tensor) -> Tensor:
        return features

    def regularise(self, covariance: Tensor, residual_norms: Tensor) -> Tensor:
        return covariance

    def fit(self, train: Features, val: Features) -> None:
        _, labels, counts = required(train.labels, "labels").unique(return_inverse=True, return_counts=True)
        chunks = list(zip(train.features.split(_CHUNK), labels.split(_CHUNK), strict=True))
        width = train.features.shape[1]
        means = train.features.new_zeros(len(counts), width, dtype=torch.float64)
        for features, classes in chunks:
            means.index_add_(0, classes, self.prepare(features).double())
        means /= counts[:, None]

        covariance, squared_norms = means.new_zeros(width, width), []
        for features, classes in chunks:
            residuals = self.prepare(features).double() - means[classes]
            covariance.add_(gram(residuals), alpha=1 / len(train))
            squared_norms.append(residuals.square_().sum(dim=1))
        values, vectors = torch.linalg.eigh(self.regularise(covariance, torch.cat(squared_norms)))
        kept = values > values[-1] * width * torch.finfo(torch.float64).eps  # SciPy's pinvh cut-off
        whitening = vectors[:, kept] / values[kept].sqrt()
        self.centre = means.mean(dim=0).float()
        self.whitening = whitening.float().contiguous()
        self.class_means = ((means - self.centre) @ whitening).float()

    def class_distances(self, features: Tensor) -> Tensor:
        """[N, C] in float64, where expanding the square cancels no digits that matter."""
        whitened = product(self.prepare(features) - self.centre, self.whitening).double()
        means = self.class_means.double()
        cross = whitened @ (2 * means).T
        return whitened.square_().sum(dim=1, keepdim=True) - cross + (means * means).sum(dim=1)

    def forward(self, batch: Features) -> Tensor:
        return self.class_distances(batch.features).amin(dim=1)
