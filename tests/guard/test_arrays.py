"""Guards fitted on arrays, on which the promise is quick to try many times."""

import re

import numpy as np
import pytest
import torch
from scipy import stats

from dfc import DfcError, Guard
from tests.support import approx_scores

NAMES = np.array(["ash", "beech", "cedar"])
MEANS = 3 * np.random.default_rng(0).normal(size=(4, 16))


def rows(random, labels, noise=1.0):
    return MEANS[labels] + noise * random.normal(size=(len(labels), 16))


@pytest.fixture
def guard():
    labels = np.arange(300) % 3
    return Guard.fit_features(rows(np.random.default_rng(1), labels), NAMES[labels])


def test_labels_alarms_and_saving(guard):
    new = rows(np.random.default_rng(2), np.arange(80) % 4)
    verdicts = guard(new)
    assert [verdict.label for verdict in verdicts[:3]] == list(NAMES) and all(v.is_alarm for v in verdicts[3::4])
    guard.save("guard")
    loaded = Guard.load("guard")
    assert loaded(torch.tensor(new)) == verdicts and loaded(new[5]).score == approx_scores(verdicts[5].score)
    assert Guard.fit_features(new.repeat(2, 0) + np.arange(160)[:, None])(new[0]).label is None


@pytest.mark.parametrize("frames", [1, 8])
@pytest.mark.slow
def test_the_rate_holds_for_new_rows_and_new_groups(frames):
    rates = []
    for seed in range(40):
        random, labels = np.random.default_rng(seed), np.arange(150) % 3
        burst = rows(random, labels).repeat(frames, 0) + 0.01 * random.normal(size=(150 * frames, 16))
        groups = np.arange(150).repeat(frames)
        guard = Guard.fit_features(burst, labels.repeat(frames), groups=groups, false_alarm_rate=0.1, seed=seed)
        rates.append(np.mean([verdict.is_alarm for verdict in guard(rows(random, labels))]))
    assert guard.calibration_images == 39 and np.mean(rates) == pytest.approx(4 / 40, abs=3 * stats.sem(rates))


@pytest.mark.parametrize(("count", "rate"), [(590, 0.05), (400, 0.05), (333, 0.1), (1300, 0.01), (700, 0.03)])
def test_the_number_of_calibration_rows_leaves_hardly_any_of_the_rate_unused(count, rate):
    ranks = (
        1 + Guard.fit_features(rows(np.random.default_rng(0), [0] * count), false_alarm_rate=rate).calibration_images
    )
    assert 0.97 * rate <= sum(rank / ranks <= rate for rank in range(1, ranks)) / ranks <= rate


def test_calibrating_leaves_out_what_the_guard_was_fitted_on(guard):
    own = rows(np.random.default_rng(1), np.arange(300) % 3)
    assert guard.calibrate(own).calibration_images == 60  # its `calibration` rows
    assert guard.calibrate(np.tile(rows(np.random.default_rng(3), np.arange(30) % 3), (4, 1))).calibration_images == 30


def test_classes_of_one_scene_are_paid_for_out_of_the_rate_or_refused():
    def fit(tiny_classes):
        random, labels = np.random.default_rng(0), np.r_[np.arange(600) % 3, 3 + np.arange(4 * tiny_classes) // 4]
        means, groups = 3 * random.normal(size=(len(set(labels)), 16)), np.r_[np.arange(600), 600 + labels[600:]]
        return Guard.fit_features(means[labels] + random.normal(size=(len(labels), 16)), labels, groups=groups)

    paid = fit(3)  # 12 of 612 images, which are 2 or 3 beside about 120 calibration images
    assert re.search(r"\n  [23] of those count as alarms at any threshold", paid.report_card)
    with pytest.raises(DfcError, match=r"The lowest that it allows is 0\.0[23]"):
        paid(MEANS, false_alarm_rate=0.02)
    with pytest.raises(DfcError, match=r"10 class\(es\), with 6.2% of the images, have too few scenes.*on 600 images"):
        fit(10)


@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        (np.ones(100), None, r"shape \(images, width\)"),
        (np.ones((100, 4, 4)), None, r"shape \(images, width\)"),
        (np.full((100, 4), np.inf), None, "NaN or infinity"),
        (np.eye(100), np.zeros(99), "100 rows of features, but 99 labels"),
        (np.eye(100), np.eye(100), r"shape \(images,\)"),
        (np.eye(100), np.full(100, np.nan), "NaN or None"),
        (np.eye(20), None, "at least 19"),
        (np.ones((500, 4)), None, "distinct"),
    ],
)
def test_arrays_that_cannot_be_fitted(features, labels, message):
    with pytest.raises(DfcError, match=message):
        Guard.fit_features(features, labels)


def test_what_a_guard_of_arrays_cannot_take(guard, refused, shared):
    for given, message in [(np.ones((2, 15)), "width of 15"), (np.full(16, np.nan), "NaN"), ("a.png", "not images")]:
        with pytest.raises(DfcError, match=message):
            guard(given)
    guard.save("guard")
    assert "fitted on arrays" in refused("guard", "score", "guard", shared / "noise")
    assert "fitted on arrays" in refused("guard", "export", "guard")
