"""Synthetic run folders, in the form that `fit` writes."""

import json
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

FPR = {
    "pt_knn": (80, 1),
    "knn": (60, 30),
    "df_knn": (61, 3),
    "df98_knn": (62, 2),
    "df_mahalanobis_pp": (55, 3),
    "fused": (52, 2),
}


def write_run(
    root: Path,
    dataset="eurosat",
    method="ce_resnet",
    seed=0,
    *,
    sets=("adjacent", "mnist", "svhn"),
    fpr=FPR,
    targets=(),
    sources=(),
    images=0,
    config=None,
    **record,
) -> Path:
    folder = root / f"run{len(list(root.glob('run*'))):03}"
    folder.mkdir(parents=True)
    keys = {"dataset": dataset, "method": method, "target_domain": "+".join(targets), "seed": seed}
    keys["settings"] = record.pop("settings", f"{zlib.crc32((dataset + method).encode()):08x}")
    rng = np.random.default_rng(zlib.crc32(repr(keys).encode()))

    def save(name, rows):
        pd.DataFrame([keys | row for row in rows]).to_csv(folder / name, index=False)

    parts = [(name, "val") for name in sources] + [(name, "test") for name in (*sources, *targets)]
    parts = parts or [(dataset, "val"), (dataset, "test")]
    save("accuracy.csv", [{"domain": d, "split": s, "n": 99, "accuracy": rng.uniform(80, 90)} for d, s in parts])
    rows = []
    for detector, levels in fpr.items():
        for name in sets:
            value = levels[name != "adjacent"] * rng.uniform(0.8, 1.2)
            kind = "in_domain" if name == "adjacent" else "out_of_domain"
            metrics = {
                "fpr95": value,
                "fpr95_id_positive": value / 2,
                "auroc": 100 - value / 3,
                "aupr_in": 9,
                "aupr_out": 8,
            }
            rows.append({"detector": detector, "ood_set": name, "ood_kind": kind, "n_id": 99, "n_ood": 99} | metrics)
    if rows:
        save("results.csv", rows)
        meters = [(features, reader) for features in ("classifier", "dinov2") for reader in ("detector", "probe")]
        save(
            "collapse.csv",
            [{"features": f, "reader": r, "bits": rng.uniform(), "error": 5, "n": 99} for f, r in meters],
        )
    if images:
        names = np.repeat(["test", *sets], images)
        shift = {
            d: np.where(names == "adjacent", *(3 - np.log10(np.array(fpr[d]) ** 1.2))) * (names != "test") for d in fpr
        }
        scores = {detector: rng.normal(1.6 * shift[detector]) for detector in fpr}
        pd.DataFrame({"set": names, "sample": "x"} | scores).to_parquet(folder / "scores.parquet")
    (folder / "config.yaml").write_text(yaml.safe_dump({"seed_everything": seed} | (config or {})))
    about = {"format_version": 1, "finished": True, "command": "fit", "held_out_classes": ["River"], "ood_sets": sets}
    (folder / "run.json").write_text(json.dumps(keys | about | record))
    return folder


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def add_run(runs):
    return lambda *args, **options: write_run(runs, *args, **options)
