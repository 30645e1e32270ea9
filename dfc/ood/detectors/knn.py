from collections.abc import Sequence

from torch import Tensor

from dfc.ood.detector import SweptDetector
from dfc.ood.features import Features
from dfc.ood.neighbours import kth_distances


class KNN(SweptDetector):
    """The squared distance from the unit-length feature to its K-th nearest training feature (Sun et al. 2022)."""

    setting_name = "k"
    bank: Tensor

    def __init__(self, k: int = 50, candidates: Sequence[int] = (50, 100, 200, 500, 1000)) -> None:
        super().__init__(k, candidates)
        self._declare("bank")

    def fit(self, train: Features, val: Features) -> None:
        self.bank = train.features
        self.choose(min(self.default, len(train)))

    def usable_candidates(self) -> list[float]:
        return [k for k in self.candidates if k <= len(self.bank)]

    def sweep(self, batch: Features, settings: Sequence[float]) -> Tensor:
        return kth_distances(self.bank, batch.features, [int(k) for k in settings])
