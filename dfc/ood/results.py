"""From scores to the rows of a results table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from dfc.ood.metrics import METRICS, all_metrics, oscr

IN_DOMAIN_SET = "adjacent"
IN_TARGET = "in_target"  # the kind of the rows that set a target domain's unknown classes against its known ones
SHIFT_PREFIX, TARGET_PREFIX = "shift:", "adjacent:"  # of sets of shifted known images, and of a target's unknown ones
Scores = Mapping[str, Tensor]  # by detector
_LOGGED = ["fpr95", "auroc", "oscr"]


def compare(inside: Scores, outside: Mapping[str, Scores], is_correct: np.ndarray | None = None) -> pd.DataFrame:
    """A row for each detector and OOD set, in percent. Every set meets all the in-distribution scores.

    Given which in-distribution images are classified correctly, it has `oscr` too.
    """
    rows: list[dict[str, Any]] = []
    for detector, scores in inside.items():
        for name, others in outside.items():
            kind = "in_domain" if name == IN_DOMAIN_SET else "out_of_domain"
            place = {"detector": detector, "ood_set": name, "ood_kind": kind}
            counts = {"n_id": len(scores), "n_ood": len(others[detector])}
            shares = all_metrics(scores.numpy(), others[detector].numpy())
            if is_correct is not None:
                shares["oscr"] = oscr(scores.numpy(), others[detector].numpy(), is_correct)
            rows.append(place | counts | {key: 100 * share for key, share in shares.items()})
    added = [] if is_correct is None else ["oscr"]
    return pd.DataFrame(rows, columns=["detector", "ood_set", "ood_kind", "n_id", "n_ood", *METRICS, *added])


def compare_classes(inside: Scores, held_out: Scores, classes: Sequence[str], is_correct: np.ndarray) -> pd.DataFrame:
    """The same for each held-out class, under `label`. `classes` has one name for each held-out image."""
    members = pd.Series(classes).groupby(list(classes)).indices
    by_class = {
        name: {detector: scores[rows] for detector, scores in held_out.items()} for name, rows in members.items()
    }
    return compare(inside, by_class, is_correct).drop(columns="ood_kind").rename(columns={"ood_set": "label"})


def summarise(results: pd.DataFrame) -> dict[str, float]:
    """Unweighted means over the sets of each kind, keyed `kind/metric/detector`."""
    return {
        f"{kind}/{metric}/{detector}": float(rows[metric].mean())
        for (detector, kind), rows in results.groupby(["detector", "ood_kind"], sort=False)
        for metric in rows.columns.intersection(_LOGGED)
    }


def by_set(results: pd.DataFrame) -> dict[str, float]:
    """Each set's own figures, keyed `sets/name/metric/detector`."""
    return {
        f"sets/{row['ood_set']}/{metric}/{row['detector']}": row[metric]
        for row in results.to_dict("records")
        for metric in results.columns.intersection(_LOGGED)
    }
