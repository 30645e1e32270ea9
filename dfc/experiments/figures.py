"""The report's figures, as data URIs."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from sklearn.metrics import roc_curve

from dfc.errors import DfcError
from dfc.experiments.labels import FILTERED, KINDS, label, rank

# Okabe and Ito's palette, which colour-blind readers can tell apart.
DETECTOR_COLOURS = {
    "knn": "#D55E00",
    "pt_knn": "#CC79A7",
    "df_knn": "#0072B2",
    "fused": "#009E73",
    "layered_fused": "#000000",
}
GROUP_COLOURS = {"Known classes": "#59636e", "In-domain OOD": "#E69F00", "Out-of-domain OOD": "#56B4E9"}
OTHER, POINTS = "#7a8591", 700


@contextmanager
def _style() -> Iterator[None]:
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rc("text", parse_math=False)  # a name may hold dollar signs
        matplotlib.rc("svg", fonttype="none", hashsalt="dfc")
        matplotlib.rc("font", size=9)
        matplotlib.rc(
            "axes", titlesize=10, titleweight="bold", titlelocation="left", edgecolor="#9aa4ae", axisbelow=True
        )
        matplotlib.rc("axes.spines", top=False, right=False)
        matplotlib.rc("grid", color="#e8ebee")
        matplotlib.rc("legend", frameon=False)
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws an SVG's text in its own fonts
        yield


def _uri(figure: Figure, *, vector: bool) -> str:
    buffer = io.BytesIO()
    if vector:
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    else:
        figure.savefig(buffer, format="webp", dpi=150, pil_kwargs={"quality": 70})
    return f"data:image/{'svg+xml' if vector else 'webp'};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _featured(detectors: list[str]) -> dict[str, str]:
    """Colours for the detectors that tell the story or, in a run without them, for the first few."""
    ordered = sorted(detectors, key=lambda name: rank("detector", name))
    known = {name: colour for name, colour in DETECTOR_COLOURS.items() if name in detectors}
    return known or dict(zip(ordered, DETECTOR_COLOURS.values(), strict=False))


def _legend(figure: Figure, colours: dict[str, str], *, published: bool) -> None:
    handles = [Line2D([], [], marker="o", linestyle="", color=colour) for colour in colours.values()]
    marks = {"Mean": "|", "Published": "D"} if published else {"Mean": "|"}
    handles += [Line2D([], [], marker=mark, linestyle="", color="k", mfc="none", ms=5) for mark in marks.values()]
    figure.legend(handles, [*colours, *marks], loc="outside upper center", ncols=len(handles), handletextpad=0.1)


def _dots(axes: Axes, rows: pd.DataFrame, names: list[str], kind: str) -> None:
    """`rows` has a seed's `value`, its `published` counterpart, and the `y` and `colour` to draw it at."""
    rows = rows[rows["ood_kind"] == kind]
    lines = rows.groupby("y").agg(mean=("value", "mean"), published=("published", "first"))
    axes.scatter(rows["value"], rows["y"], s=22, c=list(rows["colour"]), alpha=0.7, linewidths=0)
    axes.scatter(lines["mean"], lines.index, marker="|", s=55, c="k", linewidths=1)
    axes.scatter(lines["published"], lines.index, marker="D", s=16, facecolors="none", edgecolors="k", linewidths=0.7)
    for stripe in range(0, len(names), 2):
        axes.axhspan(stripe - 0.5, stripe + 0.5, color="#f3f5f7", zorder=0, linewidth=0)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlim=(-2, 102), ylim=(len(names) - 0.5, -0.5), title=KINDS[kind], xlabel="FPR@95 (%), lower is better")
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")


def seeds_figure(rows: pd.DataFrame) -> str:
    """One method: a line per dataset and featured detector, a dot per seed."""
    colours = _featured(list(rows["detector"].unique()))
    datasets = sorted(set(rows["dataset"]), key=lambda name: rank("dataset", name))
    offsets = {name: (place - (len(colours) - 1) / 2) * 0.21 for place, name in enumerate(colours)}
    rows = rows[rows["detector"].isin(list(colours))]
    y = rows["dataset"].map(datasets.index) + rows["detector"].map(offsets)
    rows = rows.assign(y=y, colour=rows["detector"].map(colours))
    with _style():
        figure = Figure(figsize=(11, 1.3 + 0.55 * len(datasets)), layout="constrained")
        for axes, kind in zip(figure.subplots(1, 2, sharey=True), KINDS, strict=True):
            _dots(axes, rows, [label("dataset", name) for name in datasets], kind)
        named = {label("detector", name): colour for name, colour in colours.items()}
        _legend(figure, named, published=rows["published"].notna().any())
        return _uri(figure, vector=True)


