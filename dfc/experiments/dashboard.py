"""The W&B workspace that compares seeds."""

from collections.abc import Sequence
from typing import cast

import wandb
import wandb_workspaces.reports.v2 as wr
import wandb_workspaces.workspaces as ws
from wandb.sdk.lib.service.service_connection import WandbApiFailedError

from dfc.errors import DfcError
from dfc.experiments.labels import KINDS, label
from dfc.ood.suite import DEFAULT_NAMES

# A group differs in the seed alone, so its band is the spread across seeds.
GROUPS = ("dataset", "method", "target_domain", "settings")
CURVES = ("knn", "pt_knn", "df_knn")
MAX_RUNS = 200  # W&B's default of 10 would cut a grid short


def _curve(title: str, key: str) -> wr.LinePlot:
    return wr.LinePlot(title=title, x="epoch", y=[key], groupby_aggfunc="mean", groupby_rangefunc="stddev")


def _bars(title: str, keys: list[str]) -> wr.BarPlot:
    return wr.BarPlot(
        title=title, metrics=[*keys], groupby_aggfunc="mean", groupby_rangefunc="stddev", max_bars_to_show=MAX_RUNS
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
) -> ws.Workspace:
    """`detectors` get final results, and `curves` a panel over the epochs. Building contacts no server."""
    views = {
        f"{kind}/{metric}": f"{label('ood_kind', kind)} {label('metric', metric)}"
        for metric in ("fpr95", "auroc")
        for kind in KINDS
    }
    sections: dict[str, list[wr.LinePlot | wr.BarPlot]] = {
        "Final results by detector": [
            *(_bars(title, [f"test_ood/{view}/{name}" for name in detectors]) for view, title in views.items()),
            _bars("Test accuracy", ["test/accuracy"]),
        ],
        "Training": [
            _curve("Loss", "train/loss"),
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
            filters=f"Config('dataset') in [{', '.join(map(_literal, datasets))}]" if datasets else "",
        ),
    )


def panel_keys(section: ws.Section) -> dict[str, list[str]]:
    """Each panel's metric keys, by its title."""
    panels = cast("list[wr.LinePlot | wr.BarPlot]", section.panels)
    return {
        str(panel.title): list(map(str, [panel.x, *panel.y] if isinstance(panel, wr.LinePlot) else panel.metrics))
        for panel in panels
    }


def used_keys(workspace: ws.Workspace) -> tuple[set[str], set[str]]:
    """The metric keys and the config keys that the workspace reads. W&B accepts wrong ones without a word."""
    metrics = {key for section in workspace.sections for keys in panel_keys(section).values() for key in keys}
    return metrics, {key.name for key in workspace.runset_settings.groupby}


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
