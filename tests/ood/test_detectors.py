import numpy as np
import pytest
import torch
from sklearn.covariance import LedoitWolf
from sklearn.metrics import roc_auc_score
from torch import nn

from dfc.errors import DfcError
from dfc.ood import PytorchOOD
from dfc.ood.suite import DEFAULT_NAMES, DETECTORS, Suite

theirs = pytest.importorskip("pytorch_ood.detector")


def linear(head):
    layer = nn.Linear(*head.weight.T.shape)
    layer.load_state_dict(head._asdict())
    return layer


def oracle(name, train, val, batch, setting=None):
    """pytorch-ood's score, brought to OpenOOD's scale."""
    head = linear(train.head)
    if name in ("msp", "energy"):
        return {"msp": theirs.MaxSoftmax, "energy": theirs.EnergyBased}[name](None).predict_logits(batch.logits)
    if name == "react":
        fitted = theirs.ReAct(None, head, percentile=(setting or 90) / 100).fit_feature_maps(val.features, val.labels)
        return fitted.predict_feature_maps(batch.features)
    detector, rescale = {
        "mahalanobis": (theirs.Mahalanobis(None), lambda scores: 2 * len(train) * scores),
        "knn": (theirs.KNN(None, k=int(setting or 50) or 1), torch.square),
        "nci": (theirs.NCI(None, head, alpha=setting or 1e-4), torch.clone),
    }[name]
    return rescale(detector.fit_features(train.features, train.labels).predict_features(batch.features))


@pytest.mark.parametrize("name", ["msp", "energy", "mahalanobis", "knn", "react", "nci"])
def test_scores_agree_with_pytorch_ood(name, draw):
    train, val, batch = draw(600), draw(100), draw(200, shift=0.5)
    detector = DETECTORS[name]()
    detector.fit(train, val)
    expected = oracle(name, train, val, batch).double()
    torch.testing.assert_close(detector(batch).double(), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "grid"),
    [("knn", [50, 100, 200, 500]), ("react", [85, 90, 95, 99]), ("nci", [1e-4, 1e-3, 1e-2, 1e-1])],
)
def test_the_sweep_keeps_the_best_auroc(name, grid, draw):
    train, val, tuning = draw(600), draw(100), draw(100, shift=0.4)
    suite = Suite([name])
    suite.fit(train, val, tuning)
    is_ood = np.repeat([0, 1], 100)
    areas = {
        setting: roc_auc_score(is_ood, torch.cat([oracle(name, train, val, part, setting) for part in (val, tuning)]))
        for setting in grid
    }
    assert len(set(areas.values())) > 1
    assert list(suite.hyperparameters()[name].values()) == [max(areas, key=areas.get)]


@pytest.mark.parametrize("images", [12, 400])
def test_mahalanobis_pp_and_its_margin_against_scikit_learn(images, draw):
    train, batch = draw(images), draw(50, shift=1)
    detector, margin = DETECTORS["mahalanobis_pp"](), DETECTORS["class_margin"]()
    margin.fit(train, train)
    detector.fit(train, train)
    bank, queries = (nn.functional.normalize(part.features.double()).numpy() for part in (train, batch))
    means = np.stack([bank[train.labels == label].mean(axis=0) for label in range(4)])
    fitted = LedoitWolf(assume_centered=True).fit(bank - means[train.labels])
    distances = np.array([fitted.mahalanobis(queries - mean) for mean in means])
    np.testing.assert_allclose(detector(batch), distances.min(axis=0), rtol=1e-4)
    np.testing.assert_allclose(margin(batch), distances.min(axis=0) - distances.mean(axis=0), rtol=1e-3)


@pytest.mark.parametrize("name", DEFAULT_NAMES)
def test_a_score_ignores_its_batch_and_survives_saving(name, draw):
    train, val, batch = draw(300), draw(80), draw(40, shift=1)
    suite = Suite([name])
    suite.fit(train, val, draw(50, shift=0.3))
    scores = suite.score(batch)[name]
    torch.testing.assert_close(suite.score(batch[7:8])[name], scores[7:8], rtol=1e-4, atol=1e-5)
    loaded = Suite([name])
    loaded.detectors[name].load_state_dict(suite.detectors[name].state_dict())
    assert torch.equal(loaded.score(batch)[name], scores)


@pytest.mark.parametrize(("name", "options"), [("ViM", {"d": 8}), ("fDBD", {}), ("GEN", {"gamma": 0.5})])
def test_pytorch_ood_detectors_join_the_suite_and_the_filter(name, options, draw):
    train, val, batch = draw(300), draw(80), draw(40, shift=1)
    suite = Suite(["df_own"], custom={"own": PytorchOOD(name, options)})
    suite.fit(train, val)
    if name == "GEN":
        expected = theirs.GEN(None, gamma=0.5).predict_logits(batch.logits)
    else:
        direct = theirs.ViM(None, 8, *train.head) if name == "ViM" else theirs.fDBD(None, linear(train.head))
        expected = direct.fit_features(train.features, train.labels).predict_features(batch.features)
    scores = suite.score(batch)
    torch.testing.assert_close(scores["own"], expected.double(), rtol=1e-4, atol=1e-4)
    assert scores["df_own"].max() > 1000


@pytest.mark.parametrize("name", ["knnn", "df_nothing", "knn@z", "df200_knn"])
def test_unknown_names(name):
    with pytest.raises(DfcError):
        Suite([name])
