"""Discovering new classes, learning them and noticing drift."""

import logging
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dfc import DfcError, Guard
from tests.support import alarms, dfc, picture, save, write_classes

WIDTH = 24


@pytest.fixture
def draw():
    random = np.random.default_rng(0)
    return lambda labels: 6 * np.eye(WIDTH)[np.asarray(labels)] + random.normal(size=(len(labels), WIDTH))


@pytest.fixture
def of_rows(draw):
    return Guard.fit_features(draw(cycle(900)), cycle(900))


@pytest.fixture
def of_images(program):
    Guard.fit(write_classes("known", each=70), device="cpu", thumbnails=True, **program.filter).save("guard")


@pytest.fixture
def said(monkeypatch):
    lines = []
    monkeypatch.setattr(logging.Logger, "warning", lambda _, message: lines.append(message))
    return lines


def cycle(count):
    return np.arange(count) % 3


def write_class(folder, label, count, seed):
    random = np.random.default_rng(seed)
    return [save(Path(folder, f"{label}_{number:03}.png"), picture(label, random)) for number in range(count)]


@pytest.mark.slow
def test_discover_then_update_without_the_old_images(of_images, capsys):
    write_classes("batch", each=25, seed=1)
    write_class("batch/new", 4, 30, seed=2)
    Path("batch/zero.png").touch()
    dfc("guard", "discover", "guard", "batch", "--out=found")
    found = pd.read_csv("found/discover.csv")
    assert list(found) == ["path", "verdict", "label", "p_value", "group"]
    assert found.set_index("path").at["batch/zero.png", "verdict"] == "unreadable"
    is_new = found["path"].str.contains("/new/")
    assert (found["group"][is_new] == 1).all() and (found["verdict"][~is_new] != "known").sum() <= 15  # one batch
    assert "candidate class" in capsys.readouterr().out
    in_python = Guard.load("guard").discover("batch")
    np.testing.assert_allclose(in_python["p_value"], found["p_value"])

    shutil.rmtree("known")
    found[is_new].assign(label="cyan")[["path", "label"]].to_csv("labels.csv", index=False)
    dfc("guard", "update", "guard", "labels.csv", "--out=taught")
    assert "rate also holds for cyan" in capsys.readouterr().out
    taught = Guard.load("taught")
    later = pd.DataFrame(taught(write_class("later", 4, 60, seed=3)))
    assert (
        taught.classes == ["class0", "class1", "class2", "cyan"] and Guard.load("guard").classes == taught.classes[:3]
    )
    assert (later["label"] == "cyan").all() and (later["verdict"] == "known").mean() > 0.8
    assert alarms(taught, write_classes("old", each=40, seed=4)) < 0.2  # it has 39 calibration images


@pytest.mark.slow
def test_a_runs_guard_learns_a_class_that_its_classifier_lacks(finished_run, shared):
    write_class("new/class4", 4, 30, seed=5)
    before = Guard.load(finished_run)
    before.update("new").save("taught")
    taught, old = Guard.load("taught"), write_classes("old", classes=4, each=15, seed=6)
    later = pd.DataFrame(taught(shared / "shapes/class4"))
    assert alarms(before, shared / "shapes/class4") > 0.9 > 0.2 > alarms(taught, shared / "shapes/class4")
    assert (later["label"] == "class4").mean() > 0.9 and alarms(taught, shared / "noise") > 0.8
    assert [verdict.label for verdict in taught(old)] == [verdict.label for verdict in before(old)]
    write_class("more/class5", 5, 25, seed=7)
    assert "rate also holds for class4, class5" in taught.update("more").report_card


@pytest.mark.slow
def test_the_rate_holds_for_old_and_taught_classes_on_average(draw):
    old, new = [], []
    for seed in range(25):
        guard = Guard.fit_features(draw(cycle(300)), cycle(300), false_alarm_rate=0.1, seed=seed)
        guard = guard.update(draw([5] * 20), [5] * 20).update(draw([6] * 10 + [0] * 5), [6] * 10 + [0] * 5)
        old.append(alarms(guard, draw(cycle(300))))
        new.append(alarms(guard, draw([5] * 200)))
    assert 0.04 < np.mean(old) < 0.115 and np.mean(new) < 0.115
    assert alarms(guard, draw([9] * 200)) > 0.5


