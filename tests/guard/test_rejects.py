"""Learning from rejected images."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dfc import DfcError, Guard
from tests.support import alarms, dfc, picture, save, write_classes

WIDTH = 40


@pytest.fixture
def draw():
    """Classes 0 to 2 are known. From 3 on, each is class 0 with a small step of its own."""
    random, centres = np.random.default_rng(0), 6 * np.eye(WIDTH)
    centres[3:] = centres[0] + 4 * np.eye(WIDTH)[3:]
    return lambda labels: centres[np.asarray(labels)] + random.normal(size=(len(labels), WIDTH))


def cycle(count):
    return np.arange(count) % 3


@pytest.mark.slow
def test_a_mixed_bag_of_rejects_catches_more_like_them_and_costs_others_little(draw):
    before, after = [], []
    for seed in range(6):
        guard = Guard.fit_features(draw(cycle(450)), cycle(450), seed=seed)
        stricter = guard.update(reject=draw([3, 4] * 8))
        sets = draw([3, 4] * 100), draw([5] * 200), draw(cycle(600)), 4 * draw(range(WIDTH))
        before.append([alarms(guard, rows) for rows in sets])
        after.append([alarms(stricter, rows) for rows in sets])
        assert stricter.classes == guard.classes
        assert [one.label for one in stricter(sets[2])] == [one.label for one in guard(sets[2])]
    (like, others, _, _), (like_after, others_after, false_alarms, foreign) = np.mean(before, 0), np.mean(after, 0)
    assert like_after > like + 0.25 and others_after > others - 0.1 and false_alarms < 0.07 and foreign == 1


def test_rejects_stay_alarms_through_every_later_step_until_they_are_given_a_label(draw):
    rejected = draw([3, 4, 5, 0] * 3)  # some of them are ordinary images of a known class
    guard = Guard.fit_features(draw(cycle(300)), cycle(300)).update(reject=rejected[:6]).update(reject=rejected[4:])
    guard = guard.update(np.r_[draw([1] * 8) + 3, draw([0] * 5)], [7] * 8 + [0] * 5)
    for site in (draw(cycle(25)) + 1.5, draw(cycle(200)) + 0.7):
        guard.calibrate(site).save("guard")
        assert alarms(Guard.load("guard"), rejected) == 1 and "the 12 rejected" in Guard.load("guard").report_card
    forgiven = guard.update(rejected[3:4], [0])
    assert not forgiven(rejected[3]).is_alarm and "the 11 rejected" in forgiven.report_card


def test_rejecting_the_guards_own_images_removes_them(draw):
    rows = draw(cycle(300))
    guard = Guard.fit_features(rows, cycle(300))
    stricter = guard.update(reject=rows[:15])
    assert alarms(stricter, rows[:15]) == 1 and stricter.calibration_images < guard.calibration_images
    with pytest.raises(DfcError, match=r"leave no image of \['0'\]"):
        guard.update(reject=rows[::3])
    with pytest.raises(DfcError, match="or images to reject"):
        guard.update()


@pytest.mark.slow
def test_rejects_come_as_files_or_in_a_table(program, refused):
    Guard.fit(write_classes("known", each=70), **program.filter).save("guard")
    guard, random = Guard.load("guard"), np.random.default_rng(5)
    passed = [pixels for pixels in (picture(0, random) for _ in range(9)) if not guard(pixels).is_alarm]
    files = [save(Path(f"missed/{number}.png"), pixels) for number, pixels in enumerate(passed)]
    dfc("guard", "update", "guard", "--reject", "missed", "--out=by_files")
    pd.DataFrame({"path": files, "label": "dfc:reject"}).to_csv("labels.csv", index=False)
    dfc("guard", "update", "guard", "labels.csv", "--out=by_table")
    for name in ("by_files", "by_table"):
        assert Guard.load(name).classes == guard.classes and alarms(Guard.load(name), files) == 1
    pd.DataFrame({"path": files, "label": "class0"}).to_csv("known.csv", index=False)
    assert "without --reject" in refused("guard", "update", "guard", "--reject", "known.csv", "--out=new")
