"""Each of dfc's detectors and of the user's own, against its strongest rival."""

from collections.abc import Collection
from dataclasses import replace

import pandas as pd

from dfc.experiments.report.glossary import OURS, base_of, caveat
from dfc.experiments.report.labels import ALL_EACH_OWN, label
from dfc.experiments.report.ood_tables import by_kind
from dfc.experiments.report.statistics import over_datasets, paired_change
from dfc.experiments.report.table import PAIRED, Cell, Row, Table, change_cell, figure_cell


def strongest_baseline(results: pd.DataFrame, custom: Collection[str], shown: Collection[str]) -> Table:
    """dfc's detectors and the users' own, which `custom` names, each less the best of the others.

    Only the `shown` detectors get rows, but every other one is a rival.
    """
    values = by_kind(results).query("metric == 'fpr95'")
    keys = ["variant", "detector", "ood_kind"]
    ours = set(OURS) - set(custom)
    rivals = values[~values["detector"].map(base_of).isin(ours)]
    rivals = rivals.rename(columns={"detector": "baseline", "value": "baseline_value"})
    contenders = values[values["detector"].isin(ours) | values["detector"].map(base_of).isin(custom)]
    contenders = contenders[contenders["detector"].isin(shown)]
    pairs = contenders.merge(rivals)
    pairs = pairs[pairs["baseline"].map(base_of) != pairs["detector"].map(base_of)]

    each = _with_strongest(pairs, contenders, [*keys, "dataset"])
    overall = _with_strongest(pairs, contenders, keys)
    data = pd.concat(
        [
            paired_change(each, ["dataset", *keys, "baseline"], "dataset"),
            over_datasets(overall, [*keys, "baseline"]),
            over_datasets(each, keys, ALL_EACH_OWN).assign(baseline=""),
        ],
        ignore_index=True,
    )

    def baseline_cell(row: Row) -> Cell:
        return replace(
            figure_cell("baseline_mean")(row), note=label("detector", row["baseline"]) or "varies by dataset"
        )

    caption = (
        "In percent. The baseline is the detector with the lowest mean, other than dfc's own. It is picked on the test "
        f"images, which favours it. {PAIRED} {caveat(set(data['detector']) & ours, results['dataset'])}"
    ).strip()
    parts = {"FPR@95 ↓": figure_cell("own_mean"), "Baseline": baseline_cell, "Change": change_cell}
    title = "Against the strongest baseline"
    return Table(
        "strongest_baseline", title, caption, data, ["ood_kind", "dataset"], [], ["variant", "detector"], parts=parts
    )


def _with_strongest(pairs: pd.DataFrame, contenders: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """The pairs of each group's strongest baseline. One that missed some of the runs might have had easy ones."""
    runs = contenders.groupby(keys).size().rename("runs")
    found = pairs.groupby([*keys, "baseline"])["value"].transform("size")
    complete = pairs[found == pairs.join(runs, on=keys)["runs"]]
    by_dataset = complete.groupby(list(dict.fromkeys([*keys, "baseline", "dataset"])))["baseline_value"].mean()
    means = by_dataset.groupby([*keys, "baseline"]).mean().reset_index()
    strongest = means.sort_values(["baseline_value", "baseline"]).drop_duplicates(keys)
    return complete.merge(strongest[[*keys, "baseline"]])
