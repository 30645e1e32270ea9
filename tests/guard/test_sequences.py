"""Any order of fit, update, calibrate, save and load keeps the promise, the taught classes and the rates by class."""

import numpy as np
import pytest

from dfc import Guard

RATE, WIDTH, STEPS = 0.1, 16, 5


class Site:
    """Rows of features from a source that may drift. Class 1 varies more than the others."""

    def __init__(self, seed):
        self.random, self.offset, self.classes = np.random.default_rng(seed), np.zeros(WIDTH), [0, 1, 2]

    def rows(self, labels):
        noise = np.where(np.equal(labels, 1), 1.4, 1)[:, None] * self.random.normal(size=(len(labels), WIDTH))
        return 7 * np.eye(WIDTH)[labels] + self.offset + noise

    def labelled(self, classes, each):
        return self.rows(labels := np.repeat(classes, each)), labels


def teach(guard, site):
    site.classes.append(len(site.classes))
    return guard.update(*site.labelled(site.classes[-1:], 40))


def add_examples(guard, site):
    return guard.update(*site.labelled(site.random.choice(site.classes, 2, replace=False), 15))


def calibrate(guard, site):
    return guard.calibrate(site.labelled(site.classes, 40)[0])


def calibrate_without_taught_classes(guard, site):
    return guard.calibrate(site.labelled([0, 1, 2], 40)[0])


def drift_and_calibrate(guard, site):
    site.offset += 0.2 * site.random.normal(size=WIDTH)
    return calibrate(guard, site)


def save_and_load(guard, site):
    guard.save(folder := f"guard{site.random.integers(2**32)}")
    rows, loaded = site.labelled(site.classes, 5)[0], Guard.load(folder)
    assert loaded(rows) == guard(rows) and loaded.report_card == guard.report_card
    return loaded


@pytest.mark.slow
@pytest.mark.parametrize("per_class", [False, True])
def test_the_rate_holds_after_every_step_of_a_random_sequence(per_class):
    steps = [teach, add_examples, calibrate, calibrate_without_taught_classes, drift_and_calibrate, save_and_load]
    after = {step: [] for step in steps}
    for seed in range(12):
        site = Site(seed)
        guard = Guard.fit_features(*site.labelled(site.classes, 150), false_alarm_rate=RATE, per_class=per_class)
        for step in site.random.choice(steps, STEPS):
            guard = step(guard, site)
            rows, labels = site.labelled(site.classes, 150)
            is_alarm = np.array([verdict.is_alarm for verdict in guard(rows)])
            after[step].append([is_alarm.mean(), is_alarm[labels == 1].mean(), is_alarm[labels == labels[-1]].mean()])
            assert guard.classes == list(map(str, site.classes)) and is_alarm.mean() < 2.5 * RATE
            assert np.mean([verdict.is_alarm for verdict in guard(site.rows([12] * 50))]) > 0.5
    for step, shares in after.items():
        overall, varied_class, last_class = np.mean(shares, axis=0)
        assert overall < 1.3 * RATE and last_class < 1.5 * RATE, step
        assert varied_class < 1.5 * RATE or not per_class, step
    assert per_class or np.concatenate(list(after.values()))[:, 1].mean() > 1.5 * RATE
