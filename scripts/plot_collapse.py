"""The README's figure: a run's test images by their distance in the classifier's features and in DINOv2's.

usage: python scripts/plot_collapse.py RUN docs/collapse.png
"""

import sys
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from dfc.experiments.report.figures import GROUP_COLOURS
from dfc.runs.folder import RunFolder

run, out = map(Path, sys.argv[1:])
scores = pd.read_parquet(run / "scores.parquet").sample(frac=1, random_state=0)
known, near, far = GROUP_COLOURS
scores["group"] = scores["set"].map({"test": known, "adjacent": near}).fillna(far)
scores = scores.groupby("group").head(400)

figure = Figure(figsize=(8, 4.2), layout="constrained")
axes = figure.subplots()
for group, name in {far: "Other domains", near: "Held-out classes", known: "Known classes"}.items():
    rows = scores[scores["group"] == group]
    axes.scatter(rows["knn"], rows["pt_knn"], s=9, color=GROUP_COLOURS[group], alpha=0.75, linewidths=0, label=name)
threshold = RunFolder(run).record().detectors["df_knn"]["threshold"]
axes.axhline(threshold, color="black", linewidth=1, label="The filter's threshold")
axes.set(xlabel="Distance in the classifier's features (KNN)", ylabel="Distance in frozen DINOv2's features")
axes.spines[["top", "right"]].set_visible(False)
figure.legend(loc="outside upper center", ncols=4, frameon=False, markerscale=2, handletextpad=0.3)
figure.savefig(out, dpi=110)
