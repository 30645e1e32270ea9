"""Kernel ridge, ViM and the layered detectors, against scikit-learn and pytorch-ood."""

import numpy as np
import pytest
import timm
import torch
from pytorch_ood.detector import ViM
from scipy.spatial.distance import cdist
from sklearn.covariance import ShrunkCovariance
from sklearn.decomposition import PCA
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge as TheirKernelRidge
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler, normalize

from dfc.networks.layers import read_layers
from dfc.ood import Detector, Features, evaluate
from dfc.ood.detectors.kernel_ridge import KernelRidge
from dfc.ood.detectors.layered import Layered
from dfc.ood.kernel import choose_landmarks
from dfc.ood.suite import Suite


def scores_of(name, train, val, batch, **options):
    suite = Suite([name], **options)
    suite.fit(train, val)
    return suite.score(batch)[name].numpy()


def their_outputs(bank, labels, queries):
    gamma = 2 / cdist(bank, bank, "sqeuclidean").mean()
    return TheirKernelRidge(alpha=0.01, kernel="rbf", gamma=gamma).fit(bank, np.eye(4)[labels]).predict(queries)


@pytest.mark.parametrize("space", ["features", "domain"])
def test_kernel_ridge_against_scikit_learn(draw, space):
    train, batch = draw(300), draw(60, shift=0.5)
    expected = -their_outputs(train.space(space).double(), train.labels, batch.space(space).double()).max(axis=1)
    np.testing.assert_allclose(scores_of(f"kernel_ridge@{space}", train, train, batch), expected, atol=1e-3)


def test_landmarks_against_scikit_learns_nystroem(draw, monkeypatch):
    monkeypatch.setattr("dfc.ood.kernel.CHUNK", 70)
    train, batch, detector = draw(500), draw(90, shift=0.5), KernelRidge(most_landmarks=80)
    detector.fit(train, train)
    landmarks = train.features[choose_landmarks(train.labels, 80)].double()
    mapped = Nystroem(gamma=detector.decay.item(), n_components=80).fit(landmarks).transform
    ridge = Ridge(alpha=0.01, fit_intercept=False).fit(mapped(train.features.double()), np.eye(4)[train.labels])
    np.testing.assert_allclose(detector(batch), -ridge.predict(mapped(batch.features.double())).max(axis=1), atol=1e-3)


def test_landmarks_keep_a_small_class_whole():
    labels = torch.tensor([0] * 500 + [1] * 3 + [2] * 300)
    assert labels[choose_landmarks(labels, 43)].bincount().tolist() == [20, 3, 20]


@pytest.mark.parametrize(("width", "dimensions"), [(24, 12), (300, 256)])
def test_vim_against_pytorch_ood(width, dimensions):
    torch.manual_seed(0)
    head, scales = (torch.randn(4, width) / 3, torch.randn(4)), torch.linspace(0.5, 3, width)
    train, batch = (Features(torch.randn(count, width) * scales, head=head) for count in (900, 50))
    theirs = ViM(None, dimensions, *head).fit_features(train.features, torch.arange(900) % 4)
    expected = theirs.predict_features(batch.features)
    np.testing.assert_allclose(scores_of("vim", train, train, batch), expected, rtol=2e-3, atol=2e-3)


def test_vim_without_a_head_is_the_residual_of_pca(draw):
    train, batch = draw(300), draw(40, shift=1)
    pca, queries = PCA(6).fit(train.domain_features.double()), batch.domain_features.double().numpy()
    expected = np.linalg.norm(queries - pca.inverse_transform(pca.transform(queries)), axis=1)
    np.testing.assert_allclose(scores_of("vim@domain", train, train, batch), expected, rtol=1e-3)


