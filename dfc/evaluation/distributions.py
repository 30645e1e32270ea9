"""A run's scores as ROC curves and histograms, for the report and for W&B. Each set of a group weighs equally."""

import numpy as np
import pandas as pd
from sklearn.metrics import roc_curve

from dfc.ood.results import IN_TARGET, SHIFT_PREFIX, TARGET_PREFIX

KNOWN, IN_DOMAIN, OUT_OF_DOMAIN = "Known classes", "In-domain OOD", "Out-of-domain OOD"
SHIFTED, TARGET_UNKNOWN = "Known classes, shifted", "Unknown classes in the target"
GROUP_OF_KIND = {"in_domain": IN_DOMAIN, "out_of_domain": OUT_OF_DOMAIN, IN_TARGET: TARGET_UNKNOWN}
_BINS = 50


def groups_of(scores: pd.DataFrame) -> pd.Series:
    """Each image's group, for the rows of scores.parquet."""
    sets = scores["set"].astype("str")
    groups = sets.map({"test": KNOWN, "adjacent": IN_DOMAIN}).fillna(OUT_OF_DOMAIN)
    groups = groups.mask(sets.str.startswith(SHIFT_PREFIX), SHIFTED)
    return groups.mask(sets.str.startswith(TARGET_PREFIX), TARGET_UNKNOWN)


def roc(scores: pd.DataFrame, detector: str, group: str) -> tuple[np.ndarray, np.ndarray]:
    """Known images flagged, and images of that group caught, in percent. A target meets its own known images."""
    caught_sets = set(scores["set"][groups_of(scores) == group])
    targets = {name.replace(TARGET_PREFIX, SHIFT_PREFIX, 1) for name in caught_sets}
    rows = scores[scores["set"].isin(caught_sets | (targets if group == TARGET_UNKNOWN else {"test"}))]
    flagged, caught, _ = roc_curve(rows["set"].isin(caught_sets), rows[detector], sample_weight=_weights(rows))
    return 100 * flagged, 100 * caught


def histograms(scores: pd.DataFrame, detector: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The edges that all groups share, and each group's percent of images by bin. Outliers join the outermost bins."""
    edges = np.histogram_bin_edges(scores[detector], _BINS, tuple(scores[detector].quantile([0.0005, 0.9995])))
    shares = {}
    for group, rows in scores.groupby(groups_of(scores), sort=False):
        counts, _ = np.histogram(rows[detector].clip(edges[0], edges[-1]), edges, weights=_weights(rows))
        shares[group] = 100 * counts / counts.sum()
    return edges, shares


def _weights(rows: pd.DataFrame) -> pd.Series:
    return 1 / rows.groupby("set")["set"].transform("size")
