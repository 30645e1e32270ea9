"""Figures from the literature. Each file names its sources."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from dfc.configs import plain_settings, read_yaml
from dfc.locations import find_config

_PROTOCOL = {
    **dict.fromkeys(
        ["data.max_images", "trainer.limit_train_batches", "optimizer.class_path", "lr_scheduler.class_path"]
    ),
    **{"ood.filter_model": "facebook/dinov2-small", "ood.filter_image_size": 224, "ood.p": 0.99},
}


def _read(name: str) -> pd.DataFrame:
    rows = pd.read_csv(Path(__file__).with_name(name), comment="#", keep_default_na=False, na_values={"auroc": [""]})
    return rows.rename(columns={"method": "recipe"})


def domain_bench() -> pd.DataFrame:
    """The figures of the first paper and of its follow-up, a row for each metric."""
    return pd.concat([_by_metric("domain_bench.csv"), teacher_guided()], ignore_index=True)


def teacher_guided() -> pd.DataFrame:
    """The follow-up's alone."""
    return _by_metric("teacher_guided.csv")


def _by_metric(name: str) -> pd.DataFrame:
    keys = ["dataset", "recipe", "detector", "ood_kind", "ood_set"]
    return _read(name).melt(keys, ["fpr95", "auroc"], "metric", "published").dropna()


def domainbed() -> pd.DataFrame:
    """Published accuracies on each left-out domain."""
    return _read("domainbed.csv").rename(columns={"accuracy": "published", "source": "published_source"})


def departures(settings: Mapping[str, Any], method: str) -> list[str]:
    """A run's settings, by plain key, that are not those of its method's file or of the published protocol."""
    file = find_config(f"configs/method/{method}.yaml")
    if not file.is_file():
        return []
    recipe = plain_settings(read_yaml(file)) | _PROTOCOL
    return [f"{key} {settings[key]}, not {value}" for key, value in recipe.items() if settings.get(key, value) != value]
