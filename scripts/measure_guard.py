"""A run's guard beside one fitted on the same images with no training: the share of each verdict, in percent.

usage: python scripts/measure_guard.py DATASET_FOLDER RUN...
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd

from dfc import Guard
from dfc.locations import data_root
from dfc.runs.folder import RunFolder

MOST_IMAGES = {"test": 3000, "adjacent": 1000}
MOST_OUTSIDE = 200  # of each out-of-domain set


def verdicts_of(dataset: Path, run: Path) -> pd.DataFrame:
    splits, tested = pd.read_csv(run / "splits.csv", dtype=str), pd.read_parquet(run / "scores.parquet")
    labels = splits.set_index("sample")["label"]
    with tempfile.TemporaryDirectory() as folder:
        listing = Path(folder, "known.csv")
        labels[splits["split"].isin(["train", "val", "calibration"]).array].rename_axis("file").to_csv(listing)
        size = RunFolder(run).required_settings().values["ood.filter_image_size"]
        untrained = Guard.fit(listing, image_root=dataset, filter_image_size=size)
    tables = []
    for kind, guard in {"trained": Guard.load(run), "untrained": untrained}.items():
        for name, rows in tested.groupby("set"):
            samples = rows["sample"].sample(min(len(rows), MOST_IMAGES.get(name, MOST_OUTSIDE)), random_state=0)
            root = dataset if name in MOST_IMAGES else data_root() / "ood" / name
            table = pd.DataFrame(guard([root / sample for sample in samples]))
            table["correct"] = table["label"] == samples.map(labels).array
            tables.append(table.assign(guard=kind, images=name if name in MOST_IMAGES else "outside", run=run.name))
    return pd.concat(tables, ignore_index=True)


if __name__ == "__main__":
    dataset, *runs = map(Path, sys.argv[1:])
    verdicts = pd.concat([verdicts_of(dataset, run) for run in runs], ignore_index=True)
    shares = pd.get_dummies(verdicts["verdict"]).assign(correct=verdicts["correct"])
    print((100 * shares.groupby([verdicts[key] for key in ("images", "guard", "run")]).mean()).round(2).to_csv())