def test_a_mislabelled_example_does_not_blind_the_guard(of_rows, draw):
    taught = of_rows.update(np.r_[draw([5] * 29), 3 * draw([0])], ["new"] * 30)
    assert alarms(taught, draw([9] * 200)) > alarms(of_rows, draw([9] * 200)) - 0.15


@pytest.mark.slow
def test_what_an_update_cannot_promise_it_says(of_rows, draw):
    few = of_rows.update(draw([5] * 6), ["rare"] * 6)
    assert "cannot be promised for rare, with few" in few.report_card
    assert "rate also holds for rare" in few.update(draw([5] * 13), ["rare"] * 13).report_card
    one_patient = of_rows.update(draw([5] * 30), ["rare"] * 30, groups=[1] * 30)
    assert "cannot be promised for rare" in one_patient.report_card
    assert "cannot be promised for rare" in few.calibrate(draw(cycle(90))).report_card
    with pytest.raises(DfcError, match="give `labels`"):
        of_rows.update(draw([5]))


def test_an_update_never_learns_calibration_images_and_corrects_labels(draw, said):
    rows, labels = draw(cycle(300)), cycle(300)
    rows[:12], labels[:12] = draw([5] * 12), 0
    guard = Guard.fit_features(rows, labels, per_class=True, false_alarm_rate=0.1)
    assert {verdict.label for verdict in guard(draw([5] * 20))} == {"0"}
    labels[:12] = 5
    again = guard.update(rows, labels)
    assert any(f"{guard.calibration_images} of 300 image(s) calibrate the guard" in line for line in said)
    assert {verdict.label for verdict in again(draw([5] * 20))} == {"5"} and alarms(again, draw(cycle(600))) < 0.2
    assert "and for each class" in again.report_card
    site = draw(cycle(60))
    with pytest.raises(DfcError, match=r"No image can be used.*its rate rests on them"):
        guard.calibrate(site).update(site, cycle(60))


@pytest.mark.slow
def test_a_batch_rich_in_a_taught_class_is_neither_new_nor_a_shift(of_rows, draw):
    taught, batch = of_rows.update(draw([5] * 30), ["rare"] * 30), draw([5] * 200 + [*cycle(30)])
    monitor = taught.monitor()
    monitor(batch)
    assert (taught.discover(batch)["verdict"] != "known").mean() < 0.1
    assert not monitor.has_shifted and monitor.drift_at is None
    with pytest.raises(DfcError, match=r"'rare' has fewer.*dfc guard update"):
        taught(batch, false_alarm_rate=0.02)
    assert alarms(taught.calibrate(draw(cycle(90))), batch[:200]) < 0.15


def test_an_update_keeps_the_rate_for_each_of_many_classes(draw, monkeypatch):
    monkeypatch.setattr("dfc.guard.build._MOST_KEPT", 30)
    guard = Guard.fit_features(draw(cycle(300)), cycle(300), per_class=True).update(draw([0]), [0])
    assert "and for each class." in guard.report_card


def test_examples_that_a_classifier_goes_on_rejecting_are_reported(finished_run, said):
    write_class("new/class0", 5, 30, seed=5)
    assert alarms(Guard.load(finished_run).update("new"), "new") > 0.25 and "are still alarms" in said[-1]


def test_a_dead_or_fading_camera_is_not_put_down_to_chance(of_rows, draw):
    monitor = of_rows.monitor()
    monitor(np.r_[draw(cycle(60)), np.full((100, WIDTH), 9.0), draw([0]), np.full((1, WIDTH), 1e20)])
    assert " to 160 were all alarms" in monitor.summary
    fading = of_rows.monitor()
    fading(draw([0]) + np.linspace(0, 20, 2000)[:, None])
    assert ": more than chance" in fading.summary


def test_a_domain_filter_learns_examples(draw):
    guard = Guard.fit_features(draw([0] * 200))
    taught = guard.update(draw([5] * 60))
    assert taught.classes == [] and alarms(guard, draw([5] * 99)) > 0.9 > 0.3 > alarms(taught, draw([5] * 99))
    assert (guard.discover(draw([5] * 30 + [0] * 70))["group"][:30] == 1).mean() > 0.8


def test_features_of_any_size_are_remembered(draw):
    for scale, offset in ((1e7, 0), (1e-6, 0), (1, 3000)):
        guard = Guard.fit_features(scale * draw(cycle(300)) + offset, cycle(300))
        found = guard.discover(scale * draw([5] * 30 + [*cycle(70)]) + offset)["verdict"] != "known"
        assert found[:30].mean() > 0.9 and found[30:].mean() < 0.2


