"""What `layered`'s two kernels would say of each image, had they not been told that image's label."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from dfc.ood import kernel
from dfc.ood.geometry import Geometry

_BLOCKS = 256  # rows that are judged at a time, each with a system of its own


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


def outputs_without_neighbours(
    geometry: Geometry, features: Tensor, labels: Tensor, fitted: Tensor, ridge: float, neighbours: int
) -> Tensor:
    """The same, with each row judged without the fitted rows of its label that are nearest to it, itself first."""
    targets, outputs = functional.one_hot(labels)[fitted].float(), []
    for view in (geometry.standardise, geometry.directions):
        points, decay, inverse = _solve(view(features[fitted]), ridge)
        weights, chunks = inverse @ targets, []
        for rows in torch.arange(len(features)).split(_BLOCKS):
            distances = kernel.distances_between(view(features[rows]), points)
            kernels = (-decay * distances).exp()
            own_label = distances.where(labels[rows, None] == labels[fitted], torch.inf)
            left_out = own_label.topk(min(neighbours, len(fitted)), largest=False).indices  # [n, k]
            influences = torch.einsum("nm,nkm->nk", kernels, inverse[left_out])
            residuals = torch.linalg.solve(inverse[left_out[:, :, None], left_out[:, None]], weights[left_out])
            chunks.append(kernels @ weights - torch.einsum("nk,nkc->nc", influences, residuals))
        outputs.append(torch.cat(chunks))
    return torch.stack(outputs).mean(dim=0)


def _solve(points: Tensor, ridge: float) -> tuple[Tensor, Tensor, Tensor]:
    """The points again, their kernel's decay, and the inverse of their system."""
    distances = kernel.distances_between(points, points).fill_diagonal_(0)
    decay = kernel.decay_for(distances)
    system = distances.mul_(-decay).exp_()
    system.diagonal().add_(ridge)
    return points, decay, torch.linalg.inv(system)


def _outputs(
    view: Callable[[Tensor], Tensor], features: Tensor, fitted: Tensor, mates: Tensor, targets: Tensor, ridge: float
) -> Tensor:
    """`mates` gives each row the position among `fitted` of the row to leave out, or -1."""
    points, decay, inverse = _solve(view(features[fitted]), ridge)
    weights = inverse @ targets

    outputs = targets.new_empty(len(features), targets.shape[1])
    residuals = weights / inverse.diagonal()[:, None]
    outputs[fitted] = targets - residuals
    for rows in kernel.other_rows(len(features), fitted):
        kernels, own = (-decay * kernel.distances_between(view(features[rows]), points)).exp(), mates[rows]
        influence = (kernels * inverse[own]).sum(dim=1) * (own >= 0)
        outputs[rows] = kernels @ weights - influence[:, None] * residuals[own]
    return outputs
