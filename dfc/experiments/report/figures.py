"""The report's charts. Each has its own title and legend, and fits a paper's column or a phone."""

import io
import textwrap
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dfc.errors import DfcError
from dfc.evaluation import distributions
from dfc.evaluation.distributions import GROUP_OF_KIND, IN_DOMAIN, KNOWN, OUT_OF_DOMAIN
from dfc.experiments.report import published
from dfc.experiments.report.labels import FILTERED, KINDS, label, rank

GROUP_COLOURS = {KNOWN: "#59636e", IN_DOMAIN: "#E69F00", OUT_OF_DOMAIN: "#56B4E9"}
GROUP_COLOURS |= {distributions.SHIFTED: "#8c6bb1", distributions.TARGET_UNKNOWN: "#8c510a"}
# Okabe and Ito's palette, which colour-blind readers can tell apart, less the groups' colours. Then some of Tol's.
_PAPERS_COLOURS = {"knn": "#D55E00", "pt_knn": "#CC79A7", "df_knn": "#0072B2"}
_FURTHER_COLOURS = ("#009E73", "#332288", "#999933", "#882255", "#44AA99", "#EE3377", "#117733", "#663333")
_PLAIN = "#7a8591"  # of a detector that no curve shows
_MARKERS = {"in_domain": "o", "out_of_domain": "s", "in_target": "^"}
_POINTS = 700  # of each group
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a name may hold dollar signs
    **{"svg.fonttype": "none", "svg.hashsalt": "dfc", "pdf.fonttype": 42},  # publishers refuse Type 3 fonts
    **{"font.size": 8.5, "axes.edgecolor": "#9aa4ae", "axes.axisbelow": True, "grid.color": "#e8ebee"},
    **{"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False, "legend.columnspacing": 1},
}


@dataclass(frozen=True)
class Chart:
    """What is to be drawn. Heights are in inches."""

    name: str
    title: str
    draw: Callable[[Axes], None]
    height: float = 3.2

    def render(self, subject: str) -> dict[str, bytes]:
        """The picture as `pdf` and as `svg`. `subject` says whose results they are."""
        with matplotlib.rc_context(), warnings.catch_warnings():
            matplotlib.rcdefaults()
            matplotlib.rcParams.update(_STYLE)
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws an SVG's text in its own fonts
            title = f"{textwrap.fill(self.title, 48)}\n{textwrap.fill(subject, 48)}"
            figure = Figure(figsize=(3.4, self.height + 0.15 * title.count("\n")), layout="constrained")
            self.draw(axes := figure.add_subplot())
            figure.suptitle(title, fontsize="medium")
            handles, names = axes.get_legend_handles_labels()
            figure.legend(handles, [textwrap.fill(name, 22) for name in names], loc="outside lower center", ncols=2)
            pictures = {}
            for kind, undated in {"pdf": {"CreationDate": None}, "svg": {"Date": None}}.items():
                figure.savefig(buffer := io.BytesIO(), format=kind, dpi=200, metadata=undated)
                figure.set_layout_engine("none")  # it is settled, and slow
                pictures[kind] = buffer.getvalue()
        return pictures


class Scored(NamedTuple):
    """One run's scores.parquet."""

    variant: str
    path: Path


def featured(rows: pd.DataFrame, custom: Collection[str]) -> list[str]:
    """The detectors to draw: the paper's three, the winner on each kind of OOD, and the user's. `rows` has FPR@95."""
    means = rows.groupby(["ood_kind", "detector"])["value"].mean()
    winners = [detector for _, detector in means.groupby("ood_kind").idxmin()]
    present = set(rows["detector"])
    return [name for name in dict.fromkeys([*_PAPERS_COLOURS, *winners, *sorted(custom)]) if name in present]


def colours_of(detectors: Collection[str]) -> dict[str, str]:
    """One colour for each, which it keeps in every chart of a report."""
    further = sorted(set(detectors) - set(_PAPERS_COLOURS), key=lambda name: rank("detector", name))
    return _PAPERS_COLOURS | dict(zip(further, cycle(_FURTHER_COLOURS)))


