"""Writing a study out: its tables in three formats, its figures as PDF, and one page that holds them all."""

import base64
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from dfc import __version__
from dfc.experiments.report import figures, formats
from dfc.experiments.report.comparisons import comparison, strongest_baseline
from dfc.experiments.report.glossary import caveat, glossary
from dfc.experiments.report.labels import ALL, KINDS, label, rank
from dfc.experiments.report.model_tables import model_tables
from dfc.experiments.report.ood_tables import FIGURES, by_kind, ood_tables, with_published
from dfc.experiments.report.study import KEYS, Study
from dfc.experiments.report.table import Table
from dfc.outputs import check_folder, csv_text, digest_of, render, write_folder
from dfc.progress import progress_bar
from dfc.runs.folder import RunFolder

_KIND, _PAGE, _DIGITS = "a report", "index.html", "%.10g"


def write_report(study: Study, tables: list[Table], out: Path, title: str) -> None:
    """Replace the report in `out`, and no other file there."""
    methods, meanings = _methods(study), glossary(study.results["detector"], study.custom_detectors)
    lines = [f"# {formats.escape_markdown(title)}", ""]
    lines += [f"- {formats.escape_markdown(line)}" for line in [*methods, *study.notes]]
    if meanings:
        lines += ["", "## The detectors", ""]
        lines += [f"- **{formats.escape_markdown(name)}**: {text}" for name, text in meanings.items()]
    files: dict[str, str | bytes] = {
        "report.md": "\n".join([*lines, "", *map(formats.to_markdown, tables)]),
        "runs.csv": _csv(study.runs[[*KEYS, "held_out_classes", "ood_sets", "run", "commits"]]),
        "per_seed.csv": _csv(_per_seed(study)),
    }
    for table in tables:
        # A table's own file is read without the report's notes.
        alone = replace(table, source=" ".join([table.source, *study.unlike_published]).strip())
        files[f"{table.name}.csv"] = _csv(table.data)
        files |= {f"{table.name}.md": formats.to_markdown(alone), f"{table.name}.tex": formats.to_latex(alone)}
    check_folder(out, _KIND, [_PAGE, *files], _unlisted(out))  # before the figures, which are slow
    gallery, drawings = _gallery(study, tables)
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
        gallery=gallery,
        label=label,
    )
    write_folder(out, _KIND, files | drawings | {_PAGE: page}, _unlisted(out))


def study_tables(study: Study, baseline: str | None = None) -> list[Table]:
    """Those that the runs have rows for. `baseline` is the method that the others are compared with."""
    detection = ood_tables(study.results, study.held_out)
    summaries = [table for table in detection if table.name.startswith("summary")]
    tables = [*summaries, comparison(study, baseline), *detection[len(summaries) :]]
    tables += [strongest_baseline(study.results, study.custom_detectors)] if detection else []
    return [table for table in (*tables, *model_tables(study)) if not table.data.empty]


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
    rows = pd.concat([accuracy, detection, classes]).melt(columns, ["accuracy", *FIGURES], "metric", "value")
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
    return [
        *(f"{' and '.join(label('variant', name) for name in names)}: {how}." for how, names in trainings.items()),
        f"The checkpoint that is tested was chosen by: {'; '.join(rules)}.",
        f"{metrics if len(study.results) else ''}↓ means that lower is better, and ↑ that higher is.",
        f"Reported by dfc {__version__}, from runs of dfc {', '.join(versions)}.",
    ]


def _headlines(tables: list[Table]) -> list[dict[str, Any]]:
    """For each method in the summary, KNN's FPR@95 without and with the filter."""
    if not tables or not tables[0].name.startswith("summary"):
        return []
    cards = []
    for variant, rows in tables[0].data.query("metric == 'fpr95' and detector in ['knn', 'df_knn']").groupby("variant"):
        means = rows.pivot(index="ood_kind", columns="detector", values="mean").reindex(list(KINDS)[::-1]).dropna()
        if means.shape[1] == 2 and rows.groupby("ood_kind")["datasets"].nunique().max() == 1:
            changes = [(KINDS[kind], pair["knn"], pair["df_knn"]) for kind, pair in means.iterrows()]
            datasets = [label("dataset", name) for name in max(rows["datasets"], key=len).split(", ")]
            cards.append({"variant": variant, "changes": changes, "datasets": ", ".join(datasets)})
    return sorted(cards, key=lambda card: rank("variant", card["variant"]))


def _gallery(study: Study, tables: list[Table]) -> tuple[list[dict[str, Any]], dict[str, str | bytes]]:
    """The page's panes of figures, and the PDF files by name."""
    groups = sorted(_charts(study, tables), key=lambda group: (rank("dataset", group[0]), rank("variant", group[1])))
    panes, files = [], dict[str, str | bytes]()
    with progress_bar("Drawing", sum(len(charts) for *_, charts in groups), "figures") as bar:
        for task, variant, charts in groups:
            choice, shown = [label("dataset", task), label("variant", variant)], []
            for chart in charts:
                pictures, words = chart.render(", ".join(choice)), (task, variant, chart.name)
                stem = "-".join(re.sub(r"[^a-z0-9-]+", "_", word.lower()).strip("_")[:60] for word in words)
                name = f"figures/{stem}-{len(files)}.pdf" if f"figures/{stem}.pdf" in files else f"figures/{stem}.pdf"
                files[name] = pictures["pdf"]
                shown.append({"title": chart.title, "file": name, "svg": base64.b64encode(pictures["svg"]).decode()})
                bar.update()
            panes.append({"choice": choice, "charts": shown})
    return panes, files


def _charts(study: Study, tables: list[Table]) -> Iterator[tuple[str, str, list[figures.Chart]]]:
    rows = with_published(by_kind(study.results).query("metric == 'fpr95'"))
    changes = next((table.data.query("metric == 'fpr95'") for table in tables if table.name == "comparison"), None)

    def compared(task: str, variant: str) -> list[figures.Chart]:
        own = None if changes is None else changes[(changes["dataset"] == task) & (changes["variant"] == variant)]
        return [] if own is None else list(figures.change_charts(own))

    for (task, variant), group in rows.groupby(["dataset", "variant"]):
        charts = [*figures.seed_charts(group), *compared(task, variant)]
        runs = study.runs[(study.runs["task"] == task) & (study.runs["variant"] == variant)]
        for run in runs.sort_values("seed").itertuples():
            if scores := RunFolder(run.folder).checked_result("scores"):
                charts += figures.score_charts(scores, figures.featured(group, study.custom_detectors), run.seed)
                break
        yield task, variant, charts
    for variant, group in rows.groupby("variant"):
        if group["dataset"].nunique() > 1:
            shown = group[group["detector"].isin(list(figures.featured(group, study.custom_detectors)))]
            yield ALL, variant, [*figures.seed_charts(shown), *compared(ALL, variant)]
