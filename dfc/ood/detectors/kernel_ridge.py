import torch
from torch import Tensor

from dfc.ood import kernel
from dfc.ood.detector import Detector
from dfc.ood.features import Features, required


class KernelRidge(Detector):
    """−max_c f_c(h), with f the Gaussian kernel ridge regression onto one-hot labels.

    The largest output falls both between the classes and away from all of them.
    """

    centre: Tensor  # [D]
    landmarks: Tensor  # [M, D], centred
    decay: Tensor
    weights: Tensor  # [M, C]

    def __init__(self, most_landmarks: int = kernel.MOST_LANDMARKS) -> None:
        super().__init__()
        self.most_landmarks = most_landmarks
        self._declare("centre", "landmarks", "decay", "weights")

    def fit(self, train: Features, val: Features) -> None:
        classes, labels = required(train.labels, "labels").unique(return_inverse=True)
        chosen = kernel.choose_landmarks(labels, self.most_landmarks)
        self.centre = train.features.mean(dim=0)
        self.landmarks = train.features[chosen] - self.centre
        distances = self._distances(train.features[chosen])
        self.decay = kernel.decay_for(distances)
        solver = kernel.RidgeSolver(self._kernel(distances), labels[chosen], len(classes))
        for rows in kernel.other_rows(len(train), chosen):
            solver.add(self._kernel(self._distances(train.features[rows])), labels[rows])
        self.weights = solver.solve()

    def forward(self, batch: Features) -> Tensor:
        outputs = [self._kernel(self._distances(rows)) @ self.weights for rows in batch.features.split(kernel.CHUNK)]
        return -torch.cat(outputs).amax(dim=1)

    def _distances(self, features: Tensor) -> Tensor:
        return kernel.distances_between(features - self.centre, self.landmarks)

    def _kernel(self, distances: Tensor) -> Tensor:
        return (-self.decay * distances).exp()
