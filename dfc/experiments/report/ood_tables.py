"""The tables of OOD detection."""

from functools import partial

import pandas as pd

from dfc.experiments.report import published
from dfc.experiments.report.labels import (
    ALL,
    ALL_BUT_ROCK,
    DOMAIN_BENCH,
    EIGHT,
    FILTERED,
    LOWER_IS_BETTER,
    TEACHER_DATASETS,
    label,
)
from dfc.experiments.report.statistics import across_seeds, pooled, shared_seeds, wilcoxon_less, with_interval
from dfc.experiments.report.table import PAIRED, Cell, Row, Table, change_cell
from dfc.ood.metrics import METRICS

FIGURES = [*METRICS, "oscr"]
CELL = ["variant", "method", "detector", "ood_kind", "metric"]
_PAPER = "Yang et al., Domain Feature Collapse"
SPREAD = "Mean ± standard deviation across seeds, in percent."


def by_set(results: pd.DataFrame) -> pd.DataFrame:
    """One `value` per run, detector, OOD set and metric. A dataset's target domains count as datasets of their own."""
    keys = ["dataset", "seed", "ood_set", *CELL[:-1]]
    return results.assign(dataset=results["task"]).melt(keys, FIGURES, "metric", "value").dropna(subset="value")


def by_kind(results: pd.DataFrame) -> pd.DataFrame:
    """The same, with the sets of a kind averaged, each at equal weight."""
    return by_set(results).groupby(["dataset", "seed", *CELL])["value"].mean().reset_index()


def with_published(summary: pd.DataFrame) -> pd.DataFrame:
    """Add the paper's figure wherever it has one."""
    figures = published.domain_bench()
    if "ood_set" not in summary:
        figures = figures[figures["ood_set"] == ""].drop(columns="ood_set")
    return summary.merge(figures, how="left")


def ood_tables(results: pd.DataFrame, held_out: pd.DataFrame) -> list[Table]:
    """Those that the runs have rows for, the summaries first."""
    if results.empty:
        return []
    values = by_kind(results)
    parts = values["detector"].str.extract(f"^{FILTERED.pattern}$")
    main = values[parts["percentile"].isna()]
    swept = set(parts.dropna()["inner"])
    family = values[parts["inner"].fillna(values["detector"]).isin(swept)]
    tables = [
        _summary("summary", "Summary", main[main["dataset"] != "rock"]),
        *([_summary("summary_with_rock", "Summary with Rock", main)] if "rock" in set(main["dataset"]) else []),
        _per_dataset(main),
        _per_ood_set(by_set(results)),
        _per_held_out_class(held_out[held_out["detector"].isin(main["detector"])]),
        _per_percentile(family),
        _wilcoxon(main),
        _fused(main),
    ]
    return [table for table in tables if not table.data.empty]


def _papers(values: pd.DataFrame) -> str:
    return f"{_PAPER}{' and arXiv 2603.11269' * ('tgt' in set(values['method']))}, for these same datasets."


def _levels_caption(values: pd.DataFrame) -> str:
    apart = ", apart from PT KNN, which is the filter alone" if "pt_knn" in set(values["detector"]) else ""
    return f"{SPREAD} The best of a column is bold{apart}."


def _per_dataset(values: pd.DataFrame) -> Table:
    data = _mark_best(with_published(across_seeds(values, ["dataset", *CELL])), ["dataset", "ood_kind"])
    layout = (["ood_kind", "detector"], ["dataset"], ["variant", "metric"])
    return Table("per_dataset", "By dataset", _levels_caption(values), data, *layout, source=_papers(values))


def _per_ood_set(values: pd.DataFrame) -> Table:
    data = _mark_best(with_published(across_seeds(values, ["dataset", "ood_set", *CELL])), ["dataset", "ood_set"])
    layout = (["detector"], ["ood_set"], ["dataset", "variant", "metric"])
    return Table("per_ood_set", "By OOD set", _levels_caption(values), data, *layout, source=f"{_PAPER}, Table 3.")


def _per_held_out_class(rows: pd.DataFrame) -> Table:
    keys = ["dataset", "variant", "label", "detector"]
    values = rows.assign(dataset=rows["task"]).melt(keys, FIGURES, "metric", "value")
    caption = f"Each class against the known ones, over the seeds that held it out. {SPREAD}"
    columns, lines = sorted(["label", "detector"], key=lambda key: rows[key].nunique())  # the shorter list goes across
    layout = ([lines], [columns], ["dataset", "variant", "metric"])
    return Table("per_held_out_class", "By held-out class", caption, across_seeds(values, [*keys, "metric"]), *layout)


def _over_datasets(values: pd.DataFrame) -> pd.DataFrame:
    """Means over the datasets, each beside the published figure for those very datasets."""
    figures = published.domain_bench().query("ood_set == ''").set_index([*CELL[1:], "dataset"])["published"].to_dict()
    summary = pooled(values, CELL, "dataset")

    def look_up(row: Row) -> float:
        # The paper's summary differs from the mean of its own per-dataset tables, so it is quoted where it applies.
        cell = tuple(row[key] for key in CELL[1:])
        whole = {ALL_BUT_ROCK: set(DOMAIN_BENCH) - {"rock"}, EIGHT: set(TEACHER_DATASETS)}
        quoted = [
            name for name, members in whole.items() if members == set(row["members"]) and (*cell, name) in figures
        ]
        found = [figures.get((*cell, name), float("nan")) for name in quoted or row["members"]]
        return sum(found) / len(found)

    counts, total = summary["members"].map(len), values["dataset"].nunique()
    return summary.assign(
        published=[look_up(row) for row in summary.to_dict("records")],
        datasets=summary["members"].map(", ".join),
        note=[f"{count} of {total} datasets" if count < total else "" for count in counts],
    ).drop(columns="members")