def seed_charts(rows: pd.DataFrame, colours: dict[str, str]) -> Iterator[Chart]:
    """A dot for each seed. `rows` has one variant's FPR@95 as `value`, and its `published` one."""
    for kind, of_kind in rows.groupby("ood_kind"):
        height = (
            1.3 + 0.18 * of_kind.groupby(["dataset", "detector"]).ngroups + 0.4 * of_kind["published"].notna().any()
        )
        draw = partial(_dots, rows=of_kind, colours=colours)
        yield Chart(f"seeds-{kind}", f"{KINDS[kind]} FPR@95 by seed", draw, height)


def change_charts(changes: pd.DataFrame, colours: dict[str, str]) -> Iterator[Chart]:
    """`changes` has the comparison's rows of FPR@95 for one variant and dataset."""
    for baseline, rows in changes.groupby("baseline"):
        title = f"Change from {label('variant', baseline)}, paired by seed"
        height = 1.5 + 0.11 * rows["detector"].nunique() * max(2, rows["ood_kind"].nunique())
        yield Chart("comparison", title, partial(_changes, rows=rows, colours=colours), height)


def score_charts(own: Scored, baseline: Scored | None, colours: dict[str, str], seed: int) -> Iterator[Chart]:
    """ROC curves, histograms and the plane of two scores, for those of the coloured detectors that the run has.

    The ROC charts also have the curves of the `baseline`'s run of the same seed.
    """
    scores = _read_scores(own.path, colours)
    colours = {name: colour for name, colour in colours.items() if name in scores}
    sides = {own.variant: scores} | ({baseline.variant: _read_scores(baseline.path, colours)} if baseline else {})
    for kind, group in GROUP_OF_KIND.items():
        tested = {name: rows for name, rows in sides.items() if {KNOWN, group} <= set(distributions.groups_of(rows))}
        if colours and own.variant in tested:
            draw = partial(_roc, sides=tested, colours=colours, group=group)
            yield Chart(
                f"roc-{kind}", f"{KINDS[kind]} ROC, seed {seed}", draw, 3 + 0.08 * len(colours) + 0.2 * len(tested)
            )
    if {"knn", "pt_knn"} <= colours.keys():
        yield Chart("plane", f"Each image's two scores, seed {seed}", partial(_plane, scores=scores))
    for name in colours:
        if not FILTERED.fullmatch(name):  # a filtered score is two clumps far apart, which no histogram shows well
            draw = partial(_histogram, scores=scores, detector=name)
            yield Chart(f"scores-{name}", f"Scores of {label('detector', name)}, seed {seed}", draw)


def _read_scores(path: Path, detectors: Collection[str]) -> pd.DataFrame:
    try:
        present = [name for name in detectors if name in pq.read_schema(path).names]
        scores = pd.read_parquet(path, columns=["set", *present])
    except (OSError, ValueError) as error:
        raise DfcError(f"Cannot read {path}: {error}") from error
    return scores[np.isfinite(scores[present]).all(axis=1)]


