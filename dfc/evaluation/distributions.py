"""A run's scores as ROC curves and histograms, for the report and for W&B. Each set of a group weighs equally."""

import numpy as np
import pandas as pd
from sklearn.metrics import roc_curve

KNOWN, IN_DOMAIN, OUT_OF_DOMAIN = "Known classes", "In-domain OOD", "Out-of-domain OOD"
GROUP_OF_KIND = {"in_domain": IN_DOMAIN, "out_of_domain": OUT_OF_DOMAIN}
_BINS = 50


def groups_of(scores: pd.DataFrame) -> pd.Series:
    """Each image's group, for the rows of scores.parquet."""
    return scores["set"].astype("str").map({"test": KNOWN, "adjacent": IN_DOMAIN}).fillna(OUT_OF_DOMAIN)


def roc(scores: pd.DataFrame, detector: str, group: str) -> tuple[np.ndarray, np.ndarray]:
    """Known images flagged, and images of that group caught, in percent."""
    rows = scores[groups_of(scores).isin([KNOWN, group])]
    flagged, caught, _ = roc_curve(rows["set"] != "test", rows[detector], sample_weight=_weights(rows))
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
