"""Writing a study out: its tables in three formats, its figures as PDF, and one page that holds them all."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from dfc import __version__
from dfc.common.outputs import check_folder, csv_text, digest_of, render, write_folder
from dfc.errors import DfcError
from dfc.evaluation.shift_table import FIGURES as SHIFT_FIGURES
from dfc.experiments.report import formats
from dfc.experiments.report.choices import Choices
from dfc.experiments.report.comparisons import MAIN_METRICS, comparison, in_detail
from dfc.experiments.report.findings import HOW, Finding
from dfc.experiments.report.gallery import gallery
from dfc.experiments.report.glossary import caveat, glossary
from dfc.experiments.report.labels import KINDS, label, rank
from dfc.experiments.report.model_tables import model_tables
from dfc.experiments.report.ood_tables import FIGURES, ood_tables
from dfc.experiments.report.shift_tables import shift_table
from dfc.experiments.report.strongest import strongest_baseline
from dfc.experiments.report.study import KEYS, Study
from dfc.experiments.report.table import Table
from dfc.ood.results import IN_TARGET

_KIND, _PAGE, _DIGITS = "a report", "index.html", "%.10g"
_IN_TARGET = (
    "In-target figures set the held-out classes in the unseen domain against its known classes. "
    "In-domain and out-of-domain figures use the source domains' images."
)


def write_report(study: Study, tables: list[Table], found: list[Finding], choices: Choices, out: Path) -> None:
    """Replace the report in `out`, and no other file there."""
    title, per_seed = choices.title, _per_seed(study)
    study = study.with_only(choices.detectors)
    methods, meanings = _methods(study), glossary(study.results["detector"], study.custom_detectors)
    lines = [f"# {formats.escape_markdown(title)}", "", *_findings_in_markdown(found)]
    lines += [f"- {formats.escape_markdown(line)}" for line in [*study.notes, *methods]]
    if meanings:
        lines += ["", "## The detectors", ""]
        lines += [f"- **{formats.escape_markdown(name)}**: {text}" for name, text in meanings.items()]
    files: dict[str, str | bytes] = {
        "report.md": "\n".join([*lines, "", *map(formats.to_markdown, tables)]),
        "runs.csv": _csv(study.runs[[*KEYS, "held_out_classes", "ood_sets", "run", "commits"]]),
        "per_seed.csv": _csv(per_seed),
    }
    for table in tables:
        # A table's own file is read without the report's notes.
        alone = replace(table, source=" ".join([table.source, *study.unlike_published]).strip())
        files[f"{table.name}.csv"] = _csv(table.data)
        files |= {f"{table.name}.md": formats.to_markdown(alone), f"{table.name}.tex": formats.to_latex(alone)}
    check_folder(out, _KIND, [_PAGE, *files], _unlisted(out))  # before the figures, which are slow
    panes, drawings = gallery(study, tables, choices)
    page = render(
        __package__,
        _PAGE,
        title=title,
        runs=study.runs.to_dict("records"),
        notes=study.notes,
        methods=methods,
        tables=tables,
        headlines=_headlines(tables),
        glossary=meanings,
        caveat=caveat(set(study.results["detector"]) - study.custom_detectors, study.runs["dataset"]),
        gallery=panes,
        findings=found,
        how=HOW,
        shows_published=choices.shows_published,
        label=label,
    )
    write_folder(out, _KIND, files | drawings | {_PAGE: page}, _unlisted(out))


def study_tables(whole: Study, choices: Choices) -> list[Table]:
    """Those that the runs have rows for."""
    study = whole.with_only(choices.detectors)
    compared = comparison(study, choices.baseline, choices.metrics or MAIN_METRICS)
    if len(compared.data) and compared.printed.empty:
        known = ", ".join(sorted(set(compared.data["metric"])))
        raise DfcError(f"The methods have none of those --metrics in common. They have: {known}.")
    detection = ood_tables(study.results, study.held_out)
    summaries = [table for table in detection if table.name.startswith("summary")]
    tables = [compared, *summaries, shift_table(study.shift), in_detail(compared), *detection[len(summaries) :]]
    if detection:
        tables.append(strongest_baseline(whole.results, study.custom_detectors, set(study.results["detector"])))
    return [_as_chosen(table, choices) for table in (*tables, *model_tables(study)) if not table.data.empty]


def _as_chosen(table: Table, choices: Choices) -> Table:
    """A table that has none of the chosen metrics keeps its own."""
    if "metric" in table.data and table.data["metric"].isin(choices.metrics).any():
        table = replace(table, metrics=choices.metrics)
    if "published" in table.data and not choices.shows_published:
        table = replace(table, data=table.data.assign(published=float("nan")))
    return table


def _findings_in_markdown(found: list[Finding]) -> list[str]:
    escape, lines = formats.escape_markdown, []
    for finding in found:
        lines += [f"**{escape(finding.title)}**, {escape(finding.summary)}", ""]
        lines += [*(f"- **{name}:** {escape(text)}" for name, text in finding.lines.items()), ""]
    return [*lines, *([HOW, ""] if found else []), "## How to read this", ""]


def _csv(rows: pd.DataFrame) -> str:
    """The files have always called a variant's name `method`, and its method `recipe`."""
    return csv_text(rows.rename(columns={"variant": "method", "method": "recipe"}), _DIGITS)


