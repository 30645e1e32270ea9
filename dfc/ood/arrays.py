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
    """Fit detectors, and measure how well they tell known images from each out-of-distribution set.

    Each set of images is a `Features`, or a bare NumPy or torch array [images, width].

    Args:
        train: The training images. Without labels, they are one class.
        val: Other known images, for thresholds and scales.
        test: The known images that are compared with each set in `ood`.
        ood: The out-of-distribution sets, by name. One called `adjacent` counts as in-domain.
        detectors: Their names, as in `--ood.detectors`. By default, all of the usual ones that the spaces allow.
        tuning: Out-of-domain images on which detectors choose their hyperparameters.
        custom: Your own detectors, by the names that `detectors` uses for them.
        k: The domain filter measures the distance to the k-th nearest training image.
        p: The share of known images that the domain filter lets through.

    Returns:
        A row for each detector and set, with the metrics in percent.

    Raises:
        DfcError: If the arrays do not fit together or are not finite, or if a detector needs a space that is missing.

    Example:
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
