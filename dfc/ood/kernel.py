"""Gaussian kernel ridge regression onto one-hot labels, in time and memory that grow linearly with the images.

Up to MOST_LANDMARKS training images the solve is exact. Past that the outputs are a sum over that many landmarks, with
weights fitted on all the images (Nyström; Williams and Seeger 2001).
"""

import torch
from torch import Tensor
from torch.nn import functional

from dfc.ood.matmul import gram, product

MOST_LANDMARKS = 4096
CHUNK = 2048  # images whose kernel rows are held at a time
_SHARPNESS = 2.0
_RIDGE = 0.01
_JITTER = 1e-4  # above float32's rounding of a kernel, so that equal landmarks cannot make a system singular


def choose_landmarks(labels: Tensor, most: int) -> Tensor:
    """Sorted rows: a fixed sample in which the classes take turns, so that a small one is kept whole."""
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    classes, order = labels.cpu()[shuffled].sort(stable=True)
    turns = torch.arange(len(classes)) - torch.searchsorted(classes, classes)
    return shuffled[order[turns.argsort(stable=True)[:most]]].sort().values.to(labels.device)


def squared_distances(products: Tensor, lengths: Tensor, landmark_lengths: Tensor) -> Tensor:
    """[N, M] from inner products [N, M] and the squared lengths of both sides."""
    return (lengths[:, None] - 2 * products + landmark_lengths).clamp(min=0)


def distances_between(points: Tensor, others: Tensor) -> Tensor:
    """[N, M] squared."""
    return squared_distances(product(points, others.T), points.square().sum(dim=1), others.square().sum(dim=1))


def decay_for(distances: Tensor) -> Tensor:
    """γ in exp(−γ d²), from the landmarks' squared distances to each other."""
    return _SHARPNESS / distances.mean().clamp(min=1e-12)


class RidgeSolver:
    """Weights [M, classes] for the landmarks' kernel rows. Give it the other training images with `add`, if any."""

    def __init__(self, kernel: Tensor, labels: Tensor, classes: int) -> None:
        """`kernel` is the landmarks' own [M, M], and `labels` are theirs."""
        self._kernel, self._labels, self._classes = kernel, labels, classes
        self._normal: tuple[Tensor, Tensor] | None = None  # KᵀK and KᵀY over all images

    def add(self, rows: Tensor, labels: Tensor) -> None:
        """Kernel rows [N, M] of images that are no landmarks."""
        if self._normal is None:
            own = self._kernel.double()
            self._normal = gram(own), own.T @ self._targets(self._labels)
        rows = rows.double()
        self._normal[0].add_(gram(rows))
        self._normal[1].addmm_(rows.T, self._targets(labels))

    def solve(self) -> Tensor:
        """The weights, in float32."""
        system = self._kernel.to(torch.float64, copy=True)
        if self._normal is None:
            system.diagonal().add_(_RIDGE)
            targets = self._targets(self._labels)
        else:
            system.diagonal().add_(_JITTER)
            system, targets = system.mul_(_RIDGE).add_(self._normal[0]), self._normal[1]
        return torch.linalg.solve(system, targets).float().contiguous()

    def _targets(self, labels: Tensor) -> Tensor:
        return functional.one_hot(labels, self._classes).double()


def other_rows(count: int, landmarks: Tensor) -> list[Tensor]:
    """The rows that are no landmarks, in chunks."""
    is_other = torch.ones(count, dtype=torch.bool, device=landmarks.device)
    is_other[landmarks] = False
    return list(torch.nonzero(is_other)[:, 0].split(CHUNK)) if len(landmarks) < count else []
