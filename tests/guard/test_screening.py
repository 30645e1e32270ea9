"""Untidy data: related images, junk, misspelt labels and small classes."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dfc import Guard
from tests.support import alarms, blobs, dfc, picture, save, write_classes, write_noise

BLACK = np.zeros((32, 32, 3), np.uint8)


def mask(seed):
    return np.random.default_rng(seed).integers(0, 2, (4, 4), dtype=np.uint8).repeat(8, 0).repeat(8, 1) * 255


def frames_of(random, subjects, frames):
    rows, labels = blobs(random, [subjects] * 3, 6, width=96)
    return rows.repeat(frames, axis=0) + random.normal(0, 0.4, (3 * subjects * frames, 96)), labels.repeat(frames)


def test_frames_of_one_subject_break_the_rate_only_if_the_search_for_them_is_off():
    random = np.random.default_rng(0)
    known, site, new = frames_of(random, 70, 4), frames_of(random, 20, 4)[0], frames_of(random, 200, 1)[0]
    grouped, ungrouped = (Guard.fit_features(*known, group_near_duplicates=choice) for choice in (True, False))
    assert alarms(grouped, new) < 0.1 < 0.3 < alarms(ungrouped, new) and "was not checked" in ungrouped.report_card
    assert grouped.calibrate(site).calibration_images <= 60 < ungrouped.calibrate(site).calibration_images
    again = known[0][::4] + random.normal(0, 0.4, (210, 96))  # a new frame of each subject, of which it learnt 80%
    assert grouped.calibrate(again).calibration_images < 50


def test_blank_frames_masks_and_foreign_images_are_listed_and_stay_alarms(program, caplog):
    known = write_classes("known", each=60)
    junk = [save(known / "class0/black.png", BLACK), *(save(known / f"class1/m{n}.png", mask(n)) for n in range(4))]
    junk += sorted(write_noise(Path("noise"), 3).iterdir())
    junk[5:] = [Path(shutil.move(file, known / "class2" / f"foreign{file.name}")) for file in junk[5:]]
    guard = Guard.fit(known, **program.filter)
    assert all(file.name in caplog.text for file in junk) and len(guard.state.learnt.labels) == 144
    taught = guard.update(write_classes(shutil.copytree(known / "class0", "more/class0").partition("/")[0], seed=3))
    for one in (guard, taught, guard.calibrate([write_classes("site", each=20, seed=1), *junk])):
        assert {verdict.verdict for verdict in one([*junk, BLACK + 255])} == {"out_of_domain"}
    assert one.calibration_images == 60 and guard(BLACK, false_alarm_rate=0.03).reason == "it is blank"


def test_unusual_images_stay_among_the_calibration_images():
    random = np.random.default_rng(0)

    def heavy_tailed(each):
        return blobs(random, [each] * 3, 6, noise=1)[0] + random.standard_t(5, (3 * each, 1)) * np.ones(16)

    guard = Guard.fit_features(heavy_tailed(200), np.arange(3).repeat(200))
    assert guard.calibrate(heavy_tailed(300)).calibration_images > 0.97 * 900


def test_defects_under_test_are_not_learnt_and_evaluate_tells_them_from_the_good_folder(program):
    write_classes("parts/train", names=["good"], each=110)
    write_classes("parts/test", names=["good", "crack"], seed=1)
    guard = Guard.fit("parts", **program.filter)
    assert guard.classes == ["good"]
    later = write_classes("later", names=["OK", "crack"], each=20, seed=2)
    for one in (guard, Guard.fit("parts/train/good", **program.filter)):
        found = one.evaluate(later).query("rate == 0.05").set_index("class")
        assert (
            found.loc[["OK", "crack"], "kind"].tolist() == ["known", "unknown"] and found.at["crack", "alarms"] == 100
        )
    assert guard.evaluate(later, known=["crack"]).query("kind == 'known'")["class"].iloc[-1] == "crack"


@pytest.mark.parametrize("typed", ["7", "007.0", " 07", "Leaf  Rust", "leaf_rust "])
def test_a_label_that_differs_in_case_spacing_or_zeros_joins_its_class(typed):
    random = np.random.default_rng(0)
    rows, labels = blobs(random, [60, 60], 6)
    guard = Guard.fit_features(rows, np.array(["007", "leaf rust"])[labels])
    more = blobs(random, [0, 9] if "e" in typed else [9], 6)[0]
    assert guard.update(more, [typed] * 9).classes == ["007", "leaf rust"]


@pytest.mark.parametrize("is_taught", [False, True])
def test_most_images_of_a_small_class_are_accepted(is_taught):
    shares = []
    for seed in range(5):
        random = np.random.default_rng(seed)
        rows, labels = blobs(random, [200, 200, 10], 5)
        guard = Guard.fit_features(*(part[: 400 if is_taught else None] for part in (rows, labels)))
        guard = guard.update(rows[400:], labels[400:]) if is_taught else guard
        shares.append(alarms(guard, blobs(random, [0, 0, 200], 5)[0]))
    assert np.mean(shares) < 0.25


def test_an_unreadable_image_is_an_alarm_and_a_batch_of_them_fails(finished_run, refused):
    Path("batch").mkdir()
    Path("batch/empty.png").touch()
    assert Guard.load(finished_run)("batch/empty.png").is_alarm
    assert "None of the 1 image(s) could be read" in refused("guard", "score", finished_run, "batch")
    assert pd.read_csv("verdicts.csv")["verdict"].tolist() == ["unreadable"]
    save(Path("batch/good.png"), picture(0, np.random.default_rng(0)))
    dfc("guard", "score", finished_run, "batch")
