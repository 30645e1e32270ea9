from torch import Tensor

from dfc.ood.detectors.mahalanobis_pp import MahalanobisPP
from dfc.ood.features import Features


class ClassMargin(MahalanobisPP):
    """min_c d_c − mean_c d_c, with d the Mahalanobis++ distances: how little the nearest class stands out.

    What is far from all classes alike cancels, as in the relative Mahalanobis distance (Ren et al. 2021). That leaves
    the few directions in which classes differ, which the plain distance drowns among hundreds of others.
    """

    def forward(self, batch: Features) -> Tensor:
        distances = self.class_distances(batch.features)
        return distances.amin(dim=1) - distances.mean(dim=1)