def test_bursts_and_repeated_calibration_images_are_no_discovery(draw):
    rows = draw(cycle(600))
    guard = Guard.fit_features(rows, cycle(600))
    bursts = np.repeat(draw(cycle(60)), 8, axis=0) + np.random.default_rng(1).normal(0, 0.05, (480, WIDTH))
    assert set(guard.discover(bursts)["verdict"]) == set(guard.discover(rows)["verdict"]) == {"known"}


def test_empty_batches_and_batches_of_one(of_images, refused, capsys):
    guard, (one,) = Guard.load("guard"), write_class("one", 0, 1, seed=1)
    assert guard.discover([]).empty and guard.monitor().summary.startswith("0 images")
    dfc("guard", "discover", "guard", one)
    assert (
        "Nothing new stands out among 1 " in capsys.readouterr().out and len(pd.read_csv("discovery/discover.csv")) == 1
    )
    Path("empty").mkdir()
    assert "no images" in refused("guard", "discover", "guard", "empty")
    assert "no images" in refused("guard", "update", "guard", "empty", "--out=new")
    assert "between 0 and 1" in refused("guard", "discover", "guard", one, "--false-discovery-rate=10")
    Path("empty/zero.png").touch()
    assert "None of the 1 image(s) could be read" in refused("guard", "discover", "guard", "empty")
    write_class("single/cyan", 4, 1, seed=0)
    assert "a class needs two or more" in refused("guard", "update", "guard", "single", "--out=new")


@pytest.mark.slow
def test_a_few_foreign_rows_are_told_from_a_shift_of_all(of_rows, draw):
    def summary_of(rows):
        monitor = of_rows.monitor()
        assert monitor(rows) == of_rows(rows)
        return monitor.summary

    foreign = summary_of(np.random.default_rng(0).permutation(draw([5] * 60 + [*cycle(240)])))
    assert "some foreign ones" in foreign and "calibrate" not in foreign
    assert "run `dfc guard calibrate`" in summary_of(draw(cycle(300)) + 0.8)
    assert summary_of(draw([1] * 300)).endswith(").") and "calibrat" not in summary_of(draw([1] * 300))
    site = of_rows.calibrate(draw(cycle(200)) + 0.8).monitor()
    site(draw(cycle(300)) + 0.8)
    assert not site.has_shifted and site.drift_at is None


@pytest.mark.slow
def test_the_running_test_is_quiet_on_a_long_stream_and_then_notices(of_rows, draw, said):
    monitor = of_rows.monitor()
    monitor(draw(np.repeat(cycle(12), 500)))  # long runs of one class
    assert monitor.drift_at is None
    for row in draw(cycle(150)) + 0.8:
        monitor(row)
    assert 6000 < monitor.drift_at <= 6120 and not monitor.has_shifted
    assert f"By image {monitor.drift_at:,}" in said[-1] and f"By image {monitor.drift_at:,}" in monitor.summary


@pytest.mark.slow
def test_bursts_set_off_neither_test(of_rows, draw):
    random, outcomes = np.random.default_rng(1), []
    for _ in range(12):
        monitor = of_rows.monitor()
        monitor(np.repeat(draw(cycle(24)), 25, axis=0) + random.normal(0, 0.1, (600, WIDTH)))
        assert "24 distinct scene" in monitor.summary and monitor.drift_at is None and not monitor.has_shifted
        outcomes.append("no more than chance" in monitor.summary)
    assert sum(outcomes) >= 11


def test_bursts_of_noisy_frames_count_once(of_images):
    random, monitor = np.random.default_rng(0), Guard.load("guard").monitor()
    scenes = [picture(label, random) for label in cycle(30)]
    monitor(
        (scene + random.normal(0, 2, scene.shape)).round().clip(0, 255).astype(np.uint8)
        for scene in scenes
        for _ in range(10)
    )
    assert 25 <= monitor.scenes <= 36 and not monitor.has_shifted and "no more than chance" in monitor.summary


def test_score_advises_calibrating_under_other_light(of_images, capsys):
    dfc("guard", "score", "guard", write_classes("bright", each=20, seed=1, tint=25))
    assert "The source has changed" in capsys.readouterr().out
