"""The collapse meter, read in each space of a run's features."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch

from dfc.ood.collapse import Bound, read_domain
from dfc.ood.features import FROZEN_SPACES, Features

# By features and reader, a `Bound` as a list, which a checkpoint and run.json can hold.
Bounds = dict[str, dict[str, list[Any]]]
COLUMNS = ["features", "reader", *Bound._fields]


def read_meter(train: Features, val: Features, seen: Features, unseen: Sequence[Features]) -> Bounds:
    """The readers learn from the out-of-domain images in `seen`, and are tested on those in `unseen`."""
    if not unseen or len(val) < 2:
        return {}
    spaces = {"classifier": "features", **{name: name for name in train.variants if name not in FROZEN_SPACES}}
    if train.domain_features is not None:
        spaces["dinov2"] = "domain"
    bounds = {}
    for name, space in spaces.items():
        others = torch.cat([features.space(space) for features in unseen])
        readers = read_domain(train.space(space), val.space(space), seen.space(space), others)
        bounds[name] = {reader: list(bound) for reader, bound in readers.items()}
    return bounds


def as_metrics(bounds: Bounds) -> dict[str, float]:
    """The keys that are logged during training."""
    return metrics_of(as_table(bounds))


def metrics_of(table: pd.DataFrame | None) -> dict[str, float]:
    """The same keys, from collapse.csv."""
    metrics = {}
    for row in [] if table is None else table.reindex(columns=COLUMNS).itertuples():
        metrics[f"collapse/{row.features}/{row.reader}"] = row.bits
        if pd.notna(row.effective_rank):
            metrics[f"collapse/{row.features}/effective_rank"] = row.effective_rank
    return metrics


def as_table(bounds: Bounds) -> pd.DataFrame | None:
    """collapse.csv."""
    rows = [(name, reader, *Bound(*bound)) for name in bounds for reader, bound in bounds[name].items()]
    return pd.DataFrame(rows, columns=COLUMNS) if rows else None
