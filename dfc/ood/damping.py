"""Damping the directions in which features move when an image changes a little.

It is nuisance attribute projection (Solomonoff et al. 2005), made soft: the component along a direction in which
changed copies differ from their originals with variance v is multiplied by 1 / √(1 + strength · v).
"""

from torch import Tensor

from dfc.ood.detector import StatefulModule
from dfc.ood.geometry import leading_directions, spread_of
from dfc.ood.matmul import product

_DIRECTIONS, _STRENGTH = 256, 2.0


class Damping(StatefulModule):
    """One fixed linear map. Until it is fitted, it changes nothing."""

    centre: Tensor  # [D]
    reading: Tensor  # [D, K] gives the components, in standard deviations
    removing: Tensor  # [K, D] gives the part of each that goes

    def __init__(self) -> None:
        super().__init__()
        self._declare("centre", "reading", "removing")

    def fit(self, originals: Tensor, copies: Tensor) -> None:
        """Both are [N, D], with each copy in the row of its original."""
        self.centre, spread = originals.mean(dim=0), spread_of(originals)
        variances, directions = leading_directions((copies - originals) / spread, _DIRECTIONS)
        removed = 1 - (1 + _STRENGTH * variances).rsqrt()
        self.reading = (directions / spread[:, None]).contiguous()
        self.removing = (removed[:, None] * directions.T * spread).contiguous()

    def forward(self, features: Tensor) -> Tensor:
        if not len(self.centre):
            return features
        return features - product(product(features - self.centre, self.reading), self.removing)
