"""The README's figure: what each way of training does to accuracy, to detection and to the collapse meter.

usage: python scripts/plot_methods.py RUNS docs/methods.png

One detector, `layered`, reads every network, so that only the features differ. The figures are printed too.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from dfc import Run
from dfc.data.sources.ood_sets import TUNING_SET
from dfc.ood.collapse import read_domain
from dfc.ood.detectors.layered import Layered
from dfc.ood.metrics import fpr95
from dfc.runs.folder import RunFolder

# Each row's method and feature space. Every run holds the frozen network's features, so one method's runs give them.
ROWS = {
    "Frozen DINOv2": ("lora", "domain"),
    "ce_resnet": ("ce_resnet", "features"),
    "ce_dinov2": ("ce_dinov2", "features"),
    "lora": ("lora", "features"),
    "Frozen, at four depths": ("lora", "layers"),
    "lora, at four depths": ("lora", "tuned"),
}
PANELS = [
    "Accuracy, %\n(higher is better)",
    "Unknown classes, FPR@95\n(lower is better)",
    "Other domains, FPR@95\n(lower is better)",
    "Collapse meter, bits\n(higher is better)",
]


@torch.no_grad()
def figures_of(run: Run, space: str) -> list[float]:
    """The frozen network has no head, so the detector's own labels give every accuracy."""
    parts = ("train", "val", "test", "adjacent", TUNING_SET, *run.ood_sets)
    train, val, test, unknown, tuning, *others = (run.features(part).reading(space) for part in parts)
    detector = Layered()
    detector.fit(train, val)
    known = detector.evidence(test.features)
    accuracy = known.outputs.argmax(dim=1).eq(test.labels).double().mean().item()
    unknown_fpr, *other_fprs = (fpr95(known.scores.numpy(), detector(part).numpy()) for part in (unknown, *others))
    meter = read_domain(train.features, test.features, tuning.features, torch.cat([part.features for part in others]))
    return [100 * accuracy, 100 * unknown_fpr, 100 * np.mean(other_fprs), meter["detector"].bits]


def rows_below(folder: Path) -> Iterator[list[object]]:
    for found in RunFolder.below(folder):
        record = found.record()
        for name, (method, space) in ROWS.items():
            if method == record.method:
                yield [name, record.dataset, *figures_of(Run(found.path), space)]


def plot(means: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    colours = ["#1f77b4" if name.startswith("lora") else "#999999" for name in means.index]
    for axes, panel in zip(figure.subplots(1, len(PANELS), sharey=True), PANELS, strict=True):
        is_bits = panel == PANELS[-1]
        bars = axes.barh(means.index, means[panel], color=colours)
        axes.bar_label(bars, fmt="%.2f" if is_bits else "%.1f", padding=3)
        axes.set_title(panel, fontsize=10)
        axes.set(xlim=(0, 1.2 if is_bits else 120), xticks=[], ylim=(len(means) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


if __name__ == "__main__":
    runs, out = map(Path, sys.argv[1:])
    figures = pd.DataFrame(rows_below(runs), columns=["row", "dataset", *PANELS])
    print(figures.round(2).to_csv(index=False))
    plot(figures.groupby("row")[PANELS].mean().reindex(list(ROWS))).savefig(out, dpi=110)