def test_layered_against_its_recipe_with_the_whole_covariance(draw):
    train, val, batch, detector = draw(300), draw(81), draw(60, shift=0.5), Layered()
    detector.fit(train, val)
    scale = StandardScaler().fit(train.features).transform
    bank, labels = scale(train.features.double()), train.labels.numpy()
    means = np.stack([bank[labels == label].mean(axis=0) for label in range(4)])
    whitening = np.linalg.cholesky(ShrunkCovariance(shrinkage=0.5).fit(bank - means[labels]).precision_)

    def terms(part):
        queries = scale(part.features.double())
        white_bank, white = normalize(bank @ whitening), normalize(queries @ whitening)
        outputs = their_outputs(bank, labels, queries), their_outputs(white_bank, labels, white)
        to_classes = cdist(queries @ whitening, means @ whitening, "sqeuclidean").min(axis=1)
        nearest = cdist(white, white_bank, "sqeuclidean").min(axis=1)
        return sum(outputs) / 2, [-outputs[0].max(axis=1), -outputs[1].max(axis=1), nearest, to_classes]

    (outputs, theirs), (_, usual), evidence = terms(batch), terms(val), detector.evidence(batch.features)
    np.testing.assert_allclose(evidence.outputs, outputs, atol=2e-3)
    np.testing.assert_allclose(evidence.remoteness, theirs[3] / np.median(usual[3]), rtol=2e-3)
    expected = 0
    for weight, surprise, term, reference in zip(
        [0.5, 0.5, 0.25, 0.25], Layered().surprises, theirs, usual, strict=True
    ):
        surprise.fit(torch.tensor(reference))
        expected += weight * surprise(torch.tensor(term))
    np.testing.assert_allclose(evidence.scores, expected, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("kind", [KernelRidge, Layered])
@pytest.mark.parametrize("most_landmarks", [20, 1000])
def test_copies_constant_columns_and_one_class(draw, kind, most_landmarks):
    def widened(part):
        return Features(torch.nn.functional.pad(part.features, (0, 30)), labels=torch.zeros(len(part)).long())

    train, val, far = widened(draw(10))[np.arange(60) % 10], widened(draw(40)), widened(draw(40, shift=4))
    detector = kind(most_landmarks)
    detector.fit(train, val)
    assert detector(far).isfinite().all() and detector(far).min() > detector(val).median()


def test_fitting_draws_none_of_the_callers_random_numbers(draw):
    train, before = draw(100), torch.get_rng_state()
    Layered(50).fit(train, train)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("name", ["vim", "kernel_ridge", "layered", "layered_fused"])
def test_a_users_detector_of_the_same_name_wins(draw, name):
    class Length(Detector):
        def forward(self, batch):
            return batch.features.norm(dim=1)

    train, val, batch = draw(200), draw(60), draw(20)
    own = {"custom": {name: Length()}}
    np.testing.assert_allclose(scores_of(name, train, val, batch, **own), batch.features.norm(dim=1))
    np.testing.assert_allclose(scores_of(f"{name}@domain", train, val, batch, **own), batch.domain_features.norm(dim=1))
    if name != "layered_fused":
        built_in = scores_of("layered_fused", train, val, batch)
        np.testing.assert_array_equal(scores_of("layered_fused", train, val, batch, **own), built_in)


def test_bare_arrays_take_the_new_detectors(draw):
    train, names = draw(200), ["layered", "kernel_ridge", "vim"]
    val, test, far = (draw(60, shift).features for shift in (0, 0, 3))
    table = evaluate(Features(train.features, labels=train.labels), val, test, {"far": far}, names)
    assert list(table["detector"]) == names and table["auroc"].min() > 95


def test_layers_are_the_normalised_tokens_of_the_one_pass():
    model, images, seen = timm.create_model("test_vit", num_classes=0, img_size=32).eval(), torch.rand(3, 3, 32, 32), []
    for place in (1, 2, 4, 5):  # the quarters of six blocks, rounded up
        model.blocks[place].register_forward_hook(lambda _, __, tokens: seen.append(model.norm(tokens)))
    output, layers, patches = read_layers(model, images)
    assert torch.equal(patches, seen[-1][:, 1:].view(3, 2, 2, -1))
    expected = [vector for tokens in seen for vector in (tokens[:, 0], tokens[:, 1:].mean(dim=1))]
    assert len(seen) == 4 and torch.equal(layers, torch.cat(expected, dim=1)) and torch.equal(output, model(images))