def _name_rows(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), [name if len(name) <= 28 else f"{name[:13]}…{name[-14:]}" for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid()


def _dots(axes: Axes, rows: pd.DataFrame, colours: dict[str, str]) -> None:
    keys = ["dataset", "detector"] if rows["dataset"].nunique() > 1 else ["detector"]
    groups = sorted(rows.groupby(keys), key=lambda item: list(map(rank, keys, item[0])))
    placed = pd.concat([group.assign(place=place) for place, (_, group) in enumerate(groups)])
    means = placed.groupby("place")[["value", "published"]].mean()
    shades = [colours.get(name, _PLAIN) for name in placed["detector"]]
    axes.scatter(placed["value"], placed["place"], s=18, c=shades, alpha=0.6, linewidths=0)
    axes.scatter([], [], s=18, color=_PLAIN, alpha=0.6, linewidths=0, label="A seed")
    axes.scatter(means["value"], means.index, s=70, marker="|", color="k", label="Their mean")
    if means["published"].notna().any():
        source = f"Published, at full size: {published.sources_of(rows)}"
        axes.scatter(means["published"], means.index, s=16, marker="D", fc="none", ec="#96561a", label=source)
    _name_rows(axes, [", ".join(map(label, keys, names)) for names, _ in groups])
    axes.set(xlabel="FPR@95 (%) ↓", xlim=(-4, 104))


def _changes(axes: Axes, rows: pd.DataFrame, colours: dict[str, str]) -> None:
    detectors = sorted(set(rows["detector"]), key=lambda name: rank("detector", name))
    kinds = [kind for kind in KINDS if kind in set(rows["ood_kind"])]
    for kind, offset in zip(kinds, np.linspace(-0.55, 0.55, len(kinds) + 2)[1:-1], strict=True):
        own = rows[rows["ood_kind"] == kind]
        places = own["detector"].map(detectors.index) + offset
        shades = [colours.get(name, _PLAIN) for name in own["detector"]]
        style: dict[str, Any] = {"s": 16, "marker": _MARKERS[kind], "zorder": 3}
        is_hollow = kind == "out_of_domain"
        axes.hlines(places, own["low"], own["high"], color=shades, linewidth=1.2)
        axes.scatter(own["mean"], places, ec=shades, fc="white" if is_hollow else shades, **style)
        axes.scatter([], [], ec=_PLAIN, fc="white" if is_hollow else _PLAIN, label=KINDS[kind], **style)
    axes.axvline(0, color="k", linewidth=0.8)
    _name_rows(axes, [label("detector", name) for name in detectors])
    axes.set_xlabel("Change in FPR@95 ↓,\nwith its 95% interval")


def _roc(axes: Axes, sides: dict[str, pd.DataFrame], colours: dict[str, str], group: str) -> None:
    styles = dict(zip(sides, ("-", (0, (3, 1.5))), strict=False))
    for name, colour in colours.items():
        axes.plot([], [], color=colour, linewidth=3, label=label("detector", name))
        for variant, scores in sides.items():
            if name in scores:
                axes.plot(
                    *distributions.roc(scores, name, group), color=colour, linewidth=1.2, linestyle=styles[variant]
                )
    for variant in sides if len(sides) > 1 else ():
        axes.plot([], [], color=_PLAIN, linewidth=1.2, linestyle=styles[variant], label=label("variant", variant))
    axes.axhline(95, color="k", linestyle=":", linewidth=0.8, label="95% caught")
    axes.set(xlabel="Known images flagged (%)", ylabel="OOD images caught (%)", xlim=(-2, 100), ylim=(0, 102))
    if group == OUT_OF_DOMAIN:  # good detectors differ only in the first few percent
        axes.set_xscale("symlog", linthresh=1, linscale=0.6)
        axes.set_xticks([0, 1, 3, 10, 30, 100], ["0", "1", "3", "10", "30", "100"])
        axes.minorticks_off()
        axes.set(xlabel="Known images flagged (%, log scale)", xlim=(-0.15, 100))
    axes.grid()


def _histogram(axes: Axes, scores: pd.DataFrame, detector: str) -> None:
    edges, shares = distributions.histograms(scores, detector)
    for group, share in shares.items():
        colour = GROUP_COLOURS[group]
        axes.stairs(share, edges, fill=True, facecolor=(colour, 0.35), edgecolor=colour, linewidth=1, label=group)
    axes.set(xlabel="Score (higher is more OOD)", ylabel="Images of the group (%)")


def _plane(axes: Axes, scores: pd.DataFrame) -> None:
    groups = distributions.groups_of(scores)
    # Drawn in random order, so that no group hides another.
    points = scores.sample(frac=1, random_state=0).groupby(groups).head(_POINTS).sample(frac=1, random_state=0)
    colours = list(groups[points.index].map(GROUP_COLOURS))
    axes.scatter(points["knn"], points["pt_knn"], s=5, c=colours, alpha=0.65, linewidths=0, rasterized=True)
    for group in groups.unique():
        axes.scatter([], [], s=18, color=GROUP_COLOURS[group], label=group)
    axes.set(xlabel="Class score (KNN)", ylabel="Domain score (PT KNN)")
