"""How well the known classes are told apart, by domain and by class. Figures are in percent."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torchmetrics.functional.classification import multiclass_calibration_error, multiclass_stat_scores

from dfc.evaluation.sets import Members, Sets
from dfc.ood.accuracy import knn_vote
from dfc.ood.features import Features, required

_SPLIT_OF_PART = {"val": "val", "test": "test", "target": "test"}
_CALIBRATION_BINS = 15  # as in Guo et al. 2017


@dataclass(frozen=True)
class _Predictions:
    """Of one domain's images in one split."""

    domain: str
    split: str
    labels: Tensor
    predicted: Tensor
    logits: Tensor | None


def accuracy_tables(sets: Sets[Members], read: Callable[[Members], Features]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """accuracy.csv and per_class.csv."""
    overall, by_class = [], []
    for own in _predictions(sets, read):
        place = {"domain": own.domain, "split": own.split}
        width = max(2, len(sets.classes), int(own.predicted.max()) + 1)
        counts = multiclass_stat_scores(own.predicted, own.labels, width, average="none").numpy()
        hits, wrongly_chosen, _, _, images = counts.T
        accuracy = 100 * (hits.sum() / images.sum())
        overall.append(place | {"n": images.sum(), "accuracy": accuracy, "calibration_error": _calibration_error(own)})
        with np.errstate(invalid="ignore"):  # a class with no image, or one never chosen, has no figure
            shares = {"recall": 100 * (hits / images), "precision": 100 * (hits / (hits + wrongly_chosen))}
        figures = pd.DataFrame({"n": images} | shares)[: len(sets.classes)]
        by_class.append(pd.DataFrame(place | {"label": sets.classes}).join(figures))
    return pd.DataFrame(overall), pd.concat(by_class, ignore_index=True)


def is_correct(sets: Sets[Members], read: Callable[[Members], Features]) -> np.ndarray:
    """For each known test image, whether it is classified correctly."""
    record = read(sets.parts["test"])
    return (_predict(record, sets, read) == required(record.labels, "labels")).cpu().numpy()


def _predict(record: Features, sets: Sets[Members], read: Callable[[Members], Features]) -> Tensor:
    if record.logits is not None:
        return record.logits.argmax(dim=1)
    train = read(sets.parts["train"])
    return knn_vote(train.features, required(train.labels, "labels"), record.features)


def _predictions(sets: Sets[Members], read: Callable[[Members], Features]) -> Iterator[_Predictions]:
    for name, split in _SPLIT_OF_PART.items():
        if name not in sets.parts:
            continue
        record, domains = read(sets.parts[name]), sets.parts[name].domains
        predicted = _predict(record, sets, read)
        assert domains is not None
        for domain in sorted(set(domains)):
            own = torch.from_numpy(domains == domain)
            logits = None if record.logits is None else record.logits.cpu()[own]
            yield _Predictions(
                domain, split, required(record.labels, "labels").cpu()[own], predicted.cpu()[own], logits
            )


def _calibration_error(own: _Predictions) -> float:
    if own.logits is None or own.logits.shape[1] <= max(1, int(own.labels.max())):
        return math.nan
    probabilities = own.logits.softmax(dim=1)  # torchmetrics would take small logits for probabilities
    return 100 * multiclass_calibration_error(probabilities, own.labels, own.logits.shape[1], _CALIBRATION_BINS).item()
