"""The report's first lines: where a method is better than its baseline, where worse, and where that is unclear."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from dfc.experiments.report.labels import ALL, ALL_EACH_OWN, LOWER_IS_BETTER, label, rank
from dfc.experiments.report.ood_tables import by_kind
from dfc.experiments.report.statistics import paired_change
from dfc.experiments.report.study import Study, some
from dfc.experiments.report.table import Row, Table, excludes_zero, signed

BETTER, WORSE, UNCLEAR = "Better", "Worse", "Unclear"
HOW = (
    "Changes are in points. Better and worse mean that the 95% interval of the change over seeds excludes zero, "
    "which one figure in twenty does by chance. A single seed leaves everything unclear."
)
_ORDER = ["metric", "ood_kind", "shift", "dataset", "detector"]
_MOST_NAMED = 3  # of the unclear figures of one measure


class Finding(NamedTuple):
    """One comparison in words."""

    title: str
    summary: str
    lines: dict[str, str]  # by heading


class _Figure(NamedTuple):
    measure: str  # such as "in-domain FPR@95 with"
    subject: str  # a detector or a test set
    row: Row


def findings(study: Study, tables: Sequence[Table]) -> list[Finding]:
    """Of the methods against their baseline or, in a study with no such pair, of its detectors."""
    by_name = {table.name: table for table in tables}
    if "comparison" in by_name:
        return list(_of_methods(by_name["comparison"], set(study.runs["task"][study.runs["target_domain"] != ""])))
    return list(_of_detectors(study, by_name.get("strongest_baseline")))


def _of_methods(table: Table, targets: set[str]) -> Iterator[Finding]:
    by_dataset = table.data[table.data["metric"].isin(table.metrics) & ~table.data["dataset"].isin([ALL, *targets])]
    for title, rows in table.printed.groupby("comparison"):
        each = dict(list(by_dataset[by_dataset["comparison"] == title].groupby("dataset")))
        records = sorted(rows.to_dict("records"), key=lambda row: [rank(key, row[key]) for key in _ORDER])
        finding = _finding(title, list(each), [_figure(row, names_dataset=len(each) > 1) for row in records])
        if len(each) > 1:
            tallies = (f"{label('dataset', name)}: {_tally(own.to_dict('records'))}" for name, own in each.items())
            finding.lines["By dataset"] = f"{'; '.join(tallies)}."
        differences = [str(one) for one in table.differences if one.comparison == title]
        finding.lines["Settings that differ"] = f"{some(differences, '; ', 8) or 'none'}."
        yield finding


def _of_detectors(study: Study, strongest: Table | None) -> Iterator[Finding]:
    values = by_kind(study.results).query("metric == 'fpr95'")
    plain = values.query("detector == 'knn'").drop(columns="detector").rename(columns={"value": "baseline_value"})
    filtered = values.query("detector == 'df_knn'").merge(plain)
    changes = [paired_change(filtered, ["variant", "detector", "ood_kind"], "dataset").assign(rival="KNN")]
    if strongest is not None:
        is_alone = strongest.data.groupby("variant")["dataset"].transform("nunique") == 1
        overall = strongest.data[(strongest.data["dataset"] == ALL_EACH_OWN) | is_alone]
        changes.append(overall.assign(rival="the strongest baseline"))
    for variant, rows in pd.concat(changes).assign(metric="fpr95", shift="").groupby("variant"):
        figures = [
            _Figure(f"{_measure(row)}, compared with {row['rival']}, for", label("detector", row["detector"]), row)
            for row in rows.to_dict("records")
        ]
        datasets = sorted(set(study.results["task"][study.results["variant"] == variant]))
        yield _finding(f"The detectors of {label('variant', variant)}", datasets, figures)


def _figure(row: Row, *, names_dataset: bool) -> _Figure:
    where = f" on {label('dataset', row['dataset'])}" if names_dataset and row["dataset"] != ALL else ""
    shift: str = {"test": "the test images", "target": "the target domain"}.get(row["shift"]) or row["shift"]
    if not row["detector"]:
        return _Figure(f"{_measure(row)}{where} for", shift, row)
    under = f" for {shift}" if shift else ""
    return _Figure(f"{_measure(row)}{where}{under} with", label("detector", row["detector"]), row)


def _measure(row: Row) -> str:
    metric = label("metric", row["metric"]).rstrip(" ↓↑")
    metric = metric[0].lower() + metric[1:] if metric[1].islower() else metric
    return f"{label('ood_kind', row['ood_kind']).lower()} {metric}".strip()


def _finding(title: str, datasets: list[str], figures: list[_Figure]) -> Finding:
    seeds = sorted({int(figure.row["n"]) for figure in figures})
    where = f"on {label('dataset', datasets[0])}" if len(datasets) == 1 else f"over {len(datasets)} datasets"
    count = f"{seeds[0]} seed{'s' * (seeds[0] != 1)}" if len(seeds) == 1 else f"{seeds[0]} to {seeds[-1]} seeds"
    summary = f"{where}, with {count}: {_tally([figure.row for figure in figures])}."
    return Finding(title, summary, {verdict: _line(figures, verdict) for verdict in (BETTER, WORSE, UNCLEAR)})


def _line(figures: list[_Figure], verdict: str) -> str:
    """Clear changes are all named, with their size. Many unclear ones are only counted."""
    phrases = []
    for measure in dict.fromkeys(figure.measure for figure in figures):
        every = [figure for figure in figures if figure.measure == measure]
        own = [figure for figure in every if _verdict(figure.row) == verdict]
        if verdict == UNCLEAR and len(own) > _MOST_NAMED and own[0].row["detector"]:
            phrases.append(f"{measure} {'all' if len(own) == len(every) else 'the other'} {len(own)} detectors")
        elif own:
            phrases.append(f"{measure} " + ", ".join(f"{one.subject} ({signed(one.row['mean'])})" for one in own))
    return f"{'; '.join(phrases) or 'nowhere'}."


def _tally(rows: list[Row]) -> str:
    counts = Counter(map(_verdict, rows))
    return f"{counts[BETTER]} better, {counts[WORSE]} worse and {counts[UNCLEAR]} unclear"


def _verdict(row: Row) -> str:
    if not excludes_zero(row):
        return UNCLEAR
    return BETTER if (row["mean"] < 0) == (row["metric"] in LOWER_IS_BETTER) else WORSE


def as_lines(found: Sequence[Finding]) -> list[str]:
    """For a terminal."""
    lines = []
    for finding in found:
        lines += [f"{finding.title}, {finding.summary}", *(f"  {name}: {text}" for name, text in finding.lines.items())]
    return lines
