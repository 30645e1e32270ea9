"""Untidy data: related images, misspelt labels and small classes."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dfc import DfcError, Guard
from tests.support import alarms, blobs, dfc, picture, save, write_classes


def frames_of(random, subjects, frames):
    rows, labels = blobs(random, [subjects] * 3, 6, width=96)
    return rows.repeat(frames, axis=0) + random.normal(0, 0.4, (3 * subjects * frames, 96)), labels.repeat(frames)


def test_frames_of_one_subject_break_the_rate_only_if_the_search_for_them_is_off():
    random = np.random.default_rng(0)
    known, site, new = frames_of(random, 70, 4), frames_of(random, 20, 4)[0], frames_of(random, 200, 1)[0]
    grouped, ungrouped = (Guard.fit_features(*known, group_near_duplicates=choice) for choice in (True, False))
    assert alarms(grouped, new) < 0.1 < 0.3 < alarms(ungrouped, new) and "was not checked" in ungrouped.report_card
    assert grouped.calibrate(site).calibration_images <= 60 < ungrouped.calibrate(site).calibration_images
    again = known[0][::4] + random.normal(
        0, 0.4, (210, 96)
    )  # a new frame of each subject, of which it learnt all but those that calibrate
    assert grouped.calibrate(again).calibration_images <= grouped.calibration_images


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


@pytest.mark.slow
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


@pytest.mark.parametrize("is_taught", [False, True])
def test_an_allowance_shelters_no_image_with_another_label_or_from_another_domain(is_taught):
    random = np.random.default_rng(0)
    rows, labels = blobs(random, [200, 200, 14], 7, noise=[1, 1, 1.6])
    guard = Guard.fit_features(*(part[: 400 if is_taught else None] for part in (rows, labels)))
    guard = guard.update(rows[400:], labels[400:]) if is_taught else guard
    assert alarms(guard, blobs(random, [0, 0, 200], 7, noise=1.6)[0]) < 0.25
    assert alarms(guard, blobs(random, [200, 200], 7, noise=1.6)[0]) > 0.5  # as varied, but of the other classes
    remote = blobs(random, [0, 0, 200], 7)[0] + 20 * np.eye(16)[9]
    assert {verdict.verdict for verdict in guard(remote)} == {"out_of_domain"}


@pytest.mark.slow
@pytest.mark.parametrize("is_taught", [False, True])
def test_a_stray_from_a_near_domain_in_a_tiny_class_does_not_let_that_domain_pass(is_taught):
    def other_domain(count):
        return random.normal(size=(count, 32)) + 4 * (np.arange(32) >= 20)

    for seed in range(6):
        random = np.random.default_rng(seed)
        rows, labels = blobs(random, [100, 100, 3], 7, width=32)
        rows, labels = np.r_[rows, other_domain(1)], np.r_[labels, 2]
        guard = Guard.fit_features(*(part[: 200 if is_taught else None] for part in (rows, labels)), seed=seed)
        guard = guard.update(rows[200:], labels[200:]) if is_taught else guard
        assert alarms(guard, other_domain(100)) >= 0.95
    assert alarms(guard.update(np.r_[other_domain(2), rows[:1] + 0.5], [0] * 3), other_domain(100)) >= 0.95


@pytest.mark.slow
def test_many_small_classes_leave_none_of_the_rate_unused():
    sizes, rates = [100] + [30] * 15, []
    for seed in range(8):
        random = np.random.default_rng(seed)
        guard = Guard.fit_features(*blobs(random, sizes, 5), false_alarm_rate=0.1, seed=seed)
        rates.append(alarms(guard, blobs(random, sizes, 5)[0]))
    assert np.mean(rates) == pytest.approx(0.1, abs=0.03)  # which is 2.7 standard errors


@pytest.mark.slow
def test_classes_with_few_visits_are_fitted_and_keep_the_rate_on_new_visits():
    def visits(random, counts):
        labels = np.repeat(np.arange(len(counts)), counts)
        return centres[labels] + random.normal(0, 0.5, (len(labels), 64)), labels

    rates = []
    for seed in range(8):
        random = np.random.default_rng(seed)
        centres, counts = random.normal(size=(30, 64)), 2 + np.arange(30) % 3
        rows, labels = (part.repeat(8, axis=0) for part in visits(random, counts))
        guard = Guard.fit_features(rows + random.normal(0, 0.1, rows.shape), labels, false_alarm_rate=0.1, seed=seed)
        rates.append(alarms(guard, visits(random, 4 * counts)[0] + random.normal(0, 0.1, (360, 64))))
    assert np.mean(rates) < 0.15


def part_on_a_fixture(random, label):
    """A plate with a pattern of its own, too faint for a thumbnail, before a ground that is the same for all."""
    pixels = 60.0 + 100 * (np.random.default_rng(label).random((8, 8, 3)) > 0.5).repeat(12, axis=0).repeat(12, axis=1)
    pixels[24:72, 24:72] += random.uniform(-13, 13, (6, 6, 3)).repeat(8, axis=0).repeat(8, axis=1)
    return pixels


@pytest.mark.slow
def test_parts_on_one_fixture_stay_apart_if_they_repeat_and_are_otherwise_left_to_the_user(program):
    random = np.random.default_rng(0)
    for number in range(120):
        pixels = part_on_a_fixture(random, number % 2)
        for frame in range(3):
            noisy = (pixels + random.normal(0, 1, pixels.shape)).astype(np.uint8)
            save(Path(f"{'once' if frame == 0 else 'twice'}/c{number % 2}/{number}_{frame}.png"), noisy)
    assert 39 <= Guard.fit("twice", **program.filter).calibration_images <= 48  # of 120 scenes, and not of 240 or 2
    with pytest.raises(DfcError, match=r"120 images show \d scene.*--no-group-near-duplicates"):
        Guard.fit("once", **program.filter)
    assert Guard.fit("once", group_near_duplicates=False, **program.filter).calibration_images == 42
