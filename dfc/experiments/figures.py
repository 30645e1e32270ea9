"""Charts of one run's scores. Each is small enough for a phone, and the page sets them side by side."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

from dfc.errors import DfcError
from dfc.experiments.labels import FILTERED, KINDS, label

GROUP_COLOURS = {"Known classes": "#59636e", "In-domain OOD": "#E69F00", "Out-of-domain OOD": "#56B4E9"}
POINTS = 700  # of each group


@dataclass(frozen=True)
class Chart:
    """A picture as a data URI, with what the page prints around it."""

    title: str
    legend: dict[str, str]  # colours by name
    uri: str


def score_charts(path: Path, colours: dict[str, str]) -> list[Chart]:
    """ROC curves, histograms and the plane of two scores, for those of the coloured detectors that the file has."""
    scores = _read_scores(path, list(colours))
    colours = {name: colour for name, colour in colours.items() if name in scores}
    curves = {label("detector", name): colour for name, colour in colours.items()}
    groups = {group: colour for group, colour in GROUP_COLOURS.items() if group in set(scores["group"])}
    charts = [
        Chart(f"{title} ROC", curves, _drawn(partial(_roc, scores=scores, colours=colours, kind=kind)))
        for kind, title in KINDS.items()
        if curves and {"Known classes", f"{title} OOD"} <= groups.keys()
    ]
    # A filtered score is two clumps far apart, which no histogram shows well.
    plain = [name for name in colours if not FILTERED.fullmatch(name)][:2]
    if len(plain) == 2:
        plane = partial(_plane, scores=scores, class_score=plain[0], domain_score=plain[1])
        charts.append(Chart("Each image's two scores", groups, _drawn(plane)))
    for name in plain:
        charts.append(Chart(_score_name(name), groups, _drawn(partial(_histogram, scores=scores, detector=name))))
    return charts


@contextmanager
def _style() -> Iterator[None]:
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rc("text", parse_math=False)  # a name may hold dollar signs
        matplotlib.rc("svg", fonttype="none", hashsalt="dfc")
        matplotlib.rc("font", size=10)
        matplotlib.rc("axes", edgecolor="#9aa4ae", axisbelow=True)
        matplotlib.rc("axes.spines", top=False, right=False)
        matplotlib.rc("grid", color="#e8ebee")
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws an SVG's text in its own fonts
        yield


def _drawn(draw: Callable[[Axes], None]) -> str:
    buffer = io.BytesIO()
    with _style():
        figure = Figure(figsize=(3.3, 2.7), layout="constrained")
        draw(figure.add_subplot())
        figure.savefig(buffer, format="svg", dpi=130, metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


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
    axes.set(xlabel="Known images flagged (%)", ylabel="OOD images caught (%)")
    for name, colour in colours.items():
        flagged, caught, _ = roc_curve(rows["group"] == unknown, rows[name], sample_weight=rows["weight"])
        axes.plot(100 * flagged, 100 * caught, color=colour, linewidth=1.5)
    axes.axhline(95, color="k", linestyle=":", linewidth=0.8)
    if kind == "out_of_domain":  # good detectors differ only in the first few percent
        axes.set_xscale("symlog", linthresh=1, linscale=0.6)
        axes.set_xticks([0, 1, 3, 10, 30, 100], ["0", "1", "3", "10", "30", "100"])
        axes.minorticks_off()
        axes.set_xlabel("Known images flagged (%, log scale)")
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
    axes.set(xlabel="Score", yticks=[], ylabel="Share of images")


def _plane(axes: Axes, scores: pd.DataFrame, class_score: str, domain_score: str) -> None:
    # Drawn in random order, so that no group hides another.
    points = scores.sample(frac=1, random_state=0).groupby("group").head(POINTS).sample(frac=1, random_state=0)
    colours = list(points["group"].map(GROUP_COLOURS))
    axes.scatter(points[class_score], points[domain_score], s=5, c=colours, alpha=0.65, linewidths=0, rasterized=True)
    axes.set(xlabel=_score_name(class_score), ylabel=_score_name(domain_score))
