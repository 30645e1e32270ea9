"""Which charts a study gets, and their files."""

import base64
import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from dfc.common.progress import progress_bar
from dfc.experiments.report import figures
from dfc.experiments.report.choices import Choices
from dfc.experiments.report.comparisons import baselines
from dfc.experiments.report.labels import ALL, label, rank
from dfc.experiments.report.model_tables import SAME_TEST
from dfc.experiments.report.ood_tables import by_kind, with_published
from dfc.experiments.report.study import Study
from dfc.experiments.report.table import Table
from dfc.runs.folder import RunFolder


def gallery(study: Study, tables: list[Table], choices: Choices) -> tuple[list[dict[str, Any]], dict[str, str | bytes]]:
    """The page's panes of figures, and the PDF files by name."""
    groups = sorted(
        _charts(study, tables, choices), key=lambda group: (rank("dataset", group[0]), rank("variant", group[1]))
    )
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


def _charts(study: Study, tables: list[Table], choices: Choices) -> Iterator[tuple[str, str, list[figures.Chart]]]:
    rows = with_published(by_kind(study.results).query("metric == 'fpr95'"))
    rows = rows if choices.shows_published else rows.assign(published=float("nan"))
    changes = next((table.data.query("metric == 'fpr95'") for table in tables if table.name == "comparison"), None)
    groups = dict(list(rows.groupby(["dataset", "variant"])))
    groups |= {(ALL, variant): own for variant, own in rows.groupby("variant") if own["dataset"].nunique() > 1}
    drawn = {key: choices.detectors or figures.featured(own, study.custom_detectors) for key, own in groups.items()}
    colours = figures.colours_of(set().union(*drawn.values()))
    baseline_of = baselines(study.runs, choices.baseline)

    for (task, variant), own in groups.items():
        detectors = drawn[task, variant]
        charts = list(figures.seed_charts(own[own["detector"].isin(detectors)] if task == ALL else own, colours))
        if changes is not None:
            compared = changes[changes["variant"] == variant]
            # One dataset with several target domains has their mean under its own name.
            is_one = task == ALL and ALL not in set(compared["dataset"]) and study.runs["dataset"].nunique() == 1
            name = study.runs["dataset"].iloc[0] if is_one else task
            charts += figures.change_charts(compared[compared["dataset"] == name], colours)
        if scored := _lowest_seed(study.runs[study.runs["task"] == task], variant, baseline_of):
            run, baseline, seed = scored
            charts += figures.score_charts(run, baseline, {name: colours[name] for name in detectors}, seed)
        yield task, variant, charts


def _lowest_seed(
    runs: pd.DataFrame, variant: str, baseline_of: dict[str, str]
) -> tuple[figures.Scored, figures.Scored | None, int] | None:
    """A variant's scores and its baseline's on the same images, for the lowest seed that has both, or else its own."""

    def scores_of(run: pd.Series) -> figures.Scored | None:
        path = RunFolder(run["folder"]).checked_result("scores")
        return figures.Scored(run["variant"], path) if path else None

    alone = None
    same_images = [*SAME_TEST, "ood_sets", "ood_fingerprint"]
    for _, run in runs[runs["variant"] == variant].sort_values("seed").iterrows():
        if own := scores_of(run):
            alone = alone or (own, None, run["seed"])
            if variant == baseline_of[run["dataset"]]:
                break
            is_paired = (runs["variant"] == baseline_of[run["dataset"]]) & (runs[same_images] == run[same_images]).all(
                axis=1
            )
            if is_paired.any() and (theirs := scores_of(runs[is_paired].iloc[0])):
                return own, theirs, run["seed"]
    return alone