def detail_figure(rows: pd.DataFrame, scores_path: Path | None) -> str:
    """One dataset and method: every detector's seeds and, where scores were kept, one run's images."""
    detectors = sorted(set(rows["detector"]), key=lambda name: rank("detector", name))
    colours = _featured(detectors)
    rows = rows.assign(y=rows["detector"].map(detectors.index), colour=rows["detector"].map(colours).fillna(OTHER))
    with _style():
        top = max(3.4, 0.9 + 0.19 * len(detectors))
        figure = Figure(figsize=(11, top + (3.4 if scores_path else 0)), layout="constrained")
        grid = figure.add_gridspec(3, 3, height_ratios=[top, 1.45, 1.45]) if scores_path else figure.add_gridspec(1, 2)
        for column, kind in enumerate(KINDS):
            names = [label("detector", name) if column == 0 else "" for name in detectors]
            _dots(figure.add_subplot(grid[0, column]), rows, names, kind)
        if scores_path:
            scores = _read_scores(scores_path, list(colours))
            colours = {name: colour for name, colour in colours.items() if name in scores}
            for column, kind in enumerate(KINDS):
                _roc(figure.add_subplot(grid[1:, column]), scores, colours, kind)
            # A filtered score is two clumps far apart, which no histogram shows well.
            plain = [name for name in colours if not FILTERED.fullmatch(name)][:2]
            for place, name in enumerate(plain):
                _histogram(figure.add_subplot(grid[1 + place, 2]), scores, name)
            if len(plain) == 2:
                _plane(figure.add_subplot(grid[0, 2]), scores, *plain)
        named = {label("detector", name): colour for name, colour in colours.items()}
        _legend(figure, named, published=rows["published"].notna().any())
        return _uri(figure, vector=False)


def _read_scores(path: Path, detectors: list[str]) -> pd.DataFrame:
    """The scores, with each image's `group` and a `weight` that makes every set count equally, as in the tables."""
    try:
        present = [name for name in detectors if name in pq.read_schema(path).names]
        scores = pd.read_parquet(path, columns=["set", *present]).astype({"set": "str"})
    except (OSError, ValueError) as error:
        raise DfcError(f"Cannot read {path}: {error}") from error
    scores = scores[np.isfinite(scores[present]).all(axis=1)]
    known, near, far = GROUP_COLOURS
    group = scores["set"].map({"test": known, "adjacent": near}).fillna(far)
    return scores.assign(group=group, weight=1 / scores.groupby("set")["set"].transform("size"))


def _roc(axes: Axes, scores: pd.DataFrame, colours: dict[str, str], kind: str) -> None:
    known, unknown = "Known classes", f"{KINDS[kind]} OOD"
    rows = scores[scores["group"].isin([known, unknown])]
    axes.set(title=f"{KINDS[kind]} ROC", xlabel="Known images flagged (%)", ylabel="OOD images caught (%)")
    if rows["group"].nunique() < 2:
        axes.text(0.5, 0.5, "No such set in this run", ha="center", color=OTHER, transform=axes.transAxes)
    else:
        for name, colour in colours.items():
            flagged, caught, _ = roc_curve(rows["group"] == unknown, rows[name], sample_weight=rows["weight"])
            axes.plot(100 * flagged, 100 * caught, color=colour, linewidth=1.5)
        axes.axhline(95, color="k", linestyle=":", linewidth=0.8)
    if kind == "out_of_domain":  # good detectors differ only in the first few percent
        axes.set_xscale("symlog", linthresh=1, linscale=0.6)
        axes.set_xticks([0, 1, 3, 10, 30, 100], ["0", "1", "3", "10", "30", "100"])
        axes.minorticks_off()
    axes.set(xlim=(-0.15 if kind == "out_of_domain" else -2, 100), ylim=(0, 102))
    axes.grid()


def _score_name(detector: str) -> str:
    role = {"pt_knn": "Domain score", "knn": "Class score"}.get(detector, "Score")
    return f"{role} ({label('detector', detector)})"


def _histogram(axes: Axes, scores: pd.DataFrame, detector: str) -> None:
    edges = np.histogram_bin_edges(scores[detector], 50, tuple(scores[detector].quantile([0.0005, 0.9995])))
    for group, rows in scores.groupby("group"):
        counts, _ = np.histogram(rows[detector].clip(edges[0], edges[-1]), edges, weights=rows["weight"])
        axes.stairs(counts / counts.sum(), edges, fill=True, alpha=0.35, color=GROUP_COLOURS[group])
        axes.stairs(counts / counts.sum(), edges, color=GROUP_COLOURS[group])
    axes.set(title=_score_name(detector), yticks=[], ylabel="Share of images")


def _plane(axes: Axes, scores: pd.DataFrame, class_score: str, domain_score: str) -> None:
    # Drawn in random order, so that no group hides another.
    points = scores.sample(frac=1, random_state=0).groupby("group").head(POINTS).sample(frac=1, random_state=0)
    colours = list(points["group"].map(GROUP_COLOURS))
    axes.scatter(points[class_score], points[domain_score], s=5, c=colours, alpha=0.65, linewidths=0)
    axes.set(title="Each image's two scores", xlabel=_score_name(class_score), ylabel=_score_name(domain_score))
    groups = [group for group in GROUP_COLOURS if group in set(points["group"])]
    handles = [Line2D([], [], marker="o", linestyle="", color=GROUP_COLOURS[group], ms=4) for group in groups]
    axes.legend(handles, groups, fontsize=8, handletextpad=0, frameon=True, edgecolor="none", borderpad=0.2)
