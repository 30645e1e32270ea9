"""The README's figure: what each way of training does to accuracy, to detection and to the collapse meter.

usage: python scripts/plot_methods.py RUNS docs/methods.png

One detector, `layered`, reads each network's own features, so that the networks alone differ. It also prints the table.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from dfc import Run
from dfc.ood.detectors.layered import Layered
from dfc.ood.metrics import fpr95
from dfc.runs.folder import RunFolder

FROZEN = "frozen DINOv2"
ORDER = [FROZEN, "ce_resnet", "ce_dinov2", "lora"]
PANELS = [
    "Accuracy, %\n(higher is better)",
    "Unknown classes, FPR@95\n(lower is better)",
    "Other domains, FPR@95\n(lower is better)",
    "Collapse meter, bits\n(higher is better)",
]


@torch.no_grad()
def figures_of(run: Run, space: str, meter: pd.DataFrame) -> list[float]:
    """The frozen network has no head, so the detector's own labels give its accuracy."""
    train, val, test = (run.features(part) for part in ("train", "val", "test"))
    detector = Layered()
    detector.fit(train.reading(space), val.reading(space))
    known = detector.evidence(test.space(space))
    labels = (known.outputs if space == "layers" else test.space("logits")).argmax(dim=1)
    rates = {
        name: 100 * fpr95(known.scores.numpy(), detector(run.features(name).reading(space)).numpy())
        for name in {"adjacent", *run.ood_sets}
    }
    unknown = rates.pop("adjacent")
    return [
        100 * labels.eq(test.labels).double().mean().item(),
        unknown,
        np.mean([*rates.values()]),
        meter["bits"].max(),
    ]


def rows_below(folder: Path) -> Iterator[list[object]]:
    for found in RunFolder.below(folder):
        run, method, meter = Run(found.path), found.record().method, pd.read_csv(found.path / "collapse.csv")
        space, name = ("tuned", "tuned") if method == "lora" else ("features", "classifier")
        yield [method, *figures_of(run, space, meter[meter["features"] == name])]
        yield [FROZEN, *figures_of(run, "layers", meter[meter["features"] == "dinov2"])]


if __name__ == "__main__":
    runs, out = map(Path, sys.argv[1:])
    means = pd.DataFrame(rows_below(runs), columns=["method", *PANELS]).groupby("method").mean().reindex(ORDER)
    print(means.round(2).to_csv())
    figure = Figure(figsize=(10, 2.3), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(PANELS), sharey=True), PANELS, strict=True):
        bars = axes.barh(ORDER[::-1], means[panel][::-1], color=["#1f77b4", "#999999", "#999999", "#555555"])
        axes.bar_label(bars, fmt="%.2f" if "bits" in panel else "%.1f", padding=3)
        axes.set_title(panel, fontsize=10)
        axes.set(xlim=(0, 1.2 if "bits" in panel else 120), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(out, dpi=110)
