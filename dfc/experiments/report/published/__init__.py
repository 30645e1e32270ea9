"""Figures from the literature. Each file names its sources."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from dfc.runs.settings import shipped_values

_UNSET = ("data.max_images", "trainer.limit_train_batches", "optimizer.class_path", "lr_scheduler.class_path")
_NETWORK = {"model.backbone": "resnet50.tv_in1k", "model.weights": None}  # as the benchmarks' own configs have it
_FILTER = {"ood.filter_model": "facebook/dinov2-small", "ood.filter_image_size": 224, "ood.p": 0.99}


def _read(name: str) -> pd.DataFrame:
    return pd.read_csv(Path(__file__).with_name(name), comment="#", keep_default_na=False, na_values={"auroc": [""]})


def domain_bench() -> pd.DataFrame:
    """The figures of the first paper and of its follow-up, a row for each metric."""
    rows = pd.concat(map(_read, ["domain_bench.csv", "teacher_guided.csv"]))
    keys = ["dataset", "method", "detector", "ood_kind", "ood_set"]
    return rows.melt(keys, ["fpr95", "auroc"], "metric", "published").dropna()


def domainbed() -> pd.DataFrame:
    """Published accuracies on each left-out domain."""
    return _read("domainbed.csv").rename(columns={"accuracy": "published", "source": "published_source"})


def departures(settings: Mapping[str, Any], method: str) -> list[str]:
    """A run's settings, by plain key, that are not those of its method's file or of the published protocol."""
    if recipe := shipped_values(f"method/{method}"):
        recipe = _NETWORK | recipe | dict.fromkeys(_UNSET) | _FILTER
    return [f"{key} {settings[key]}, not {value}" for key, value in recipe.items() if settings.get(key, value) != value]


def sources_of(rows: pd.DataFrame) -> str:
    """Where the figures for those rows' datasets, methods and detectors were published."""
    keys = ["dataset", "method", "detector"]
    first, second = (
        _read(name).query("ood_set == ''").merge(rows[keys]) for name in ("domain_bench.csv", "teacher_guided.csv")
    )
    tables = sorted({int(number) for cell in first["table"] for number in cell.split("+")})
    sources = [f"arXiv 2512.04034, Table{'s' * (len(tables) > 1)} {' and '.join(map(str, tables))}"] if tables else []
    sources += ["arXiv 2603.11269"] if len(second) else []
    return f"Yang et al., {'; '.join(sources)}"
