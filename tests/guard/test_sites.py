"""Noticing that the source has changed, and moving a guard there."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

import dfc as package
from dfc import DfcError, Guard
from tests.support import alarms, blobs, dfc, picture, save, write_classes

WIDTH, CLASSES, NEW = 32, 4, 9
RANDOM = np.random.default_rng(0)
COMMON = np.tile(RANDOM.normal(0, 1.2, WIDTH), (WIDTH, 1))
EACH_ITS_OWN = RANDOM.normal(0, 1.2, (WIDTH, WIDTH))


@pytest.fixture
def draw():
    random = np.random.default_rng(1)

    def rows(labels, steps=0 * COMMON):
        return 6 * np.eye(WIDTH)[labels] + steps[labels] + random.normal(size=(len(labels), WIDTH))

    return rows


def cycle(count):
    return np.arange(count) % CLASSES


@pytest.fixture
def guard(draw):
    return Guard.fit_features(draw(cycle(600)), cycle(600))


def separation(guard, known, unknown):
    return roc_auc_score([0] * len(known) + [1] * len(unknown), [one.score for one in guard(np.r_[known, unknown])])


@pytest.mark.parametrize("steps", [COMMON, EACH_ITS_OWN], ids=["common", "each class its own"])
def test_every_command_says_that_the_source_has_changed(guard, draw, steps):
    labels = np.sort(cycle(120))
    batch, monitor = draw(labels, steps), guard.monitor()
    monitor(batch)
    assert monitor.has_shifted and "The source has changed" in monitor.summary
    with pytest.raises(DfcError, match=r"The source has changed.*dfc guard calibrate"):
        guard.discover(batch)
    summary = guard.evaluate(batch, labels).attrs["summary"]
    assert "The source has changed" in summary and "rate of 5% does not hold" in summary
    assert "has changed" not in guard.evaluate(draw(labels), labels).attrs["summary"]


def test_a_batch_that_is_mostly_one_new_class_is_no_change_of_source(guard, draw):
    found = guard.discover(draw([NEW] * 140 + [*cycle(60)]))["verdict"] != "known"
    assert found[:140].mean() > 0.9 and found[140:].sum() <= 0.15 * found.sum()


def test_a_slight_change_of_the_whole_batch_is_no_discovery(guard, draw):
    step = np.zeros((WIDTH, WIDTH))
    step[:, -1] = 2
    assert (guard.discover(draw(cycle(300), step))["verdict"] != "known").mean() < 0.05


@pytest.mark.slow
def test_a_few_near_copies_of_known_subjects_are_no_discovery(guard, draw):
    shares = []
    for _ in range(8):
        copies = np.repeat(draw(cycle(8)), 5, axis=0) + 0.55 * (draw(np.full(40, NEW)) - 6 * np.eye(WIDTH)[NEW])
        found = guard.discover(np.r_[draw([NEW] * 40), draw(cycle(120)), 0.95 * copies])["verdict"] != "known"
        assert found[:40].mean() > 0.8
        shares.append(found[40:].sum() / found.sum())
    assert np.mean(shares) < 0.15


@pytest.mark.parametrize("has_labels", [False, True])
def test_moving_brings_the_catch_back(guard, draw, has_labels):
    moved = guard.calibrate(draw(cycle(200), COMMON), cycle(200) if has_labels else None)
    moved.save("guard")
    moved, known, unknown = Guard.load("guard"), draw(cycle(600), COMMON), draw([NEW] * 300, COMMON)
    assert separation(moved, known, unknown) > 0.99 > separation(guard, known, unknown)
    assert alarms(moved, known) < 0.12 and alarms(moved, unknown) > 0.7
    words = "Accuracy at this site" if has_labels else "labels are the only way to know or mend"
    assert words in moved.report_card and ("its own labels" in moved.report_card) != has_labels


@pytest.mark.slow
def test_labels_mend_the_accuracy_and_the_cards_interval_holds_it(draw):
    swapped = np.zeros((WIDTH, WIDTH))  # class 0 now looks much like class 1 did
    swapped[0, :2], swapped[0, 20] = (-6, 4), 3
    are_held = []
    for seed in range(10):
        guard = Guard.fit_features(draw(cycle(300)), cycle(300), seed=seed)
        moved, later = guard.calibrate(draw(cycle(200), swapped), cycle(200)), draw(cycle(1000), swapped)
        before, after = (100 * np.mean([int(one.label) for one in own(later)] == cycle(1000)) for own in (guard, moved))
        card = moved.evaluate().iloc[0]
        assert after > before + 10
        are_held.append(card["accuracy_low"] <= after <= card["accuracy_high"])
    assert sum(are_held) >= 8


def test_the_forecast_is_for_the_new_site_where_the_classes_are_harder_to_tell(guard, draw):
    nearer = COMMON - 3.5 * np.eye(WIDTH)
    moved = guard.calibrate(draw(cycle(400), nearer), cycle(400))
    forecast = moved.evaluate().query("kind == 'unknown' and rate == 0.05")["alarms"].iloc[0] / 100
    assert forecast == pytest.approx(alarms(moved, draw([NEW] * 500, nearer)), abs=0.15)


def test_a_site_that_lacks_a_class_has_a_forecast_from_the_others(guard, draw):
    labels = np.arange(300) % 3
    table = guard.calibrate(draw(labels, COMMON), labels).evaluate().query("kind == 'unknown' and rate == 0.05")
    assert list(table["class"]) == ["(all)", "0", "1", "2"] and table["alarms"].iloc[0] > 50


@pytest.mark.slow
def test_the_forecast_lies_within_its_range_although_a_site_has_few_images_of_each_class(guard, draw):
    nearer = COMMON - 3.5 * np.eye(WIDTH) * (np.arange(WIDTH) < 2)
    for _ in range(6):
        labels = np.repeat(np.arange(CLASSES), [45, 45, 15, 15])
        card = guard.calibrate(draw(labels, nearer), labels).report_card
        middle, low, high = map(int, re.search(r"about (\d+)% of unknown.*from (\d+)% to (\d+)%", card).groups())
        assert low <= middle <= high


def test_with_no_change_or_few_images_only_the_threshold_moves(guard, draw):
    probe = draw(cycle(20))
    for batch in (draw(cycle(200)), draw(cycle(24), COMMON)):
        moved = guard.calibrate(batch)
        assert moved.calibration_images == len(batch)
        assert [one.score for one in moved(probe)] == [one.score for one in guard(probe)]


@pytest.mark.parametrize("new", [[NEW] * 60, [NEW] * 20, range(8, 32)], ids=["a class", "a rare class", "a mixed bag"])
def test_a_batch_with_unknown_classes_is_refused_and_they_are_named(guard, draw, new):
    with pytest.raises(DfcError, match=r"(?s)a new class or from a second source.*--junk genuine") as refusal:
        guard.calibrate(draw([*cycle(150), *new]))
    named = list(map(int, re.findall(r"^  \D*(\d+)$", str(refusal.value), re.MULTILINE)))
    assert len(named) == 10 and np.mean(np.array(named) >= 150) >= 0.8


@pytest.mark.slow
def test_known_classes_pass_in_any_mix_with_heavy_tails_and_related_images():
    for seed in range(8):
        random = np.random.default_rng(seed)

        def draw(labels, random=random):
            noise = random.normal(size=(len(labels), WIDTH)) * random.lognormal(0, 0.2, (len(labels), 1))
            return 3 * np.eye(WIDTH)[labels] + noise

        guard = Guard.fit_features(draw(cycle(500)), cycle(500), seed=seed)
        bursts = np.repeat(draw(cycle(40)), 6, axis=0) + 0.2 * random.normal(size=(240, WIDTH))
        for batch in (draw([0] * 300), draw([1] * 200 + [*cycle(60)]), draw(cycle(20)), bursts):
            assert alarms(guard.calibrate(batch), batch) <= 0.08


def test_a_taught_class_is_no_stranger(guard, draw):
    taught = guard.update(draw([NEW] * 8), [NEW] * 8)
    assert alarms(taught.calibrate(draw([*cycle(120), *[NEW] * 80])), draw([NEW] * 200)) < 0.2


@pytest.mark.parametrize("word", [{"junk": "genuine"}, {"labels": cycle(200)}], ids=["genuine", "labels"])
def test_a_second_camera_is_learnt_on_the_users_word(guard, draw, word):
    batch = np.r_[draw(cycle(120)), draw(cycle(80), 0.8 * COMMON)]
    with pytest.raises(DfcError, match="second source"):
        guard.calibrate(batch)
    moved = guard.calibrate(batch, **word)
    assert alarms(moved, draw(cycle(400), 0.8 * COMMON)) < 0.15 and alarms(moved, draw([NEW] * 200)) > 0.7


@pytest.mark.parametrize("has_classes", [True, False])
def test_a_narrower_domain_is_no_shift_although_it_is_as_far_as_one(has_classes):
    random, half = np.random.default_rng(0), np.arange(128) < 64
    ours, theirs = random.normal(size=(8, 128)), 0.6 * random.normal(size=(8, 128))

    def draw(count, directions, step=0):
        means = 10 * np.eye(128)[cycle(count)] * has_classes
        return means + random.normal(size=(count, 8)) @ directions + random.normal(size=(count, 128)) + step * half

    guard = Guard.fit_features(draw(500, ours), cycle(500) if has_classes else None)
    assert alarms(guard.calibrate(draw(200, ours, step=10)), draw(400, ours, step=10)) < 0.12
    with pytest.raises(DfcError, match="no shift of the whole batch explains it"):
        guard.calibrate(draw(200, theirs, step=10))


@pytest.mark.slow
def test_the_scenes_of_a_site_stay_on_one_side(guard, draw):
    rates = []
    for _ in range(8):
        subjects = np.repeat(draw(cycle(100), COMMON), 4, axis=0)
        moved = guard.calibrate(subjects + 0.05 * draw(np.full(400, NEW)))
        assert moved.calibration_images == 39
        rates.append(alarms(moved, draw(cycle(400), COMMON)))
    assert np.mean(rates) < 0.085


@pytest.mark.slow
def test_learnt_subjects_under_other_light_neither_set_the_rate_nor_test_it():
    rates = []
    for seed in range(6):
        random = np.random.default_rng(seed)
        rows, labels = blobs(random, [120] * 3, 7)
        guard = Guard.fit_features(rows, labels, false_alarm_rate=0.1, seed=seed)
        again = rows + 2 + 0.1 * random.normal(size=rows.shape)
        assert guard.evaluate(again, labels).iloc[0]["images"] <= guard.calibration_images  # they were never learnt
        rates.append(alarms(guard.calibrate(again, labels), blobs(random, [120] * 3, 7)[0] + 2))
    assert np.mean(rates) < 0.15  # two standard errors above the rate


@pytest.mark.slow
def test_class_folders_and_tables_give_their_labels(program, capsys):
    Guard.fit(write_classes("known", each=70), tolerate="none", **program.filter).save("guard")
    write_classes("site", each=35, seed=1, tint=20, names=["class0", "Class 1", "class2", "cyan"])
    dfc("guard", "calibrate", "guard", "site", "--out=moved")
    said = capsys.readouterr()
    assert "Accuracy at this site: 100.0%" in said.out and "35 of 140 image(s) have no label of a known" in said.err
    moved, later = Guard.load("moved"), write_classes("later", classes=4, each=20, seed=2, tint=20)
    assert alarms(moved, later / "class3") == 1 and alarms(moved, [later / "class0", later / "class1"]) < 0.2
    assert moved.evaluate("site").iloc[0]["images"] == moved.calibration_images  # the others were learnt

    shutil.rmtree("site/cyan")
    files = sorted(Path("site").rglob("*.png"))
    pd.DataFrame({"file": files, "label": [file.parent.name for file in files]}).to_csv("site.csv", index=False)
    dfc("guard", "calibrate", "guard", "site.csv", "--out=by_table")
    assert "Accuracy at this site: 100.0%" in capsys.readouterr().out
    for number, file in enumerate(files):  # a folder that bears a class's name by chance
        save(Path(f"cameras/class0/{number}.png"), Image.open(file))
    assert "which have no labels" in Guard.load("guard").calibrate("cameras").report_card


@pytest.mark.parametrize(("size", "suffix", "traits"), [(48, "png", 1), (32, "jpg", 1), (48, "jpg", 2), (32, "png", 0)])
def test_the_audit_finds_a_class_from_another_camera(program, size, suffix, traits):
    write_classes("images", classes=2, each=12)
    random = np.random.default_rng(1)
    for number in range(12):
        save(Path(f"images/third/{number}.{suffix}"), np.tile(picture(2, random), (2, 1, 1))[:size])
    findings = package.audit("images", "audit", **program.filter).query("issue == 'other_source'")
    assert list(findings["label"]) == ["third"] * bool(traits)
    assert sum(detail.count("the others' is") for detail in findings["detail"]) == traits
