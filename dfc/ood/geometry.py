"""Two ways of measuring distance in a wide space, from one product with the landmarks.

Whitening by a shrunk covariance only damps its few leading directions, so a whitened inner product is the plain one
less a low-rank term. That spares a second product, and a width × width matrix.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dfc.ood import kernel
from dfc.ood.detector import StatefulModule
from dfc.ood.matmul import product

_DIRECTIONS = 128
_SPARE_DIRECTIONS, _POWER_STEPS = 32, 2  # of the range finder (Halko et al. 2011)
_LEAST_SPREAD = 0.1  # of the median's, so that a nearly constant coordinate is not blown up


class Distances(NamedTuple):
    """All are squared."""

    plain: Tensor  # [N, M] to the landmarks, on standardised coordinates
    whitened: Tensor  # [N, M] the same between unit-length whitened vectors
    to_classes: Tensor  # [N, C] Mahalanobis, up to a factor


class Geometry(StatefulModule):
    """Standardises each coordinate, and whitens by the within-class covariance shrunk halfway to the identity."""

    centre: Tensor  # [D]
    spread: Tensor  # [D]
    damping: Tensor  # [D, directions]: ⟨a, b⟩ whitened = a·b − (a @ damping)·(b @ damping)
    landmarks: Tensor  # [M, D] standardised; float16, since they are most of a stored detector
    landmark_lengths: Tensor  # [M] squared
    damped_landmarks: Tensor  # [M, directions]
    class_means: Tensor  # [C, D] standardised
    _widened: tuple[Tensor, Tensor] | None = None

    def __init__(self) -> None:
        super().__init__()
        self._declare("centre", "spread", "damping", "landmarks", "landmark_lengths", "damped_landmarks", "class_means")

    def fit(self, features: Tensor, labels: Tensor, chosen: Tensor) -> None:
        """`labels` count from 0 with no gap, and `chosen` are the landmarks' rows."""
        sample = features[chosen]
        self.centre, self.spread = sample.mean(dim=0), spread_of(sample)
        self.landmarks = self.standardise(sample).half()
        landmarks, counts = self.landmarks.float(), labels.bincount()

        sums = features.new_zeros(len(counts), features.shape[1])
        for rows, classes in zip(features.split(kernel.CHUNK), labels.split(kernel.CHUNK), strict=True):
            sums.index_add_(0, classes, self.standardise(rows))
        self.class_means = sums / counts[:, None]
        self.damping = _damping(landmarks - self.class_means[labels[chosen]])
        self.landmark_lengths, self.damped_landmarks = _lengths(landmarks), landmarks @ self.damping

    def forward(self, features: Tensor) -> Distances:
        return self._distances(self.standardise(features))

    def among_landmarks(self) -> Distances:
        """With N = M."""
        return self._distances(self._wide_landmarks())

    def standardise(self, features: Tensor) -> Tensor:
        """[N, D] points whose distances are the plain ones."""
        return (features - self.centre) / self.spread

    def directions(self, features: Tensor) -> Tensor:
        """[N, D] unit-length points whose distances are the whitened ones."""
        points, kept_shares = self.standardise(features), (1 - _lengths(self.damping.T)).clamp(min=0)
        return functional.normalize(points - (points @ self.damping / (1 + kept_shares.sqrt())) @ self.damping.T)

    def landmark_features(self) -> Tensor:
        """[M, D] as they were given, to within float16's rounding."""
        return self.landmarks.float() * self.spread + self.centre

    def _wide_landmarks(self) -> Tensor:
        """In float32, and kept: widening them takes longer than judging one image."""
        if torch.compiler.is_exporting():
            return self.landmarks.float()
        if self._widened is None or self._widened[0] is not self.landmarks:
            self._widened = self.landmarks, self.landmarks.float()
        return self._widened[1]

    def _distances(self, points: Tensor) -> Distances:
        products, damped = product(points, self._wide_landmarks().T), product(points, self.damping)
        lengths = _lengths(points)
        plain = kernel.squared_distances(products, lengths, self.landmark_lengths)

        white_lengths = (lengths - _lengths(damped)).clamp(min=1e-12)
        white_landmark_lengths = (self.landmark_lengths - _lengths(self.damped_landmarks)).clamp(min=1e-12)
        white_products = products - product(damped, self.damped_landmarks.T)
        cosines = white_products * white_lengths.rsqrt()[:, None] * white_landmark_lengths.rsqrt()

        means, damped_means = self.class_means, self.class_means @ self.damping
        to_classes = kernel.squared_distances(
            points @ means.T - damped @ damped_means.T, white_lengths, _lengths(means) - _lengths(damped_means)
        )
        return Distances(plain, (2 - 2 * cosines).clamp(min=0), to_classes)


def spread_of(sample: Tensor) -> Tensor:
    """[D] what to divide each coordinate by."""
    spread = sample.std(dim=0, correction=0)
    varying = spread[spread > 0]
    return spread.clamp(min=_LEAST_SPREAD * varying.median() if len(varying) else spread.new_ones(()))


def _lengths(vectors: Tensor) -> Tensor:
    return (vectors * vectors).sum(dim=1)


def _damping(residuals: Tensor) -> Tensor:
    """Past the leading directions, the variance is taken to be the same in all."""
    count, width = residuals.shape
    variances, directions = leading_directions(residuals)
    total = _lengths(residuals).sum() / count
    shrinkage = (total / width).clamp(min=1e-6)
    remaining = (total - variances.sum()).clamp(min=0) / max(1, width - len(variances))
    kept_shares = (remaining + shrinkage) / (variances + shrinkage)
    return (directions * (1 - kept_shares).clamp(min=0).sqrt()).contiguous()


def leading_directions(residuals: Tensor, most: int = _DIRECTIONS) -> tuple[Tensor, Tensor]:
    """Variances, and directions [D, as many]. `torch.svd_lowrank` would draw on the caller's random numbers."""
    tried = min(most + _SPARE_DIRECTIONS, *residuals.shape)
    basis = torch.randn(residuals.shape[1], tried, generator=torch.Generator().manual_seed(0)).to(residuals.device)
    for _ in range(_POWER_STEPS):
        basis = torch.linalg.qr(residuals.T @ (residuals @ basis)).Q
    _, values, rotation = torch.linalg.svd(residuals @ basis, full_matrices=False)
    return values[:most].square() / len(residuals), basis @ rotation[:most].T
