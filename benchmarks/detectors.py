"""KNN and Mahalanobis against pytorch-ood, on a bank of 15,000 × 2,048 with 7 classes, on the CPU."""

import time
from collections.abc import Iterator

import pytorch_ood.detector
import torch

from benchmarks.measure import Line, in_turns
from dfc.ood.detectors.knn import KNN
from dfc.ood.detectors.mahalanobis import Mahalanobis
from dfc.ood.features import Features
from dfc.ood.metrics import auroc


def detectors() -> Iterator[Line]:
    torch.manual_seed(0)
    labels = torch.arange(15_000) % 7
    train = Features(torch.rand(15_000, 2048), labels=labels)
    val, tuning, queries = (Features(torch.rand(count, 2048)) for count in (2000, 1000, 5000))

    def our_knn() -> None:
        detector = KNN()
        detector.fit(train, val)
        detector.tune(val, tuning)
        detector(queries)

    def their_knn() -> None:
        fitted = [pytorch_ood.detector.KNN(None, k=int(k)) for k in KNN().candidates]
        areas = []
        for detector in fitted:
            detector.fit_features(train.features, labels)
            areas.append(auroc(*(detector.predict_features(part.features).numpy() for part in (val, tuning))))
        fitted[areas.index(max(areas))].predict_features(queries.features)

    ours, theirs = in_turns(our_knn, their_knn, rounds=1, clock=time.process_time)
    detail = f"{ours:.1f} against {theirs:.1f} CPU s; 3,000 images tune, 5,000 are scored"
    yield Line("KNN with its sweep, faster than pytorch-ood", theirs / ours, "≥ 3", detail)

    own, other = Mahalanobis(), pytorch_ood.detector.Mahalanobis(None).fit_features(train.features, labels)
    own.fit(train, val)
    ours, theirs = in_turns(
        lambda: own(queries), lambda: other.predict_features(queries.features), clock=time.process_time
    )
    detail = f"{ours:.2f} against {theirs:.2f} CPU s for 5,000 images"
    yield Line("Mahalanobis scoring, faster than pytorch-ood", theirs / ours, "≥ 5", detail)
