"""The two-stage detector of Yang et al. (arXiv 2512.04034, Algorithm 1)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dfc.errors import DfcError
from dfc.ood.detector import Combination, Detector
from dfc.ood.detectors.knn import KNN
from dfc.ood.features import Features
from dfc.ood.neighbours import kth_distances_within

PAPER_KS = (50, 100, 200)
_REJECTED = 2000  # asinh of any finite float64 lies within ±711, so the two levels cannot meet


def check_enough_for_k(k: int, training_images: int) -> None:
    """Refuse a K that the training images cannot give."""
    if k < 1:
        raise DfcError(f"The domain filter's K must be at least 1, not {k}.")
    if training_images <= k:
        raise DfcError(
            f"The domain filter's K = {k} needs more than {k} training images, and there are {training_images}. "
            "Add images or lower --ood.k."
        )


class DomainDistance(KNN):
    """PT KNN: KNN on the frozen network's features. It also keeps each training image's own distance."""

    reads = ("domain",)
    training_distances: Tensor  # [usable K, N]

    def __init__(self, k: int = 50, candidates: Sequence[int] = ()) -> None:
        super().__init__(k, sorted({k, *candidates}))
        self._declare("training_distances")

    def fit(self, train: Features, val: Features) -> None:
        check_enough_for_k(int(self.default), len(train))
        super().fit(train.reading("domain"), val)
        self.training_distances = kth_distances_within(self.bank, [int(k) for k in self.usable_candidates()])

    def usable_candidates(self) -> list[float]:
        return [k for k in self.candidates if k < len(self.bank)]

    def sweep(self, batch: Features, settings: Sequence[float]) -> Tensor:
        return super().sweep(batch.reading("domain"), settings)

    def threshold(self, p: float) -> Tensor:
        return self.training_distances[self.candidates.index(self.setting.item())].double().quantile(p)


class DomainFilter(Combination):
    """Rejected images rank above all accepted ones, and each group keeps the second stage's order."""

    threshold: Tensor

    def __init__(self, distance: DomainDistance, second_stage: Detector, p: float = 0.99) -> None:
        if not 0 < p <= 1:
            raise DfcError(f"The domain filter's p is a share above 0 and up to 1, such as 0.99, not {p}.")
        super().__init__([distance, second_stage])
        self.p = p
        self._threshold_at = distance.threshold
        self.register_buffer("threshold", torch.tensor(torch.nan, dtype=torch.float64))

    def calibrate(self, val: Features) -> None:
        self.threshold = self._threshold_at(self.p)

    def combine(self, scores: Sequence[Tensor]) -> Tensor:
        distance, score = scores
        return score.double().asinh() + _REJECTED * (distance.double() > self.threshold)

    def hyperparameters(self) -> dict[str, float]:
        return {"p": self.p, "threshold": self.threshold.item()}
