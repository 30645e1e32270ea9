"""What is left of features once the directions in which the classes differ are removed (arXiv 2603.11269)."""

import torch
from torch import Tensor

from dfc.ood.detector import StatefulModule

_RIDGE = 1e-4  # the paper's ε. Centred class means are linearly dependent, so UᵀU alone has no inverse


class ClassResidual(StatefulModule):
    """u → (I − P)(u − μ), where P = U (UᵀU + εI)⁻¹ Uᵀ, μ is the mean and U's columns are the class means less μ."""

    mean: Tensor  # [D]
    remover: Tensor  # [D, D] I − P

    def __init__(self) -> None:
        super().__init__()
        self._declare("mean", "remover")

    def fit(self, features: Tensor, labels: Tensor) -> None:
        """From training images."""
        mean = features.mean(dim=0, dtype=torch.float64)
        class_means = [features[labels == label].mean(dim=0, dtype=torch.float64) for label in labels.unique()]
        offsets = torch.stack(class_means) - mean  # Uᵀ
        gram = offsets @ offsets.T
        gram.diagonal().add_(_RIDGE)
        remover = -offsets.T @ torch.linalg.solve(gram, offsets)
        remover.diagonal().add_(1)
        self.mean, self.remover = mean.float(), remover.float()

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) @ self.remover
