"""Paired comparisons: a detector against the strongest baseline, and a method against the one that it builds on."""

from collections.abc import Callable, Collection
from dataclasses import replace

import pandas as pd

from dfc.experiments import published
from dfc.experiments.glossary import OURS, OURS_CAVEAT, base_of
from dfc.experiments.labels import ALL, ALL_EACH_OWN, EIGHT, TEACHER_DATASETS, label
from dfc.experiments.ood_tables import by_kind
from dfc.experiments.statistics import paired_change
from dfc.experiments.table import PAIRED, Cell, Row, Table, change_cell, figure_cell
from dfc.experiments.variants import Variant

SAME_TEST = ["dataset", "seed", "held_out_classes", "data_fingerprint"]  # what two runs share if they are a pair
_OVERALL = (
    "A mean over datasets averages each seed over them first, so its interval says how the seeds vary on these "
    "datasets, and nothing of other datasets."
)


def pair_methods(rows: pd.DataFrame, on: list[str], baseline_of: Callable[[Variant], Variant]) -> pd.DataFrame:
    """The rows whose variant has a baseline that was run alike in `on`, with `baseline` and `baseline_value`."""
    names = {"variant": "wanted", "method": "baseline", "value": "baseline_value"}
    baselines = rows[[*on, *names]].rename(columns=names)
    pairs = rows.assign(wanted=rows["variant"].map(baseline_of).astype("object")).merge(baselines)
    return pairs[pairs["method"] != pairs["baseline"]].drop(columns="wanted")


def in_place_of(recipe: str, baseline: str) -> Callable[[Variant], Variant]:
    """Gives each variant of one method the same variant of another as its baseline."""
    return lambda variant: replace(variant, recipe=baseline) if variant.recipe == recipe else variant


def with_overall(pairs: pd.DataFrame, keys: list[str], name: str = ALL) -> pd.DataFrame:
    """The change over all the datasets, where there are several."""
    overall = paired_change(pairs, keys, "dataset")
    return overall[overall["members"] > 1].assign(dataset=name)


def gain_tables(results: pd.DataFrame, custom: Collection[str]) -> list[Table]:
    """Those that the runs have rows for. `custom` names the users' own detectors."""
    if results.empty:
        return []
    values = by_kind(results).query("metric == 'fpr95'")
    tables = [_strongest_baseline(values, custom)]
    if "tgt" in set(results["recipe"]):
        about = results.assign(dataset=results["task"])[[*SAME_TEST, "method", "variant", "ood_sets"]]
        tables.append(_teacher(values.merge(about.drop_duplicates())))
    return [table for table in tables if not table.data.empty]


def _strongest_baseline(values: pd.DataFrame, custom: Collection[str]) -> Table:
    keys = ["method", "detector", "ood_kind"]
    ours = set(OURS) - set(custom)
    rivals = values[~values["detector"].map(base_of).isin(ours)]
    rivals = rivals.rename(columns={"detector": "baseline", "value": "baseline_value"})
    contenders = values[values["detector"].isin(ours) | values["detector"].map(base_of).isin(custom)]
    pairs = contenders.merge(rivals)
    pairs = pairs[pairs["baseline"].map(base_of) != pairs["detector"].map(base_of)]

    each = _with_strongest(pairs, contenders, [*keys, "dataset"])
    overall = _with_strongest(pairs, contenders, keys)
    data = pd.concat(
        [
            paired_change(each, ["dataset", *keys, "baseline"], "dataset"),
            with_overall(overall, [*keys, "baseline"]),
            with_overall(each, keys, ALL_EACH_OWN).assign(baseline=""),
        ],
        ignore_index=True,
    )

    def baseline_cell(row: Row) -> Cell:
        return replace(figure_cell("baseline_mean")(row), note=label("detector", row["baseline"]))

    caption = (
        "FPR@95 in percent of a detector, and of the baseline with the lowest mean. The baselines are all the "
        "detectors that every one of its runs has, except dfc's own three. The strongest is picked on these same test "
        f"images, which favours it. {PAIRED} Negative favours the detector. {_OVERALL} {OURS_CAVEAT}"
    )
    parts = {"FPR@95": figure_cell("own_mean"), "Baseline": baseline_cell, "Change": change_cell}
    title = "Against the strongest baseline"
    return Table(
        "strongest_baseline", title, caption, data, ["ood_kind", "dataset"], [], ["method", "detector"], parts=parts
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


def _teacher(values: pd.DataFrame) -> Table:
    keys = ["method", "baseline", "detector", "ood_kind"]
    pairs = pair_methods(values, [*SAME_TEST, "ood_sets", "detector", "ood_kind"], in_place_of("tgt", "ce_resnet"))
    eight = with_overall(pairs[pairs["dataset"].isin(TEACHER_DATASETS)], keys, EIGHT)
    eight = eight[eight["members"] == len(TEACHER_DATASETS)]
    data = pd.concat([paired_change(pairs, ["dataset", *keys], "dataset"), with_overall(pairs, keys), eight])

    quoted = published.teacher_guided().pivot(index=["dataset", *keys[2:]], columns="recipe", values="published")
    quoted = quoted.rename(columns={"tgt": "published", "ce_resnet": "baseline_published"}).reset_index()
    # The published means get rows of their own where the runs have none, and never stand beside other datasets' means.
    methods = values.loc[values["recipe"] == "tgt", ["method"]].drop_duplicates()
    unmeasured = methods.merge(quoted.loc[quoted["dataset"] == EIGHT, ["dataset", *keys[2:]]], how="cross").assign(n=0)
    data = pd.concat([data, unmeasured]).drop_duplicates(["dataset", "method", *keys[2:]]).merge(quoted, how="left")

    caption = (
        "FPR@95 in percent with teacher-guided training (TGT), and with plain cross-entropy (CE ResNet) on the same "
        f"classes, each with its own settings. {PAIRED} Negative favours the teacher. {_OVERALL} Published: arXiv "
        "2603.11269, for ResNet-50; its eight datasets are "
        f"{', '.join(label('dataset', name) for name in TEACHER_DATASETS)}."
    )
    parts = {
        "With teacher": figure_cell("own_mean", "published"),
        "Without": figure_cell("baseline_mean", "baseline_published"),
        "Change": change_cell,
    }
    title = "Does the teacher help?"
    return Table("teacher", title, caption, data, ["ood_kind", "detector"], [], ["method", "dataset"], parts=parts)
