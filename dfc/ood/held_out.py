"""What `layered`'s two kernels would say of each image, had they not been told that image's label."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from dfc.ood import kernel
from dfc.ood.geometry import Geometry


def held_out_outputs(geometry: Geometry, features: Tensor, labels: Tensor, fitted: Tensor, ridge: float) -> Tensor:
    """[N, C] kernel ridge outputs, from the rows `fitted` alone, so that the cost is linear in the others.

    A fitted row gets its leave-one-out output, which has a closed form: y − (K⁻¹y) / diag(K⁻¹).
    """
    targets = functional.one_hot(labels)[fitted].float()
    views = (geometry.standardise, geometry.directions)
    return torch.stack([_outputs(view, features, fitted, targets, ridge) for view in views]).mean(dim=0)


def _outputs(
    view: Callable[[Tensor], Tensor], features: Tensor, fitted: Tensor, targets: Tensor, ridge: float
) -> Tensor:
    points = view(features[fitted])
    distances = kernel.distances_between(points, points).fill_diagonal_(0)
    decay = kernel.decay_for(distances)
    system = distances.mul_(-decay).exp_()
    system.diagonal().add_(ridge)
    inverse = torch.linalg.inv(system)
    weights = inverse @ targets

    outputs = targets.new_empty(len(features), targets.shape[1])
    outputs[fitted] = targets - weights / inverse.diagonal()[:, None]
    for rows in kernel.other_rows(len(features), fitted):
        outputs[rows] = (-decay * kernel.distances_between(view(features[rows]), points)).exp() @ weights
    return outputs