def _summary(name: str, title: str, values: pd.DataFrame) -> Table:
    datasets = ", ".join(label("dataset", name) for name in sorted(set(values["dataset"])))
    caption = f"{datasets}{', at equal weight' * (values['dataset'].nunique() > 1)}. {_levels_caption(values)}"
    data = _mark_best(_over_datasets(values), ["ood_kind", "datasets"]) if len(values) else values
    return Table(name, title, caption, data, ["detector"], ["variant", "ood_kind"], ["metric"], source=_papers(values))


def _per_percentile(values: pd.DataFrame) -> Table:
    data = with_published(across_seeds(values, ["dataset", *CELL])).assign(note="")
    rest = values[values["dataset"] != "rock"]
    if rest["dataset"].nunique() > 1:
        data = pd.concat([_over_datasets(rest).assign(dataset=ALL_BUT_ROCK), data], ignore_index=True)
    caption = f"The number after DF is the percentile of the filter's threshold; DF alone has the run's own. {SPREAD}"
    layout, source = (["detector"], ["variant", "ood_kind"], ["dataset", "metric"]), f"{_PAPER}, Tables 10 and 11."
    return Table("per_percentile", "By filter percentile", caption, data, *layout, source=source)


def _mark_best(summary: pd.DataFrame, within: list[str]) -> pd.DataFrame:
    loss = summary["mean"].round(1) * summary["metric"].isin(LOWER_IS_BETTER).map({True: 1, False: -1})
    loss = loss.where(summary["detector"] != "pt_knn")
    rivals = loss.groupby([summary[key] for key in ("variant", "metric", *within)])
    return summary.assign(best=(loss == rivals.transform("min")) & (rivals.transform("count") > 1))


def _paired(values: pd.DataFrame, pairs: list[tuple[str, str]]) -> pd.DataFrame:
    """Each seed's FPR@95 under a detector, less that under its baseline."""
    fpr = values[values["metric"] == "fpr95"]
    baselines = fpr.rename(columns={"detector": "baseline", "value": "baseline_value"})
    rows = fpr.merge(pd.DataFrame(pairs, columns=["detector", "baseline"], dtype="str")).merge(baselines)
    return rows.assign(value=rows["value"] - rows["baseline_value"])


def _wilcoxon(values: pd.DataFrame) -> Table:
    pairs = [(f"df_{name}", name) for name in set(values["detector"])]
    groups = _paired(values[values["ood_kind"] == "out_of_domain"], pairs).groupby(["dataset", *CELL, "baseline"])
    data = groups["value"].agg(
        mean_difference="mean",
        n="count",
        improved=lambda changes: int((changes.round(9) < 0).sum()),
        p=lambda changes: wilcoxon_less(changes.to_numpy()),
    )
    data = data.reset_index()
    # Table 12 prints 0.03 in every cell, and its caption gives the exact figure.
    tested = with_published(data)["published"].notna() & (data["detector"] == "df_knn")
    data["published"] = tested.map({True: 0.03125, False: float("nan")})

    intervals = with_interval(groups["value"].agg(mean="mean", sd="std", n="count").reset_index(drop=True))
    data = data.join(intervals[["low", "high"]])

    def p_cell(row: Row) -> Cell:
        quoted = f"{row['published']:g}" if pd.notna(row["published"]) else ""
        too_few = "too few seeds" if 0.5 ** row["n"] >= 0.05 else ""
        return Cell(f"{row['p']:.4g}", note=too_few, published=quoted, bold=row["p"] < 0.05)

    parts = {
        "Change in FPR@95 ↓": lambda row: change_cell(row | {"mean": row["mean_difference"]}),
        "Seeds improved": lambda row: Cell(f"{row['improved']} of {row['n']}"),
        "p": p_cell,
    }
    caption = (
        f"Out-of-domain FPR@95 with the filter minus that without it. {PAIRED} p is the one-sided Wilcoxon signed-rank "
        "test, uncorrected. Fewer than five seeds cannot reach 0.05."
    )
    title, source = "Does the filter help?", f"{_PAPER}, Table 12."
    return Table("wilcoxon", title, caption, data, ["dataset"], ["variant"], ["detector"], parts=parts, source=source)


def _fused(values: pd.DataFrame) -> Table:
    keys = [*CELL, "baseline"]
    changes = _paired(values, [("fused", "df_knn"), ("fused", "df_mahalanobis_pp")])
    overall = shared_seeds(changes, keys, "dataset").assign(dataset=ALL)
    overall = overall if changes["dataset"].nunique() > 1 else overall[:0]
    data = with_interval(across_seeds(pd.concat([changes, overall]), ["dataset", *keys]))

    cell = partial(change_cell, digits=2)
    caption = f"FPR@95 ↓ of the fused detector minus that of the other detector. {PAIRED}"
    return Table("fused", "Does fusion help?", caption, data, ["dataset"], ["ood_kind", "baseline"], ["variant"], cell)
