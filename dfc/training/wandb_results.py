"""A run's final results in W&B, kept equal to those that `dfc report` reads. No image is ever uploaded."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from dfc.common.csv_cells import from_cell
from dfc.evaluation import distributions, meter, shift_table
from dfc.evaluation.outcome import Outcome
from dfc.ood.results import by_set, summarise
from dfc.runs.folder import RunFolder
from dfc.runs.record import RunRecord
from dfc.training.wandb_session import WandbSession, is_logged

ROC_COLUMNS, HISTOGRAM_COLUMNS = ["detector", "known_flagged", "ood_caught"], ["images", "score", "percent"]
_ROC_POINTS = np.concatenate([np.linspace(0, 5, 21), np.linspace(6, 100, 48)])  # good detectors differ early


def update(folder: RunFolder, earlier: RunRecord | None = None) -> None:
    """Reopen a run that has been evaluated again. `earlier` is its record from before."""
    if is_logged(folder):
        finish(WandbSession(folder), earlier)


def finish(session: WandbSession, earlier: RunRecord | None, exit_code: int = 0) -> None:
    """Show the results that are in the run's folder, all of them: an offline part replaces the whole summary."""
    with session.shielded() as run:
        if run is not None and not exit_code and session.folder.table("accuracy").exists():
            outcome = Outcome.read(session.folder)
            figures = outcome.metrics() | ({} if outcome.results is None else _prefixed(by_set(outcome.results)))
            charts = dict(_tables_and_charts(outcome))
            for key in set(_earlier_keys(session.folder)) - {*figures, *charts, *(f"{key}_table" for key in charts)}:
                del run.summary[key]  # a detector or a set that is gone would stay in the dashboard's means
            run.summary.update(_last_of_training(session.folder) | figures)
            run.log(charts)
    for repeat in session.finish(exit_code, earlier):
        update(repeat)


def forget_earlier_figures(session: WandbSession) -> None:
    """For a finished run that trains on."""
    with session.shielded() as run:
        for key in set(_earlier_keys(session.folder)) if run is not None else ():
            if key.startswith("test"):  # W&B would also drop a table that is logged under a deleted key
                del run.summary[key]


def _last_of_training(folder: RunFolder) -> dict[str, float]:
    if not folder.table("metrics").exists():
        return {}
    return pd.read_csv(folder.table("metrics")).ffill().iloc[-1].filter(regex="^(train|val)/").to_dict()


def _prefixed(figures: dict[str, float]) -> dict[str, float]:
    return {f"test_ood/{key}": value for key, value in figures.items()}


def _earlier_keys(folder: RunFolder) -> Iterator[str]:
    for file in folder.path.glob("earlier/*/results.csv"):
        results = pd.read_csv(file, converters={"detector": from_cell, "ood_set": from_cell})
        yield from _prefixed(summarise(results) | by_set(results))
        yield from (f"scores/{name}_table" for name in results["detector"])
        yield from ("results", "held_out", *(f"roc/{kind}_table" for kind in distributions.GROUP_OF_KIND))
    for file in folder.path.glob("earlier/*/shift.csv"):
        yield from shift_table.metrics_of(pd.read_csv(file, converters={"detector": from_cell, "shift": from_cell}))
        yield "shift"
    for file in folder.path.glob("earlier/*/collapse.csv"):
        yield from (f"test_{key}" for key in meter.metrics_of(pd.read_csv(file)))


def _tables_and_charts(outcome: Outcome) -> Iterator[tuple[str, Any]]:
    import wandb

    def lines(curves: dict[str, tuple[np.ndarray, np.ndarray]], columns: list[str], title: str) -> Any:
        rows = [[name, float(x), float(y)] for name, (xs, ys) in curves.items() for x, y in zip(xs, ys, strict=True)]
        return wandb.plot.line(wandb.Table([*columns], rows), columns[1], columns[2], stroke=columns[0], title=title)

    for name in ("accuracy", "per_class", "results", "held_out", "shift"):
        if (table := getattr(outcome, name)) is not None:
            yield name, wandb.Table(dataframe=table)
    if outcome.scores is None:
        return
    scores, detectors = outcome.scores, outcome.scores.columns.drop(["set", "sample"])
    for kind, group in distributions.GROUP_OF_KIND.items():
        if group in set(distributions.groups_of(scores)):
            curves = {name: distributions.roc(scores, name, group) for name in detectors}
            sampled = {name: (_ROC_POINTS, np.interp(_ROC_POINTS, *curve)) for name, curve in curves.items()}
            yield f"roc/{kind}", lines(sampled, ROC_COLUMNS, f"ROC: {group}, in percent")
    for name in detectors:
        edges, shares = distributions.histograms(scores, name)
        curves = {group: ((edges[1:] + edges[:-1]) / 2, share) for group, share in shares.items()}
        yield f"scores/{name}", lines(curves, HISTOGRAM_COLUMNS, f"Known against OOD scores: {name}")
