"""Figures from the literature. Each file names its sources."""

from pathlib import Path

import pandas as pd


def _read(name: str) -> pd.DataFrame:
    rows = pd.read_csv(Path(__file__).with_name(name), comment="#", keep_default_na=False, na_values={"auroc": [""]})
    return rows.rename(columns={"method": "recipe"})


def domain_bench() -> pd.DataFrame:
    keys = ["dataset", "recipe", "detector", "ood_kind", "ood_set"]
    return _read("domain_bench.csv").melt(keys, ["fpr95", "auroc"], "metric", "published").dropna()


def domainbed() -> pd.DataFrame:
    return _read("domainbed.csv").rename(columns={"accuracy": "published", "source": "published_source"})
