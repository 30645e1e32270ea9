"""From scores to the rows of a results table."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from torch import Tensor

from dfc.ood.metrics import METRICS, all_metrics

IN_DOMAIN_SET = "adjacent"
Scores = Mapping[str, Tensor]  # by detector


def compare(inside: Scores, outside: Mapping[str, Scores]) -> pd.DataFrame:
    """A row for each detector and OOD set, in percent. Every set meets all the in-distribution scores."""
    rows: list[dict[str, Any]] = []
    for detector, scores in inside.items():
        for name, others in outside.items():
            kind = "in_domain" if name == IN_DOMAIN_SET else "out_of_domain"
            place = {"detector": detector, "ood_set": name, "ood_kind": kind}
            counts = {"n_id": len(scores), "n_ood": len(others[detector])}
            shares = all_metrics(scores.numpy(), others[detector].numpy())
            rows.append(place | counts | {key: 100 * share for key, share in shares.items()})
    return pd.DataFrame(rows, columns=["detector", "ood_set", "ood_kind", "n_id", "n_ood", *METRICS])


def summarise(results: pd.DataFrame) -> dict[str, float]:
    """Unweighted means over the sets of each kind, keyed `kind/metric/detector`."""
    return {
        f"{kind}/{metric}/{detector}": float(rows[metric].mean())
        for (detector, kind), rows in results.groupby(["detector", "ood_kind"], sort=False)
        for metric in ("fpr95", "auroc")
    }
