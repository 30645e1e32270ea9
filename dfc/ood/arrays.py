"""The results table from features that the user brings."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import torch

from dfc.errors import DfcError
from dfc.ood.checks import checked_features
from dfc.ood.detector import Detector
from dfc.ood.precision import full_precision
from dfc.ood.results import compare
from dfc.ood.suite import DEFAULT_NAMES, Suite


def evaluate(
    train: Any,
    val: Any,
    test: Any,
    ood: Mapping[str, Any],
    detectors: Sequence[str] | None = None,
    *,
    tuning: Any = None,
    custom: Mapping[str, Detector] | None = None,
    k: int = 50,
    p: float = 0.99,
) -> pd.DataFrame:
    """Fit detectors on `train` and `val`, and compare `test` with each set in `ood`: a row for each pair, in percent.

    Each argument is a `Features`, or a bare NumPy or torch array [images, width]. Training images without labels are
    one class. A set called `adjacent` counts as in-domain. `detectors` are named as in `--ood.detectors`, and are by
    default all of that table that the given spaces allow; `tuning`, `custom`, `k` and `p` are as in `--ood.*` too.

        train = Features(train_array, labels=train_labels)
        table = evaluate(train, val_array, test_array, {"night": night_array}, detectors=["knn", "mahalanobis"])
    """
    if not isinstance(ood, Mapping) or not ood:
        raise DfcError('`ood` names one set of features or more, such as {"night": features}.')
    train = checked_features(train, "train")
    if train.labels is None:
        train = replace(train, labels=torch.zeros(len(train), dtype=torch.long, device=train.features.device))
    val, test = checked_features(val, "val", train), checked_features(test, "test", train)
    outside = {name: checked_features(given, name, train) for name, given in ood.items()}
    tuning = None if tuning is None else checked_features(tuning, "tuning", train)

    if detectors is None:
        table = Suite(DEFAULT_NAMES, offered=train.offers | {"domain"}).detectors
        names = [name for name, detector in table.items() if detector.needs <= train.offers]
    else:
        names = [detectors] if isinstance(detectors, str) else list(detectors)
    suite = Suite(names, offered=train.offers, custom=custom, k=k, p=p)
    if detectors is not None and suite.not_applicable:
        raise DfcError(f"The detectors {suite.not_applicable} need `logits` or a `head`, which `train` does not have.")
    with full_precision(train.features.device):
        suite.fit(train, val, tuning)
        return compare(suite.score(test), {name: suite.score(record) for name, record in outside.items()})
