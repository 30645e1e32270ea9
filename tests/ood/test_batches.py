"""The arithmetic behind the audit, discovery and drift, against oracles and by simulation."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import adjusted_rand_score

from dfc.ood.bursts import Bursts
from dfc.ood.conformal import discoveries, p_values
from dfc.ood.discovery import batch_scores, candidate_groups
from dfc.ood.geometry import Geometry
from dfc.ood.held_out import held_out_outputs, outputs_without_neighbours
from dfc.ood.shift import LEVEL, Sample, level_of_test, measure_shift
from dfc.ood.suspects import find_suspects

WIDTH = 24


@pytest.fixture
def draw():
    """Rows around one axis for each class."""
    random = np.random.default_rng(0)

    def rows(labels, apart=5.0):
        return torch.tensor(
            apart * np.eye(WIDTH)[np.asarray(labels)] + random.normal(size=(len(labels), WIDTH))
        ).float()

    return rows


def cycle(count, classes=3):
    return torch.arange(count) % classes


def geometry_of(features, labels):
    geometry = Geometry()
    geometry.fit(features, labels, torch.arange(len(labels)))
    return geometry


def test_explicit_points_have_the_detectors_distances(draw):
    known, new = draw(cycle(90)) @ draw(cycle(WIDTH)), draw(cycle(9))
    geometry = geometry_of(known, cycle(90))
    expected = torch.cdist(geometry.directions(new), geometry.directions(geometry.landmark_features())).square()
    torch.testing.assert_close(geometry(new).whitened, expected, atol=1e-3, rtol=0)


def test_held_out_outputs_match_fitting_again_without_the_image(draw):
    labels, fitted = cycle(40), np.arange(30)
    features = draw(labels)
    geometry, expected = geometry_of(features, labels), np.zeros((40, 3))
    for points in (geometry.standardise(features).numpy(), geometry.directions(features).numpy()):
        gamma = 2 / np.square(points[fitted, None] - points[fitted]).sum(axis=2).mean()
        for row in range(40):
            others = fitted[fitted != row]
            ridge = KernelRidge(alpha=0.3, kernel="rbf", gamma=gamma).fit(points[others], np.eye(3)[labels[others]])
            expected[row] += ridge.predict(points[[row]])[0] / 2
    outputs = held_out_outputs(geometry, features, labels, torch.from_numpy(fitted), 0.3)
    np.testing.assert_allclose(outputs, expected, atol=1e-4)


def test_discoveries_are_scipys_at_storeys_level():
    random = np.random.default_rng(0)
    for _ in range(20):
        p = np.ceil(1000 * np.r_[random.uniform(size=70), random.uniform(0, 0.03, size=30)]) / 1000
        nulls = 2 * (1 + (p >= 0.5).sum())
        expected = stats.false_discovery_control(p) <= 0.1 * len(p) / nulls + 1e-12
        assert expected.any() and discoveries(torch.tensor(p), 999, 0.1).tolist() == expected.tolist()


def batch_p_values(known, labels, calibration, batch):
    geometry, pool = geometry_of(known, labels), torch.cat([calibration, batch])
    alone = geometry(pool).to_classes.amin(dim=1) / 5
    return p_values(*batch_scores(geometry, known, labels, pool, alone).split([len(calibration), len(batch)]))


@pytest.mark.parametrize(("new", "rate"), [(0, 0.3), (30, 0.1), (30, 0.3)])
def test_the_false_discovery_rate_holds(draw, new, rate):
    false_shares, found_shares, random = [], [], np.random.default_rng(1)
    for _ in range(300):
        known, calibration = draw(cycle(90)), draw(random.integers(0, 3, 60))
        batch = draw(np.r_[np.full(new, 5), random.integers(0, 3, 70)])
        p = batch_p_values(known, cycle(90), calibration, batch)
        found = discoveries(p, 60, rate).numpy()
        false_shares.append(found[new:].sum() / max(1, found.sum()))
        found_shares.append(found[:new].sum() / max(1, new))
    assert np.mean(false_shares) <= rate + 2.5 * stats.sem(false_shares)
    assert not new or np.mean(found_shares) > 0.8


def test_a_batch_of_one_known_class_is_not_found_as_a_new_one(draw):
    labels = cycle(400, 8)
    known, shares = draw(labels), []
    for label in range(8):
        p = batch_p_values(known, labels, draw(cycle(160, 8)), draw([label] * 200))
        shares.append(discoveries(p, 160, 0.1).double().mean())
    assert np.mean(shares) < 0.1


@pytest.mark.parametrize("most_clustered", [2048, 50])
def test_groups_are_the_new_classes_largest_first(draw, monkeypatch, most_clustered):
    monkeypatch.setattr("dfc.ood.discovery._MOST_CLUSTERED", most_clustered)
    known, truth = draw(cycle(150), 9), [5] * 30 + [6] * 60
    geometry = geometry_of(known, cycle(150))
    groups = candidate_groups(geometry.directions(known), cycle(150), geometry.directions(draw(truth, 9)))
    assert adjusted_rand_score(truth, groups) > 0.9 and groups[-1] == 1 and groups[0] == 2


@pytest.mark.parametrize("most_landmarks", [4096, 150])
def test_suspects_are_what_was_planted(draw, monkeypatch, most_landmarks):
    monkeypatch.setattr("dfc.ood.kernel.MOST_LANDMARKS", most_landmarks)
    labels, scenes = cycle(300), torch.arange(300)
    features = draw(labels, 8)
    labels[:6] = (labels[:6] + 1) % 3
    features[6:9] = draw([7, 8, 9], 25)
    features[260:], labels[260:], scenes[260:] = features[0], labels[0], 0  # a burst cannot vouch for itself
    found = find_suspects(features, features, labels, scenes)
    assert set(found.mislabelled.tolist()) == {*range(6), *range(260, 300)}
    assert found.likelier[:6].tolist() == cycle(6).tolist() and set(found.foreign.tolist()) == {6, 7, 8}


def sample(draw, labels, moved=0):
    points = draw(labels)
    points[:moved, 10:] += 1.5
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return Sample(points[order], torch.as_tensor(labels)[order], points[order, 10:].norm(dim=1))


def test_a_shifts_chance_is_no_less_than_its_frequency(draw):
    lopsided = [0] * 34 + [1] * 6
    chances = np.array([measure_shift(sample(draw, cycle(60)), sample(draw, lopsided)).chance for _ in range(400)])
    assert all((chances <= level).mean() <= level for level in (0.02, 0.1, 0.5)) and (chances <= 0.5).any()
    assert 0.99 * LEVEL < sum(map(level_of_test, range(1, 100_000))) <= LEVEL


@pytest.mark.parametrize("moved", [60, 200])
def test_a_shifts_share_is_that_of_the_moved_images(draw, moved):
    shift = measure_shift(sample(draw, cycle(300)), sample(draw, cycle(200), moved))
    assert shift.share == pytest.approx(moved / 200, abs=0.12) and shift.is_whole() == (moved == 200)


@pytest.mark.parametrize("width", [3, WIDTH, 700])
def test_bursts_are_one_scene_in_any_order_and_distinct_images_are_not(width):
    generator = torch.Generator().manual_seed(0)
    known, distinct, scenes = (torch.randn(count, width, generator=generator) for count in (300, 100, 200))
    order = torch.randperm(800, generator=generator) % 200
    frames = scenes[order] + 0.002 * torch.randn(800, width, generator=generator)
    assert adjusted_rand_score(order, Bursts(known, distinct).number(frames)) > 0.95
    assert len(set(Bursts(known, distinct).number(scenes + 4))) > 190


def test_outputs_without_neighbours_match_fitting_again_without_them(draw):
    labels, fitted = cycle(40), np.arange(30)
    features = draw(labels)
    geometry, expected = geometry_of(features, labels), np.zeros((40, 3))
    for points in (geometry.standardise(features).numpy(), geometry.directions(features).numpy()):
        distances = np.square(points[:, None] - points[fitted]).sum(axis=2)
        for row in range(40):
            own = fitted[labels[fitted] == labels[row]]
            others = np.setdiff1d(fitted, own[distances[row, own].argsort()[:3]])
            ridge = KernelRidge(alpha=0.3, kernel="rbf", gamma=2 / distances[fitted].mean())
            expected[row] += ridge.fit(points[others], np.eye(3)[labels[others]]).predict(points[[row]])[0] / 2
    outputs = outputs_without_neighbours(geometry, features, labels, torch.from_numpy(fitted), 0.3, 3)
    np.testing.assert_allclose(outputs, expected, atol=1e-4)
