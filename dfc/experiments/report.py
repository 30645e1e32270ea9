"""Writing a study out: its tables in three formats, and one self-contained page."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2

from dfc import __version__
from dfc.experiments import formats
from dfc.experiments.dot_plots import dot_plots, featured
from dfc.experiments.figures import score_charts
from dfc.experiments.gain_tables import gain_tables
from dfc.experiments.glossary import OURS, OURS_CAVEAT, glossary
from dfc.experiments.labels import KINDS, label, rank
from dfc.experiments.model_tables import model_tables
from dfc.experiments.ood_tables import by_kind, ood_tables, with_published
from dfc.experiments.report_folder import replace_report
from dfc.experiments.study import KEYS, Study
from dfc.experiments.table import Table
from dfc.progress import progress_bar
from dfc.runs.folder import RunFolder


def write_report(study: Study, out: Path, title: str) -> list[Table]:
    """Replace the report in `out`, and no other file there."""
    tables = study_tables(study)
    bullets = [f"- {formats.escape_markdown(line)}" for line in [*_method(study), *study.notes]]
    if entries := _glossary(study):
        bullets += ["", "## The detectors", ""]
        bullets += [f"- **{formats.escape_markdown(name)}**: {text}" for name, text in entries.items()]
    files = {
        "report.md": "\n".join(
            [f"# {formats.escape_markdown(title)}\n", *bullets, "", *map(formats.to_markdown, tables)]
        ),
        "runs.csv": formats.to_csv(study.runs[[*KEYS, "held_out_classes", "ood_sets", "run"]]),
    }
    for table in tables:
        files[f"{table.name}.csv"] = formats.to_csv(table.data)
        alone = _standing_alone(table, study)
        files[f"{table.name}.md"] = formats.to_markdown(alone)
        files[f"{table.name}.tex"] = formats.to_latex(alone)
    replace_report(out, _page(study, tables, title), files)
    return tables


def study_tables(study: Study) -> list[Table]:
    """Those that the runs have rows for."""
    return [
        *ood_tables(study.results),
        *gain_tables(study.results, study.custom_detectors),
        *model_tables(study.accuracy, study.collapse),
    ]


def _standing_alone(table: Table, study: Study) -> Table:
    """A table's own file is read without the report's notes."""
    if not any(pane.quotes_published for pane in table.panes):
        return table
    return replace(table, caption=" ".join([table.caption, *study.unlike_published]))


def _trainings(study: Study) -> list[str]:
    """A line for each network and budget, with the methods that have it."""
    methods = study.runs[study.runs["training"] != ""].groupby("training")["method"].unique()
    return [
        f"{' and '.join(label('method', name) for name in names)}: {training}." for training, names in methods.items()
    ]


def _glossary(study: Study) -> dict[str, str]:
    return glossary(study.results["detector"], study.custom_detectors)


def _method(study: Study) -> list[str]:
    """What a reader needs who has report.md alone."""
    versions, rules = (sorted(set(study.runs[key])) for key in ("version", "checkpoint_chosen_by"))
    return [
        f"Reported by dfc {__version__}, from runs of dfc {', '.join(versions)}.",
        "FPR@95 is the share of known images flagged when 95% of the OOD images are: OOD is the positive class.",
        f"The checkpoint that is tested was chosen by: {'; '.join(rules)}.",
        *_trainings(study),
    ]


def _page(study: Study, tables: list[Table], title: str) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dfc.experiments"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("index.html").render(
        title=title,
        version=__version__,
        runs=study.runs.to_dict("records"),
        notes=study.notes,
        trainings=_trainings(study),
        tables=tables,
        headlines=_headlines(tables),
        glossary=_glossary(study),
        ours=[
            label("detector", name) for name in OURS if name in set(study.results["detector"]) - study.custom_detectors
        ],
        ours_caveat=OURS_CAVEAT,
        label=label,
        **_figures(study),
    )


def _headlines(tables: list[Table]) -> list[dict[str, Any]]:
    """For each method in the summary, KNN's FPR@95 without and with the filter."""
    if not tables or not tables[0].name.startswith("summary"):
        return []
    cards = []
    for method, rows in tables[0].data.query("metric == 'fpr95' and detector in ['knn', 'df_knn']").groupby("method"):
        means = rows.pivot(index="ood_kind", columns="detector", values="mean").reindex(list(KINDS)[::-1]).dropna()
        if means.shape[1] == 2 and rows.groupby("ood_kind")["datasets"].nunique().max() == 1:
            changes = [(KINDS[kind], pair["knn"], pair["df_knn"]) for kind, pair in means.iterrows()]
            datasets = [label("dataset", name) for name in max(rows["datasets"], key=len).split(", ")]
            cards.append({"method": method, "changes": changes, "datasets": ", ".join(datasets)})
    return sorted(cards, key=lambda card: rank("method", card["method"]))


def _figures(study: Study) -> dict[str, list[dict[str, Any]]]:
    rows = with_published(by_kind(study.results).query("metric == 'fpr95'"))
    methods = sorted(set(rows["method"]), key=lambda name: rank("method", name))
    seeds = []
    for method in methods:
        own = rows[rows["method"] == method]
        plots = dot_plots(own[own["detector"].isin(list(featured(own)))])
        seeds.append({"choice": [label("method", method)], "plots": plots})
    groups = sorted(
        rows.groupby(["dataset", "method"]), key=lambda item: list(map(rank, ("dataset", "method"), item[0]))
    )
    details = []
    with progress_bar("Drawing", len(groups), "figures") as bar:
        for (task, method), group in groups:
            runs = study.runs[(study.runs["task"] == task) & (study.runs["method"] == method)]
            folders = {run.seed: RunFolder(run.folder) for run in runs.itertuples()}
            seed = min((seed for seed, run in folders.items() if run.table("scores").exists()), default=None)
            scores = None if seed is None else folders[seed].checked_result("scores")
            charts = [] if scores is None else score_charts(scores, featured(group))
            choice = [label("dataset", task), label("method", method)]
            details.append({"choice": choice, "seed": seed, "plots": dot_plots(group), "charts": charts})
            bar.update()
    return {"seeds": seeds, "details": details}
