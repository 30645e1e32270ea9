"""What every kind of guard must do. A new kind, or a new kind of untidy data, is one more entry in kinds.py."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from dfc import DfcError
from tests.guard import kinds
from tests.guard.kinds import NEW_CLASS, RATE
from tests.support import alarms


def cases(some_kinds, sources, seeds, name, marks=()):
    return [pytest.param(kind, sources, seeds, id=f"{kind.__name__}-{name}", marks=marks) for kind in some_kinds]


every_kind = pytest.mark.parametrize(
    ("kind", "sources", "seeds"),
    cases(kinds.ON_ANYTHING, kinds.OF_ROWS, 10, "rows")
    + cases(kinds.ON_IMAGES, kinds.OF_IMAGES, 5, "images", pytest.mark.slow),
)


@pytest.fixture(autouse=True)
def _brief_tuning(monkeypatch):
    monkeypatch.setattr("dfc.training.tuning.STEPS", 10)


@every_kind
def test_the_mean_false_alarm_rate_is_the_promised_one(kind, sources, seeds):
    rates, refusals = {name: [] for name in sources}, 0
    for number, (name, source) in enumerate(sources.items()):
        for seed in range(seeds):
            random = np.random.default_rng([number, seed])
            data = source.draw(random)
            try:
                guard = kind(*data, seed)
            except DfcError as error:  # a look that the tiny network cannot tell from junk takes the user's word
                assert "--junk genuine" in str(error) and name == "dark"
                guard, refusals = kind(*data, seed, junk="genuine"), refusals + 1
            rates[name].append(alarms(guard, source.draw(random)[0]))
    assert refusals <= 1 + (kind is kinds.moved)  # which judges its images twice
    # One guard's rate varies with its calibration set, and its measurement with the test images.
    error = np.sqrt(RATE * (1 - RATE) * (1 / 48 + 1 / 240) / seeds)
    assert np.mean(list(rates.values())) <= RATE + 2 * error / np.sqrt(len(sources))
    assert max(map(np.mean, rates.values())) <= RATE + 3 * error
    assert np.mean(rates["clean"]) >= RATE / 2


@every_kind
def test_one_stray_in_any_class_leaves_other_domains_caught(kind, sources, seeds):
    caught = []
    # Without their labels, a few images that lie far from all others are junk, and are rightly refused.
    for source in (
        sources["clean"],
        replace(sources["clean"], sizes=(200, 1, 2) if kind is kinds.one_class else (200, 3, 13)),
    ):
        for seed in range(3 * (seeds // 5)):
            random = np.random.default_rng(seed)
            data, labels = source.draw(random)
            guard = kind(np.r_[data, source.foreign(random, 1)], np.r_[labels, seed % 3], seed)
            caught.append(alarms(guard, source.foreign(random, 100)))
    assert min(caught) >= 0.95


@every_kind
def test_the_forecast_goes_the_way_of_the_catch(kind, sources, seeds):
    forecasts, catches = [], []
    for apart in (0.1, 0.4, 1):
        random, source = np.random.default_rng(0), replace(sources["clean"], apart=apart)
        guard = kind(*source.draw(random), 0)
        catches.append(alarms(guard, source.draw(random, [0] * NEW_CLASS + [200])[0]))
        if "Forecast: about" not in guard.report_card:  # then it must say that it has none
            assert "Forecast: none" in guard.report_card or "catches are not known" in guard.report_card
            return
        forecasts.append(guard.evaluate().query("kind == 'unknown' and rate == @RATE")["alarms"].iloc[0] / 100)
    assert catches[-1] > catches[0] + 0.4 and forecasts[-1] > forecasts[0] + 0.4
    assert stats.pearsonr(forecasts, catches).statistic > 0.8
