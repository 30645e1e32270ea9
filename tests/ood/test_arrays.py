"""`dfc.ood.evaluate` on arrays that no run made."""

import numpy as np
import pytest
import torch
from sklearn.covariance import EmpiricalCovariance
from sklearn.metrics import roc_auc_score

import dfc
from dfc.ood import Detector, Features

RANDOM = np.random.default_rng(0)
TRAIN, VAL, TEST, FAR = (RANDOM.normal(1, scale, (count, 6)) for count, scale in ((200, 1), (40, 1), (50, 1), (30, 2)))


class Longest(Detector):
    reads = ("texture",)

    def forward(self, batch):
        return batch.space("texture").norm(dim=1)


def auroc(inside, outside):
    return 100 * roc_auc_score([0] * len(inside) + [1] * len(outside), np.concatenate([inside, outside]))


@pytest.mark.parametrize("form", [np.asarray, torch.tensor, np.asfortranarray, np.ndarray.tolist, Features])
def test_bare_arrays_against_scikit_learn(form):
    results = dfc.ood.evaluate(form(TRAIN), form(VAL), form(TEST), {"far": form(FAR)}).set_index("detector")
    distance = EmpiricalCovariance().fit(TRAIN).mahalanobis
    assert list(results.index) == ["mahalanobis", "knn", "mahalanobis_pp"]
    assert results.loc["mahalanobis", "auroc"] == pytest.approx(auroc(distance(TEST), distance(FAR)))


def test_a_users_detector_names_its_space():
    train, val, test, far = (Features(part, variants={"texture": part[:, :2]}) for part in (TRAIN, VAL, TEST, FAR))
    results = dfc.ood.evaluate(train, val, test, {"far": far}, ["knn@texture"], custom={"own": Longest()})
    expected = auroc(*(np.linalg.norm(part[:, :2], axis=1) for part in (TEST, FAR)))
    assert list(results["detector"]) == ["knn@texture", "own"] and results["auroc"][1] == pytest.approx(expected)
    with pytest.raises(dfc.DfcError, match="own reads the space 'texture'"):
        dfc.ood.evaluate(TRAIN, VAL, TEST, {"far": FAR}, custom={"own": Longest()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"test": TEST[0]}, r"`test`.*\(images, width\)"),
        ({"val": VAL[:0]}, "at least one image"),
        ({"ood": {"far": FAR[:, :5]}}, "`far`.*width of 5.*have 6"),
        ({"test": np.where(np.arange(50)[:, None] == 7, np.nan, TEST)}, "NaN.*row 7"),
        ({"train": Features(TRAIN, labels=np.zeros(199))}, "200 features, but 199 labels"),
        ({"train": Features(TRAIN, labels=RANDOM.random(200))}, "whole number"),
        ({"train": Features(TRAIN, domain_features=TRAIN)}, "`val` lacks the space 'domain'"),
        ({"train": Features(TRAIN, logits=TRAIN[:9])}, "200 features, but 9 logits"),
        ({"train": [["a", "b"]]}, "arrays of numbers"),
        ({"ood": FAR}, "names one set"),
        ({"detectors": ["energy"]}, "need `logits`"),
        ({"detectors": ["df_knn"]}, "reads the space 'domain'"),
    ],
)
def test_arrays_that_cannot_be_used(change, message):
    with pytest.raises(dfc.DfcError, match=message):
        dfc.ood.evaluate(**{"train": TRAIN, "val": VAL, "test": TEST, "ood": {"far": FAR}} | change)
