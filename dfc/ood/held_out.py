"""What `layered`'s two kernels would say of each image, had they not been told that image's label."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from dfc.ood import kernel
from dfc.ood.geometry import Geometry


def held_out_outputs(
    geometry: Geometry, features: Tensor, labels: Tensor, fitted: Tensor, ridge: float, scenes: Tensor | None = None
) -> Tensor:
    """[N, C] kernel ridge outputs, from the rows `fitted` alone, so that the cost is linear in the others.

    A fitted row gets its leave-one-out output, which has a closed form: y − (K⁻¹y) / diag(K⁻¹). With `scenes`, of
    which each has one fitted row at most, every other row is judged without its scene's fitted row too.
    """
    scenes = torch.arange(len(features)) if scenes is None else scenes
    mates = torch.full((int(scenes.max()) + 1,), -1).index_put_((scenes[fitted],), torch.arange(len(fitted)))[scenes]
    targets = functional.one_hot(labels)[fitted].float()
    views = (geometry.standardise, geometry.directions)
    return torch.stack([_outputs(view, features, fitted, mates, targets, ridge) for view in views]).mean(dim=0)


def _outputs(
    view: Callable[[Tensor], Tensor], features: Tensor, fitted: Tensor, mates: Tensor, targets: Tensor, ridge: float
) -> Tensor:
    """`mates` gives each row the position among `fitted` of the row to leave out, or -1."""
    points = view(features[fitted])
    distances = kernel.distances_between(points, points).fill_diagonal_(0)
    decay = kernel.decay_for(distances)
    system = distances.mul_(-decay).exp_()
    system.diagonal().add_(ridge)
    inverse = torch.linalg.inv(system)
    weights = inverse @ targets

    outputs = targets.new_empty(len(features), targets.shape[1])
    residuals = weights / inverse.diagonal()[:, None]
    outputs[fitted] = targets - residuals
    for rows in kernel.other_rows(len(features), fitted):
        kernels, own = (-decay * kernel.distances_between(view(features[rows]), points)).exp(), mates[rows]
        influence = (kernels * inverse[own]).sum(dim=1) * (own >= 0)
        outputs[rows] = kernels @ weights - influence[:, None] * residuals[own]
    return outputs
