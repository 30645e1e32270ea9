"""OpenOOD's metrics on raw scores, in float64. Higher scores mean OOD; results are shares from 0 to 1."""

import numpy as np

from dfc.errors import DfcError

METRICS = ("fpr95", "fpr95_id_positive", "auroc", "aupr_in", "aupr_out")


def all_metrics(inside: np.ndarray, outside: np.ndarray) -> dict[str, float]:
    """Each of METRICS, by name."""
    inside, outside = np.asarray(inside, np.float64), np.asarray(outside, np.float64)
    return {
        "fpr95": fpr95(inside, outside),
        "fpr95_id_positive": fpr95(-outside, -inside),
        "auroc": auroc(inside, outside),
        "aupr_in": aupr(-outside, -inside),
        "aupr_out": aupr(inside, outside),
    }


def fpr95(negatives: np.ndarray, positives: np.ndarray) -> float:
    """The share of negatives flagged at the first threshold that flags 95% of the positives; ties are flagged."""
    false, true = _counts_at_thresholds(negatives, positives)
    return float(false[np.argmax(20 * true >= 19 * true[-1])] / false[-1])


def auroc(negatives: np.ndarray, positives: np.ndarray) -> float:
    """The area under the ROC curve; ties count half."""
    false, true = _counts_at_thresholds(negatives, positives)
    return float(np.trapezoid(true, false) / (true[-1] * false[-1]))  # counts until the division, so ties are exact


def oscr(known: np.ndarray, unknown: np.ndarray, is_correct: np.ndarray) -> float:
    """Open-set classification rate (Dhamija et al. 2018).

    The area under the share of known images that are accepted and classified correctly, against the share of unknown
    images that are accepted.
    """
    return float(is_correct.mean()) * auroc(known[is_correct], unknown) if is_correct.any() else 0.0


def aupr(negatives: np.ndarray, positives: np.ndarray) -> float:
    """The trapezoid area from (recall 0, precision 1), which is not average precision."""
    false, true = _counts_at_thresholds(negatives, positives)
    precision = np.concatenate([[1], true[1:] / (true[1:] + false[1:])])
    return float(np.trapezoid(precision, true / true[-1]))


def _counts_at_thresholds(negatives: np.ndarray, positives: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Negatives and positives at or above each distinct score, from the top down, after a leading zero."""
    scores = np.concatenate([negatives, positives])
    if not len(negatives) or not len(positives) or not np.isfinite(scores).all():
        raise DfcError("OOD metrics need finite scores for at least one image of each kind.")
    thresholds = np.concatenate([[np.inf], np.unique(scores)[::-1]])
    false, true = (len(part) - np.searchsorted(np.sort(part), thresholds) for part in (negatives, positives))
    return false, true
