"""How well the known classes are told apart, by domain and by class. Figures are in percent."""

import math
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import precision_recall_fscore_support
from torch import Tensor
from torchmetrics.functional.classification import multiclass_calibration_error

from dfc.evaluation.sets import AnySet, Sets
from dfc.ood.accuracy import knn_vote
from dfc.ood.features import Features, required

_SPLIT_OF_PART = {"val": "val", "test": "test", "target": "test"}
_CALIBRATION_BINS = 15  # as in Guo et al. 2017


def accuracy_tables(sets: Sets[AnySet], read: Callable[[AnySet], Features]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """accuracy.csv and per_class.csv."""
    overall, by_class = [], []
    for name in (name for name in _SPLIT_OF_PART if name in sets.parts):
        features, domains = read(sets.parts[name]), sets.parts[name].domains
        assert domains is not None
        labels, predicted = required(features.labels, "labels").cpu(), _predict(features, sets, read).cpu()
        for domain in sorted(set(domains)):
            rows, place = torch.from_numpy(domains == domain), {"domain": domain, "split": _SPLIT_OF_PART[name]}
            accuracy = 100 * (labels[rows] == predicted[rows]).double().mean().item()
            error = (
                math.nan if features.logits is None else _calibration_error(features.logits.cpu()[rows], labels[rows])
            )
            overall.append(place | {"n": int(rows.sum()), "accuracy": accuracy, "calibration_error": error})
            precision, recall, _, images = precision_recall_fscore_support(
                labels[rows], predicted[rows], labels=range(len(sets.classes)), zero_division=np.nan
            )
            figures = {"n": images.astype(int), "recall": 100 * recall, "precision": 100 * precision}
            by_class.append(pd.DataFrame(place | {"label": sets.classes} | figures))
    return pd.DataFrame(overall), pd.concat(by_class, ignore_index=True)


def is_correct(features: Features, sets: Sets[AnySet], read: Callable[[AnySet], Features]) -> np.ndarray:
    """For each of some known images, whether it is classified correctly."""
    return (_predict(features, sets, read) == required(features.labels, "labels")).cpu().numpy()


def _predict(features: Features, sets: Sets[AnySet], read: Callable[[AnySet], Features]) -> Tensor:
    if features.logits is not None:
        return features.logits.argmax(dim=1)
    train = read(sets.parts["train"])
    return knn_vote(train.features, required(train.labels, "labels"), features.features)


def _calibration_error(logits: Tensor, labels: Tensor) -> float:
    if logits.shape[1] <= max(1, int(labels.max())):
        return math.nan
    probabilities = logits.softmax(dim=1)  # torchmetrics would take small logits for probabilities
    return 100 * multiclass_calibration_error(probabilities, labels, logits.shape[1], _CALIBRATION_BINS).item()
