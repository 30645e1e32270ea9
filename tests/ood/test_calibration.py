import numpy as np
import pytest
import torch
from scipy import stats

from dfc.ood.collapse import fano_bound, read_domain
from dfc.ood.conformal import chance_of_alarms, images_needed, p_values
from dfc.ood.suite import Suite
from dfc.ood.surprise import Surprise


def test_p_values_by_hand():
    assert p_values(torch.tensor([1.0, 2, 2, 3]), torch.tensor([0.0, 2, 3, 9])).tolist() == [1, 0.8, 0.4, 0.2]


@pytest.mark.parametrize(("rate", "needed"), [(0.05, 19), (0.01, 99), (0.03, 33), (0.5, 1), (0.001, 999)])
def test_images_needed(rate, needed):
    assert images_needed(rate) == needed


@pytest.mark.parametrize(("n", "rate", "exact"), [(19, 0.05, 1 / 20), (50, 0.05, 2 / 51), (199, 0.1, 0.1)])
def test_the_promise_holds_on_average_over_calibration_sets(n, rate, exact):
    scores = torch.from_numpy(np.random.default_rng(n).standard_cauchy((3000, n + 50)))
    alarms = [(p_values(row[:n], row[n:]) <= rate).double().mean().item() for row in scores]
    assert np.mean(alarms) == pytest.approx(exact, abs=3 * stats.sem(alarms))


def test_the_batch_test_keeps_its_level_where_a_binomial_one_does_not():
    random = np.random.default_rng(0)
    counts = [
        int((p_values(torch.tensor(random.random(100)), torch.tensor(random.random(1000))) <= 0.05).sum())
        for _ in range(500)
    ]
    assert 0.02 < np.mean([chance_of_alarms(count, 1000, 100, 0.05) < 0.05 for count in counts]) < 0.08
    assert np.mean(stats.binom.sf(np.array(counts) - 1, 1000, 0.05) < 0.05) > 0.15


def test_surprise_is_minus_log_p_and_keeps_rising():
    surprise = Surprise()
    surprise.fit(torch.from_numpy(np.random.default_rng(0).exponential(3, 50_000)))
    scores = torch.tensor([0.5, 2, 6, 12, 1e3, 1e6], dtype=torch.float64)
    torch.testing.assert_close(surprise(scores), scores / 3, rtol=0.05, atol=0.01)


def test_fused_gives_no_weight_to_a_scores_scale(draw):
    train, val, batch = draw(300), draw(200), draw(50, shift=0.5)
    scores = []
    for scale in (1, 1000):
        suite = Suite(["fused"], offered=["features", "domain"])
        suite.fit(*(part._map(lambda t, s=scale: t * s if t.ndim == 2 else t) for part in (train, val)))
        scores.append(suite.score(batch._map(lambda t, s=scale: t * s if t.ndim == 2 else t))["fused"])
    torch.testing.assert_close(*scores, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("flip", [0.0, 0.05, 0.2, 0.5])
def test_the_collapse_meter_on_a_binary_symmetric_channel(flip):
    """The channel carries 1 − H(flip) bits, and Fano's bound is tight on it."""
    random = np.random.default_rng(0)

    def through(domain, count):
        received = domain ^ (random.random(count) < flip)
        return torch.from_numpy(np.eye(2)[received.astype(int)] + random.normal(0, 0.02, (count, 2))).float()

    clean_bank = torch.tensor([[1.0, 0.0]]).repeat(60, 1)
    bounds = read_domain(clean_bank, through(False, 8000), through(True, 4000), through(True, 4000))
    information = 1 - stats.entropy([flip, 1 - flip], base=2)
    for bound in bounds.values():
        assert information - 0.06 <= bound.bits <= information + 1e-9


def test_few_images_prove_little():
    perfect = [fano_bound(np.zeros(n, bool), np.zeros(n, bool)).bits for n in (3, 30, 3000)]
    assert perfect[0] == 0 < perfect[1] < 0.6 < 0.98 < perfect[2] < 1


def test_a_remote_tuning_set_does_not_hide_a_nearer_domain():
    random = np.random.default_rng(0)

    def at(angle):
        return torch.from_numpy(random.normal([np.cos(angle), np.sin(angle)], 0.01, (400, 2))).float()

    assert read_domain(at(0), at(0), at(2), at(0.3))["detector"].error < 1
