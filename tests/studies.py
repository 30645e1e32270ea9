"""Synthetic run folders in the form that `fit` writes, and the report's reading of runs."""

import json
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

from dfc.evaluation.shift_table import FIGURES as SHIFT_FIGURES
from dfc.experiments.report.choices import Choices
from dfc.experiments.report.found import find_runs
from dfc.experiments.report.study import read_study
from dfc.experiments.report.writing import study_tables

FPR = {
    "pt_knn": (80, 1),
    "knn": (60, 30),
    "df_knn": (61, 3),
    "df98_knn": (62, 2),
    "df_mahalanobis_pp": (55, 3),
    "fused": (52, 2),
}
PACS = ["art_painting", "cartoon", "photo", "sketch"]
INSURE = {
    "model.class_path": "dfc.models.InsureModule",
    **{"model.training_mask": "hard", "model.inference_mask": "hard", "model.purification_head": "class"},
    **{"model.domain_weight": 1.0, "model.bottleneck_weight": 1e-7, "model.purification_weight": 1.0},
    **{"model.class_sufficiency_weight": 9.0, "model.domain_sufficiency_weight": 9.0, "model.sparsity_weight": 1.0},
    **{"data.source_domains": None, "data.target_domain": None},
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
    shifts=(),
    rate=5,
    config=None,
    **record,
) -> Path:
    folder = root / f"run{len(list(root.glob('run*'))):03}"
    folder.mkdir(parents=True)
    keys = {"dataset": dataset, "method": method, "target_domain": "+".join(targets), "seed": seed}
    keys["settings"] = "stale"  # a report derives it anew
    rng = np.random.default_rng(zlib.crc32(repr([keys, config, record]).encode()))

    def save(name, rows):
        pd.DataFrame([keys | row for row in rows]).to_csv(folder / name, index=False)

    parts = [(name, "val") for name in sources] + [(name, "test") for name in (*sources, *targets)]
    parts = parts or [(dataset, "val"), (dataset, "test")]
    save("accuracy.csv", [{"domain": d, "split": s, "n": 99, "accuracy": rng.uniform(80, 90)} for d, s in parts])
    rows = []
    for detector, levels in fpr.items():
        for name in sets:
            value = levels[name != "adjacent"] * rng.uniform(0.8, 1.2)
            kind = "in_domain" if name == "adjacent" else "in_target" if "adjacent:" in name else "out_of_domain"
            metrics = {
                "fpr95": value,
                "fpr95_id_positive": value / 2,
                "auroc": 100 - value / 3,
                "aupr_in": 9,
                "aupr_out": 8,
                "oscr": 90 - value / 3,
            }
            rows.append({"detector": detector, "ood_set": name, "ood_kind": kind, "n_id": 99, "n_ood": 99} | metrics)
    if rows:
        save("results.csv", rows)
        meters = [(features, reader) for features in ("classifier", "dinov2") for reader in ("detector", "probe")]
        save(
            "collapse.csv",
            [{"features": f, "reader": r, "bits": rng.uniform(), "error": 5, "n": 99} for f, r in meters],
        )
    if shifts:
        rows = []
        for name in ("test", *shifts):
            kind = "none" if name == "test" else "target" if name in targets else "change"
            place = {"shift": name, "shift_kind": kind, "n": 99, "accuracy": rng.uniform(60, 80)}
            for detector in fpr:
                figures = dict(zip(SHIFT_FIGURES, rng.uniform(5, 95, 3), strict=True))
                rows.append(place | {"detector": detector, "false_alarm_rate": rate} | figures)
        save("shift.csv", rows)
    if images:
        names = np.repeat(["test", *sets], images)
        shift = {
            d: np.where(names == "adjacent", *(3 - np.log10(np.array(fpr[d]) ** 1.2))) * (names != "test") for d in fpr
        }
        scores = {detector: rng.normal(1.6 * shift[detector]) for detector in fpr}
        pd.DataFrame({"set": names, "sample": "x"} | scores).to_parquet(folder / "scores.parquet")
    (folder / "config.yaml").write_text(yaml.safe_dump({"seed_everything": seed} | (config or {})))
    about = {"format_version": 1, "finished": True, "command": "fit", "held_out_classes": ["River"]}
    about["ood_sets"] = [name for name in sets if "adjacent:" not in name]
    (folder / "run.json").write_text(json.dumps(keys | about | record))
    return folder


def load_study(roots):
    return read_study(find_runs(roots))


def tables(runs, baseline=None, **choices):
    return {table.name: table for table in study_tables(load_study([runs]), Choices(baseline=baseline, **choices))}


def cell(table, **where):
    [row] = [row for row in table.data.to_dict("records") if where.items() <= row.items()]
    return row


def far_fpr(folders, detector):
    results = [pd.read_csv(folder / "results.csv") for folder in folders]
    return np.array([rows.fpr95[(rows.detector == detector) & (rows.ood_set != "adjacent")].mean() for rows in results])


# The number of runs in each grid of configs/sweep.
SHIPPED_GRIDS = {
    **{"domain_bench": 165, "percentiles": 165, "teacher": 80, "domainbed": 198, "mask_kinds": 24, "seed_spread": 90},
    **{"single_source": 24, "single_source_domain_net": 36, "purification": 24, "loss_terms": 96},
    **{"lora": 165, "eurosat_cpu": 5, "pacs_open_set_cpu": 24},
}
