"""The W&B workspace that compares seeds."""

from collections.abc import Sequence
from typing import Any, cast

import wandb
import wandb_workspaces.reports.v2 as wr
import wandb_workspaces.workspaces as ws
from wandb.sdk.lib.service.service_connection import WandbApiFailedError

from dfc.errors import DfcError
from dfc.experiments.report.labels import KINDS, label
from dfc.ood.suite import DEFAULT_NAMES
from dfc.training.wandb_results import HISTOGRAM_COLUMNS, ROC_COLUMNS

# A group differs in the seed alone, so its band is the spread across seeds.
GROUPS = ("dataset", "method", "target_domain", "settings")
CURVES = ("knn", "pt_knn", "df_knn")
_OF_EVERY_RUN = ("in_domain", "out_of_domain")
MAX_RUNS = 200  # W&B's default of 10 would cut a grid short
# The runs that `dfc report` counts, and those still training. A killed run cannot say so itself; W&B sees it crash.
_COUNTED = "Config('counted') != False and Metric('State') in ['finished', 'running']"

Panel = wr.LinePlot | wr.BarPlot | wr.CustomChart


def _curve(title: str, key: str, x: str = "epoch") -> wr.LinePlot:
    return wr.LinePlot(title=title, x=x, y=[key], groupby_aggfunc="mean", groupby_rangefunc="stddev")


def _bars(title: str, keys: list[str]) -> wr.BarPlot:
    limits: dict[str, Any] = {"max_runs_to_show": MAX_RUNS, "max_bars_to_show": MAX_RUNS * len(keys)}
    return wr.BarPlot(title=title, metrics=[*keys], groupby_aggfunc="mean", groupby_rangefunc="stddev", **limits)


def _lines(title: str, key: str, columns: list[str]) -> wr.CustomChart:
    return wr.CustomChart(
        query={"summaryTable": {"tableKey": f"{key}_table"}},
        chart_name="wandb/line/v0",
        chart_fields=dict(zip(("stroke", "x", "y"), columns, strict=True)),
        chart_strings={"title": title},
    )


def _literal(name: str) -> str:
    # The library rewrites a filter as text before it parses it, which would alter quotes and operators in a name.
    return "'" + "".join(letter if letter.isalnum() else f"\\U{ord(letter):08x}" for letter in name) + "'"


def build_workspace(
    entity: str,
    project: str = "dfc",
    name: str = "Seeds compared",
    *,
    datasets: Sequence[str] = (),
    detectors: Sequence[str] = DEFAULT_NAMES,
    curves: Sequence[str] = CURVES,
    sets: Sequence[str] = (),
    shifts: Sequence[str] = (),
) -> ws.Workspace:
    """`detectors` get final results, and `curves` a panel over the epochs, and `sets` and `shifts` their own.

    Building contacts no server.
    """

    def bars(title: str, view: str) -> wr.BarPlot:
        return _bars(title, [f"test_ood/{view}/{name}" for name in detectors])

    def under(shift: str) -> list[Panel]:
        titles = {"false_alarms": "False alarms ↓"}
        titles |= {f"auroc_{kind}": f"{KINDS[kind]} AUROC ↑" for kind in _OF_EVERY_RUN}
        keys = {title: [f"test_shift/{shift}/{key}/{name}" for name in detectors] for key, title in titles.items()}
        keys["Accuracy ↑"] = [f"test_shift/{shift}/accuracy"]
        return [_bars(f"{title}, {shift}", own) for title, own in keys.items()]

    metrics = {metric: label("metric", metric) for metric in ("fpr95", "auroc")}
    views = {f"{kind}/{metric}": f"{KINDS[kind]} {text}" for metric, text in metrics.items() for kind in _OF_EVERY_RUN}
    sections: dict[str, list[Panel]] = {
        "Final results by detector": [
            *(bars(title, view) for view, title in views.items()),
            bars("In-domain OSCR ↑", "in_domain/oscr"),
            _bars("Test accuracy", ["test/accuracy"]),
        ],
        **{
            f"Final results on {name}": [bars(f"{name} {text}", f"sets/{name}/{key}") for key, text in metrics.items()]
            for name in sets
        },
        **{f"Shifted images: {name}": under(name) for name in shifts},
        "Known against OOD scores": [
            *(_lines(f"{KINDS[kind]} ROC", f"roc/{kind}", ROC_COLUMNS) for kind in _OF_EVERY_RUN),
            *(_lines(f"Scores of {label('detector', name)}", f"scores/{name}", HISTOGRAM_COLUMNS) for name in curves),
        ],
        "Training": [
            _curve("Loss", "train/loss"),
            _curve("Loss by step", "train/loss_step", x="trainer/global_step"),
            _curve("Validation accuracy", "val/accuracy"),
            _curve("Learning rate", "train/lr"),
            _curve("Features that INSURE's mask keeps", "train/mask_on"),
        ],
        **{
            f"{title} during training": [_curve(label("detector", name), f"val_ood/{view}/{name}") for name in curves]
            for view, title in views.items()
        },
        "Domain information (lower bound, bits)": [
            _curve(f"{label('features', features)}, by a {reader}", f"collapse/{features}/{reader}")
            for reader in ("detector", "probe")
            for features in ("classifier", "dinov2", "untrained")
        ],
    }
    return ws.Workspace(
        entity=entity,
        project=project,
        name=name,
        sections=[ws.Section(name=title, panels=[*panels], is_open=True) for title, panels in sections.items()],
        settings=ws.WorkspaceSettings(x_axis="epoch", max_runs=MAX_RUNS),
        runset_settings=ws.RunsetSettings(
            groupby=[ws.Config(key) for key in GROUPS],
            filters=_COUNTED
            + (f" and Config('dataset') in [{', '.join(map(_literal, datasets))}]" if datasets else ""),
        ),
    )


def panel_keys(section: ws.Section) -> dict[str, list[str]]:
    """Each panel's metric keys, by its title."""
    keys = {}
    for panel in cast("list[Panel]", section.panels):
        if isinstance(panel, wr.CustomChart):
            keys[panel.chart_strings["title"]] = [panel.query["summaryTable"]["tableKey"]]
        else:
            keys[panel.title] = list(map(str, [panel.x, *panel.y] if isinstance(panel, wr.LinePlot) else panel.metrics))
    return keys


def publish(workspace: ws.Workspace) -> str:
    """Save the workspace as a new view, under the user's default entity if it names none. Returns its address."""
    try:
        if not wandb.login(prompt=False, verify=False):
            raise DfcError(
                "Not logged in to W&B. Run `wandb login` or set WANDB_API_KEY, and leave WANDB_MODE unset. "
                "--dry-run shows the panels without an account."
            )
        workspace.entity = workspace.entity or wandb.Api().default_entity or ""
        if not workspace.entity:
            raise DfcError("This W&B account has no default entity. Name your user or team with --entity.")
        return workspace.save().url
    except (wandb.Error, WandbApiFailedError) as error:
        raise DfcError(f"W&B did not save the workspace in {workspace.entity}/{workspace.project}: {error}") from error
