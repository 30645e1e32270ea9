"""The collapse meter: Fano's lower bound on the information that features hold about the domain.

With equal priors on "in domain" and "out of domain", any rule with error e shows I(domain; z) ≥ 1 − H(e) bits
(Yang et al., arXiv 2512.04034, Appendix B). A low bound does not prove that the information is gone.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from dfc.ood.neighbours import kth_distances, unit

_CONFIDENCE = 0.95
_NEIGHBOURS = 50


class Bound(NamedTuple):
    """A lower bound on the information, with the error behind it."""

    bits: float
    error: float  # balanced, as measured, in percent
    n: int
    effective_rank: float | None = None  # of the features that were read; older runs lack it


def fano_bound(false_alarms: np.ndarray, misses: np.ndarray) -> Bound:
    """From a rule's mistakes on images that it never saw. The bound holds with 95% confidence."""
    error = (_upper_rate(false_alarms) + _upper_rate(misses)) / 2
    bits = 1 - stats.bernoulli.entropy(min(error, 0.5)) / math.log(2)
    return Bound(
        max(0.0, float(bits)), 50 * float(false_alarms.mean() + misses.mean()), len(false_alarms) + len(misses)
    )


def read_domain(bank: Tensor, inside: Tensor, seen_outside: Tensor, unseen_outside: Tensor) -> dict[str, Bound]:
    """The bound from a label-free detector (KNN) and from a linear probe.

    Both are set on half of `inside` and on `seen_outside`, then tested on the other half and on `unseen_outside`.
    """
    from sklearn.linear_model import LogisticRegression

    sets = (inside[::2], seen_outside, inside[1::2], unseen_outside)
    distances = [kth_distances(bank, part, [min(_NEIGHBOURS, len(bank))])[0].cpu().numpy() for part in sets]
    threshold = _best_threshold(*distances[:2])

    vectors = [unit(part).cpu().numpy() for part in sets]
    is_outside = np.repeat([False, True], [len(part) for part in vectors[:2]])
    # C suits unit vectors, on which the default penalty would leave the probe nearly blind.
    probe = LogisticRegression(C=100, class_weight="balanced", max_iter=1000)
    probe.fit(np.concatenate(vectors[:2]), is_outside)
    bounds = {
        "detector": fano_bound(distances[2] > threshold, distances[3] <= threshold),
        "probe": fano_bound(probe.predict(vectors[2]), ~probe.predict(vectors[3])),
    }
    rank = effective_rank(bank)
    return {reader: bound._replace(effective_rank=rank) for reader, bound in bounds.items()}


def effective_rank(features: Tensor) -> float:
    """exp(−Σ λ log λ), where λ are the covariance's eigenvalues over their sum; 0 for constant features.

    Training drives it towards the number of classes (Yang et al., arXiv 2603.11269).
    """
    centred = features.double() - features.double().mean(dim=0)
    # Both products have the same non-zero eigenvalues, so the smaller serves.
    product = centred @ centred.T if len(centred) < centred.shape[1] else centred.T @ centred
    variances = torch.linalg.eigvalsh(product).clamp(min=0)
    if variances.sum() == 0:
        return 0.0
    return torch.special.entr(variances / variances.sum()).sum().exp().item()


def _upper_rate(mistakes: np.ndarray) -> float:
    """Clopper and Pearson's limit. Each side of a two-sided interval fails 2.5% of the time, so two limits 5%."""
    return stats.binomtest(int(mistakes.sum()), len(mistakes)).proportion_ci(_CONFIDENCE).high


def _best_threshold(inside: np.ndarray, outside: np.ndarray) -> float:
    """The highest known distance that is accepted. Any higher would pass domains that are nearer than `outside`."""
    cuts = np.unique(inside)
    accepted, missed = (np.searchsorted(np.sort(part), cuts, side="right") / len(part) for part in (inside, outside))
    return float(cuts[np.argmax(accepted - missed)])
