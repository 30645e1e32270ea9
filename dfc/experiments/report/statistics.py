"""Means, tests and intervals. The seed is always the unit that is repeated."""

import numpy as np
import pandas as pd
from scipy import stats

from dfc.experiments.report.labels import ALL


def across_seeds(rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """`mean`, sample deviation `sd` and `n` of the column `value`, which has one row per seed and `keys`."""
    return rows.groupby(keys)["value"].agg(mean="mean", sd="std", n="count").reset_index()


def shared_seeds(rows: pd.DataFrame, keys: list[str], over: str) -> pd.DataFrame:
    """Each seed's mean `value` over the column `over`, for the seeds that none of its members lacks."""
    return _of_shared_seeds(rows, keys, over).groupby([*keys, "seed"])["value"].mean().reset_index()


def _of_shared_seeds(rows: pd.DataFrame, keys: list[str], over: str) -> pd.DataFrame:
    members = rows.groupby(keys)[over].transform("nunique")
    return rows[rows.groupby([*keys, "seed"])[over].transform("nunique") == members]


def paired_seeds(pairs: pd.DataFrame, keys: list[str], over: str) -> pd.DataFrame:
    """The same for both `value` and `baseline_value`."""
    sides = _of_shared_seeds(pairs, keys, over).groupby([*keys, "seed"])[["value", "baseline_value"]]
    return sides.mean().reset_index()


def paired_change(pairs: pd.DataFrame, keys: list[str], over: str) -> pd.DataFrame:
    """`value` less `baseline_value` with its interval, each side's mean, and the count of `members` of `over`.

    Each seed is first averaged over the members, and a seed that lacks one of them is left out.
    """
    seeds = paired_seeds(pairs, keys, over)
    changes = with_interval(across_seeds(seeds.assign(value=seeds["value"] - seeds["baseline_value"]), keys))
    sides = seeds.groupby(keys).agg(own_mean=("value", "mean"), baseline_mean=("baseline_value", "mean"))
    return changes.join(sides, on=keys).join(pairs.groupby(keys)[over].nunique().rename("members"), on=keys)


def over_datasets(pairs: pd.DataFrame, keys: list[str], name: str = ALL) -> pd.DataFrame:
    """The change over all the datasets, where there are several."""
    overall = paired_change(pairs, keys, "dataset")
    return overall[overall["members"] > 1].assign(dataset=name)


def pooled(rows: pd.DataFrame, keys: list[str], over: str) -> pd.DataFrame:
    """The mean of the members' means, the deviation across their shared seeds, and the fewest seeds of any member."""
    each = across_seeds(rows, [*keys, over])
    means = each.groupby(keys).agg(mean=("mean", "mean"), n=("n", "min"), members=(over, tuple)).reset_index()
    spread = across_seeds(shared_seeds(rows, keys, over), keys)[[*keys, "sd"]]
    return means.merge(spread, on=keys, how="left")


def wilcoxon_less(differences: np.ndarray) -> float:
    """The one-sided signed-rank p-value for differences below zero. Zeros are dropped, as Wilcoxon did."""
    # Rounding keeps floating-point noise from breaking a tie or passing for a change.
    changes = np.round(differences, 9)
    changes = changes[changes != 0]
    return float(stats.wilcoxon(changes, alternative="less").pvalue) if len(changes) else 1.0


def with_interval(summary: pd.DataFrame) -> pd.DataFrame:
    """Add the 95% t interval of the mean, which one seed leaves undefined."""
    half = stats.t.ppf(0.975, summary["n"] - 1) * summary["sd"] / np.sqrt(summary["n"])
    return summary.assign(low=summary["mean"] - half, high=summary["mean"] + half)
