"""The table of shifted images of the known classes."""

import pandas as pd

from dfc.experiments.report.ood_tables import CELL, SPREAD
from dfc.experiments.report.statistics import across_seeds
from dfc.experiments.report.table import Table

_METRIC_AND_KIND = {  # of each of shift.csv's figures
    "accuracy": ("accuracy", ""),
    "false_alarms": ("false_alarms", ""),
    "auroc_in_domain": ("shift_auroc", "in_domain"),
    "auroc_out_of_domain": ("shift_auroc", "out_of_domain"),
}


def by_shift(shift: pd.DataFrame) -> pd.DataFrame:
    """One `value` per run, shift and figure. Accuracy has no detector, and a run's target domains are averaged."""
    figures = []
    for column, (metric, kind) in _METRIC_AND_KIND.items():
        rows = shift.assign(dataset=shift["task"], metric=metric, ood_kind=kind, value=shift[column])
        figures.append(rows.assign(detector="") if metric == "accuracy" else rows)
    keys = ["dataset", "seed", *CELL, "shift", "shift_kind"]
    return pd.concat(figures).dropna(subset="value").groupby(keys)["value"].mean().reset_index()


def shift_table(shift: pd.DataFrame) -> Table:
    """Each shift beside the unchanged test images. It may have no rows."""
    data = across_seeds(by_shift(shift), ["dataset", *CELL, "shift"])
    data["view"] = (data["metric"] == "shift_auroc").map({True: "areas", False: "alarms"})
    caption = SPREAD
    if rates := " or ".join(f"{rate:g}%" for rate in sorted(set(shift["false_alarm_rate"].dropna()))):
        caption += (
            f" Each detector's threshold is set for {rates} false alarms on unchanged calibration images. In "
            "full-spectrum AUROC, the shifted images count as known, together with the test images."
        )
    layout = (["metric", "ood_kind", "detector"], ["variant", "shift"], ["view", "dataset"])
    return Table("shift", "Shifted images", caption, data, *layout)
