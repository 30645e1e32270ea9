from itertools import product

import numpy as np
import pytest
import torch
from sklearn.covariance import EmpiricalCovariance, LedoitWolf
from sklearn.metrics import roc_auc_score
from torch import nn

from dfc.errors import DfcError
from dfc.ood import PytorchOOD
from dfc.ood.features import Features, Head
from dfc.ood.suite import DEFAULT_NAMES, DETECTORS, Suite
from tests.support import SCORE_TOLERANCE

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
    if name in ("ash", "scale"):
        maps, pooled_head = batch.features[..., None, None], nn.Sequential(nn.Flatten(), head)
        if name == "ash":
            return theirs.ASH(None, pooled_head, "ash-b", (setting or 90) / 100).predict_feature_maps(maps)
        return theirs.SCALE(None, pooled_head, (setting or 85) / 100).predict_feature_maps(maps)
    detector, rescale = {
        "mahalanobis": (theirs.Mahalanobis(None), lambda scores: 2 * len(train) * scores),
        "knn": (theirs.KNN(None, k=int(setting or 50) or 1), torch.square),
        "nci": (theirs.NCI(None, head, alpha=setting or 1e-4), torch.clone),
    }[name]
    return rescale(detector.fit_features(train.features, train.labels).predict_features(batch.features))


@pytest.mark.parametrize("name", ["msp", "energy", "mahalanobis", "knn", "react", "nci", "ash", "scale"])
def test_scores_agree_with_pytorch_ood(name, draw):
    train, val, batch = draw(600), draw(100), draw(200, shift=0.5)
    detector = DETECTORS[name]()
    detector.fit(train, val)
    expected = oracle(name, train, val, batch).double()
    torch.testing.assert_close(detector(batch).double(), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "grid"),
    [
        *[("knn", [50, 100, 200, 500]), ("react", [85, 90, 95, 99]), ("nci", [1e-4, 1e-3, 1e-2, 1e-1])],
        *[(name, [95, 90, 85, 80, 75, 70, 65]) for name in ("ash", "scale")],  # the last of equals wins
    ],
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


def test_gen_and_its_sweep_agree_with_pytorch_ood():
    generator = torch.Generator().manual_seed(0)
    val, tuning = (
        Features(torch.zeros(100, 1), spread * torch.randn(100, 120, generator=generator)) for spread in (1.5, 1.4)
    )

    def expected(part, gamma, classes):  # theirs is a mean, and OpenOOD's a sum
        return min(classes, 120) * theirs.GEN.score(part.logits.double(), gamma, classes)

    detector = DETECTORS["gen"]()
    torch.testing.assert_close(detector(val), expected(val, 0.1, 100))
    detector.tune(val, tuning)
    grid = list(product(*theirs.GEN.hyperparameter_space.values()))
    is_ood = np.repeat([0, 1], 100)
    areas = {pair: roc_auc_score(is_ood, torch.cat([expected(part, *pair) for part in (val, tuning)])) for pair in grid}
    assert areas[tuple(detector.hyperparameters().values())] == max(areas.values()) > min(areas.values())


def test_gen_keeps_confident_images_in_order():
    logits = torch.tensor([[margin, 0.0] for margin in (30, 40, 50)])
    expected = 2 * torch.exp(-0.1 * logits[:, 0].double())
    torch.testing.assert_close(DETECTORS["gen"]()(Features(logits, logits)), expected)


def test_rmds_against_scikit_learn(draw):
    train, batch = draw(400), draw(50, shift=1)
    detector = DETECTORS["rmds"]()
    detector.fit(train, train)
    bank, queries = train.features.double().numpy(), batch.features.double().numpy()
    means = np.stack([bank[train.labels == label].mean(axis=0) for label in range(4)])
    within = EmpiricalCovariance(assume_centered=True).fit(bank - means[train.labels])
    nearest = np.min([within.mahalanobis(queries - mean) for mean in means], axis=0)
    np.testing.assert_allclose(
        detector(batch), nearest - EmpiricalCovariance().fit(bank).mahalanobis(queries), atol=0.01
    )


@pytest.mark.parametrize("name", ["ash", "scale"])
def test_shaping_scores_features_that_are_zero_negative_or_narrow(name):
    features = torch.tensor([[0.0, 0, 0], [-1e-9, -5, -9], [2, -1, -1]])
    batch = Features(features, head=Head(torch.eye(3), torch.zeros(3)))
    assert DETECTORS[name]()(batch).isfinite().all()


@pytest.mark.parametrize("name", [*DEFAULT_NAMES, "ash", "scale", "gen", "rmds", "df_rmds"])
def test_a_score_ignores_its_batch_and_survives_saving(name, draw):
    train, val, batch = draw(300), draw(80), draw(40, shift=1)
    suite = Suite([name])
    suite.fit(train, val, draw(50, shift=0.3))
    scores = suite.score(batch)[name]
    rounding = SCORE_TOLERANCE if "rmds" in name else 1e-5  # it is a small difference of two large distances
    torch.testing.assert_close(suite.score(batch[7:8])[name], scores[7:8], rtol=1e-4, atol=rounding)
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
