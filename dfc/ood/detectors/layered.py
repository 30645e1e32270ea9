"""Kernel ridge, the nearest neighbour and Mahalanobis together, for a frozen network read at several depths."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dfc.ood import kernel
from dfc.ood.detector import Detector
from dfc.ood.features import Features, required
from dfc.ood.geometry import Distances, Geometry
from dfc.ood.surprise import Surprise

_WEIGHTS = (0.5, 0.5, 0.25, 0.25)  # of the columns of `_Measured.terms`


class Evidence(NamedTuple):
    """What one pass finds out about each image."""

    scores: Tensor  # [N]
    outputs: Tensor  # [N, C] near 1 for the image's class, and near 0 for the others
    remoteness: Tensor  # [N] the squared distance to the nearest class, in multiples of a known image's


class _Measured(NamedTuple):
    terms: Tensor  # [N, 4] plain kernel, whitened kernel, nearest landmark, Mahalanobis
    outputs: Tensor


class Layered(Detector):
    """Σ weight · −log p of four scores, each p being an upper-tail probability among validation images.

    Two are `kernel_ridge`, on standardised and on whitened unit-length features. They fall between the classes. The
    whitened distances to the nearest landmark and to the nearest class mean go on growing far from all of them.
    """

    decays: Tensor  # [2]
    weights: Tensor  # [2, M, C]
    usual_distance: Tensor

    def __init__(self, most_landmarks: int = kernel.MOST_LANDMARKS) -> None:
        super().__init__()
        self.most_landmarks = most_landmarks
        self.geometry = Geometry()
        self.surprises = nn.ModuleList(Surprise() for _ in _WEIGHTS)
        self._declare("decays", "weights", "usual_distance")

    def fit(self, train: Features, val: Features) -> None:
        self.learn(train.features, required(train.labels, "labels"))
        terms = self._measure(val.features).terms
        for surprise, column in zip(self.surprises, terms.T, strict=True):
            surprise.fit(column)  # type: ignore[operator]
        self.usual_distance = terms[:, -1].median().clamp(min=1e-12)

    def learn(self, features: Tensor, labels: Tensor) -> None:
        """The classes alone, leaving the scores' scales as they are."""
        classes, labels = labels.unique(return_inverse=True)
        chosen = kernel.choose_landmarks(labels, self.most_landmarks)
        self.geometry.fit(features, labels, chosen)
        among = self.geometry.among_landmarks()
        self.decays = torch.stack([kernel.decay_for(among.plain), kernel.decay_for(among.whitened)])
        solvers = [kernel.RidgeSolver(own, labels[chosen], len(classes)) for own in self._kernels(among)]
        del among
        for rows in kernel.other_rows(len(features), chosen):
            for solver, similarities in zip(solvers, self._kernels(self.geometry(features[rows])), strict=True):
                solver.add(similarities, labels[rows])
        self.weights = torch.stack([solver.solve() for solver in solvers])

    def evidence(self, features: Tensor) -> Evidence:
        """The score, with what a guard needs besides."""
        terms, outputs = self._measure(features)
        parts = [_WEIGHTS[place] * surprise(terms[:, place]) for place, surprise in enumerate(self.surprises)]
        return Evidence(torch.stack(parts).sum(dim=0), outputs, terms[:, -1] / self.usual_distance)

    def outputs(self, features: Tensor) -> Tensor:
        """Those of `evidence`, which need `learn` alone."""
        return self._measure(features).outputs

    def forward(self, batch: Features) -> Tensor:
        return self.evidence(batch.features).scores

    def _measure(self, features: Tensor) -> _Measured:
        if torch.compiler.is_exporting():  # chunks would fix the graph's batch size
            return self._measure_chunk(features)
        terms, outputs = zip(*map(self._measure_chunk, features.split(kernel.CHUNK)), strict=True)
        return _Measured(torch.cat(terms), torch.cat(outputs))

    def _measure_chunk(self, features: Tensor) -> _Measured:
        distances = self.geometry(features)
        plain, whitened = (rows @ self.weights[place] for place, rows in enumerate(self._kernels(distances)))
        terms = [-plain.amax(1), -whitened.amax(1), distances.whitened.amin(1), distances.to_classes.amin(1)]
        return _Measured(torch.stack(terms, dim=1), (plain + whitened) / 2)

    def _kernels(self, distances: Distances) -> tuple[Tensor, Tensor]:
        return (-self.decays[0] * distances.plain).exp(), (-self.decays[1] * distances.whitened).exp()