def _unlisted(out: Path) -> list[str]:
    """The files of a report from before manifests. Its page has their sections, and may list their digests."""
    page = (out / _PAGE).read_text(encoding="utf-8", errors="replace") if (out / _PAGE).is_file() else ""
    if '<input type="checkbox" id="published"' not in page:
        return []
    stems = ["report", "runs", *re.findall(r'<section id="(\w+)">', page)]
    files = [file for stem in stems for suffix in ("csv", "md", "tex") if (file := out / f"{stem}.{suffix}").is_file()]
    listing = re.search(r"<!-- dfc wrote: ([0-9a-f ]*) -->", page)
    return [_PAGE, *(file.name for file in files if not listing or digest_of(file.read_bytes()) in listing[1])]


def _per_seed(study: Study) -> pd.DataFrame:
    """Every figure of every run, one to a row."""
    keys = [*KEYS, "held_out_classes"]
    columns = [*keys, "detector", "set", "kind", "n_id", "n_ood"]
    detection = study.results.rename(columns={"ood_set": "set", "ood_kind": "kind"})
    classes = study.held_out.rename(columns={"label": "set"}).assign(kind="held_out_class")
    accuracy = study.accuracy.rename(columns={"domain": "set", "split": "kind", "n": "n_id"})
    shift = study.shift.rename(columns={"shift": "set", "n": "n_id"}).assign(kind="shift")
    shift_accuracy = shift.drop(columns=["detector", *SHIFT_FIGURES]).drop_duplicates()
    every = pd.concat([accuracy, detection, classes, shift_accuracy, shift.drop(columns="accuracy")])
    rows = every.melt(columns, ["accuracy", *FIGURES, *SHIFT_FIGURES], "metric", "value")
    return rows.dropna(subset="value").sort_values(KEYS, kind="stable")


def _methods(study: Study) -> list[str]:
    """How the figures were made."""
    versions, rules = (sorted(set(study.runs[key])) for key in ("version", "checkpoint_chosen_by"))
    trainings = study.runs[study.runs["training"] != ""].groupby("training")["variant"].unique()
    metrics = (
        "FPR@95 is the share of known images flagged at the threshold that catches 95% of the OOD images: "
        "OOD is the positive class. "
        + "OSCR, the open-set classification rate, is like AUROC, but counts only correctly classified known images. "
        * bool(study.results["oscr"].notna().any())
    )
    targets = [_IN_TARGET] if IN_TARGET in set(study.results["ood_kind"]) else []
    return [
        *(f"{' and '.join(label('variant', name) for name in names)}: {how}." for how, names in trainings.items()),
        f"The checkpoint that is tested was chosen by: {'; '.join(rules)}.",
        f"{metrics if len(study.results) else ''}↓ means that lower is better, and ↑ that higher is.",
        *targets,
        f"Reported by dfc {__version__}, from runs of dfc {', '.join(versions)}.",
    ]


def _headlines(tables: list[Table]) -> list[dict[str, Any]]:
    """For each method in the summary, KNN's FPR@95 without and with the filter."""
    if (summary := next((table for table in tables if table.name.startswith("summary")), None)) is None:
        return []
    cards = []
    for variant, rows in summary.data.query("metric == 'fpr95' and detector in ['knn', 'df_knn']").groupby("variant"):
        means = rows.pivot(index="ood_kind", columns="detector", values="mean").reindex(list(KINDS)[::-1]).dropna()
        if means.shape[1] == 2 and rows.groupby("ood_kind")["datasets"].nunique().max() == 1:
            changes = [(KINDS[kind], pair["knn"], pair["df_knn"]) for kind, pair in means.iterrows()]
            datasets = [label("dataset", name) for name in max(rows["datasets"], key=len).split(", ")]
            cards.append({"variant": variant, "changes": changes, "datasets": ", ".join(datasets)})
    return sorted(cards, key=lambda card: rank("variant", card["variant"]))
