"""Blank and foreign images among a source's: they are not learnt, the rate pays for them, or the user decides."""

import io
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from dfc import DfcError, ExportedGuard, Guard
from dfc.data.pixels.blank import is_blank
from tests.support import alarms, blobs, dfc, picture, record, save, table, write_classes, write_noise

BLACK = np.zeros((32, 32, 3), np.uint8)


@pytest.fixture
def flags(program):
    return [f"--{name.replace('_', '-')}={value}" for name, value in program.filter.items()]


def with_junk(random, share, each=200):
    rows, labels = blobs(random, [each] * 3, 7)
    is_junk = np.arange(len(rows)) % round(1 / share) == 0
    rows[is_junk] = random.normal(0, 6, (is_junk.sum(), 16))
    return rows, labels


def test_a_blank_frame_is_nearly_constant_in_every_pixel():
    random, spot = np.random.default_rng(0), np.zeros((1024, 1024, 3), np.uint8)
    spot[517, 3, 1] = 200
    night, scan = picture(0, random) // 16, (picture(0, random) > 128) * np.uint8(255)
    assert not any(is_blank(Image.fromarray(pixels)) for pixels in (spot, night, scan))
    flickering = random.integers(7, 10, (64, 64, 3), dtype=np.uint8)
    assert all(is_blank(Image.fromarray(pixels)) for pixels in (BLACK, BLACK + np.uint8([0, 0, 255]), flickering))


@pytest.mark.slow
def test_a_little_junk_is_listed_is_not_learnt_and_stays_an_alarm(program, caplog):
    known = write_classes("known", each=100)
    junk = [save(known / "class0/black.png", BLACK)]
    junk += [
        Path(shutil.move(file, known / "class2" / f"x{file.name}")) for file in write_noise(Path("x"), 3).iterdir()
    ]
    guard = Guard.fit(known, **program.filter)
    assert all(file.name in caplog.text for file in junk) and len(guard.state.learnt.labels) <= 240
    taught = guard.update(write_classes(shutil.copytree(known / "class0", "more/class0").partition("/")[0], seed=3))
    for one in (guard, taught, guard.calibrate([write_classes("site", each=50, seed=1), *junk])):
        assert {verdict.verdict for verdict in one([*junk, BLACK + 255])} == {"out_of_domain"}
    assert one.calibration_images == 154 and guard(BLACK).reason == "it is blank"


@pytest.mark.slow
@pytest.mark.parametrize("step", ["fit", "calibrate"])
def test_the_rate_pays_for_junk(step):
    rates = []
    for seed in range(12):
        random = np.random.default_rng(seed)
        rows, labels = with_junk(random, 0.05) if step == "fit" else blobs(random, [60] * 3, 7)
        guard = Guard.fit_features(rows, labels, false_alarm_rate=0.1, seed=seed)
        guard = guard if step == "fit" else guard.calibrate(with_junk(random, 0.05, each=40)[0])
        rates.append(alarms(guard, with_junk(random, 0.05)[0]))
        assert alarms(guard, random.normal(0, 6, (100, 16))) > 0.95
    assert np.mean(rates) == pytest.approx(0.1, abs=0.02)  # unpaid, it would be 0.145


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.1, 1 / 3])
def test_common_junk_is_refused_until_it_is_dropped_or_declared_genuine(share):
    random = np.random.default_rng(0)
    (rows, labels), clean = with_junk(random, share), blobs(random, [200] * 3, 7)
    later, site = with_junk(random, share)[0], with_junk(random, share)[0]
    for make in (
        lambda **choice: Guard.fit_features(rows, labels, **choice),
        lambda **choice: Guard.fit_features(*clean).calibrate(site, **choice),
    ):
        with pytest.raises(DfcError, match=r"plainly foreign to the others: 0, .*\n.*--junk genuine.*--junk drop"):
            make()
        assert alarms(make(junk="drop"), later) == pytest.approx(share + 0.05 * (1 - share), abs=0.05)
        genuine = make(junk="genuine")
        assert alarms(genuine, later) < 0.1 and "it may catch little" in genuine.report_card
    with pytest.raises(DfcError, match="one of alarm, drop, genuine"):
        make(junk="keep")


def test_a_guard_that_accepts_junk_forecasts_how_little_it_catches():
    random = np.random.default_rng(0)
    rows, labels = blobs(random, [75] * 8, 7)
    rows[::8] += random.normal(0, 20, (75, 16))
    guard = Guard.fit_features(rows, labels, junk="genuine")
    assert alarms(guard, blobs(random, [0] * 8 + [200], 7)[0]) < 0.1
    assert int(re.search(r"about (\d+)%", guard.report_card)[1]) < 25 and "That is poor" in guard.report_card


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0, 3])
def test_many_dead_frames_are_refused_and_are_alarms_once_dropped(flags, refused, noise):
    def dead():
        return random.normal(8, noise, BLACK.shape).clip(0, 255).astype(np.uint8)

    known, random = write_classes("known", each=60), np.random.default_rng(0)
    for number in range(21):
        save(known / f"class{number % 3}/dead{number}.png", dead())
    assert re.search(r"21 of 201 .*class0/dead0\.png", refused("guard", "fit", known, "--out=guard", *flags))
    dfc("guard", "fit", known, "--out=guard", "--junk=drop", *flags)
    assert alarms(Guard.load("guard"), [dead() for _ in range(20)]) == 1


@pytest.mark.slow
def test_blank_frames_pass_only_if_they_are_declared_genuine_and_are_too_many_to_pay_for(program):
    known = write_classes("known", each=80)
    save(known / "class0/black.png", BLACK)
    assert Guard.fit(known, junk="genuine", **program.filter)(BLACK).reason == "it is blank"
    for shade in range(80):
        save(known / f"empty/{shade}.png", BLACK + shade)
    Guard.fit(known, junk="genuine", group_near_duplicates=False, **program.filter).save("guard")
    guard = Guard.load("guard")
    assert guard(BLACK + 40).label == "empty" and not guard(BLACK + 40).is_alarm
    assert "a dead camera may pass" in guard.report_card


def test_a_class_whose_junk_uses_up_its_rate_gets_no_promise_of_its_own():
    random = np.random.default_rng(0)
    rows, labels = blobs(random, [300] * 3, 7)
    rows[:300:12] = random.normal(0, 8, (25, 16))
    assert "for each class but 0," in Guard.fit_features(rows, labels, per_class=True).report_card


@pytest.mark.slow
def test_a_frame_is_blank_only_if_it_is_so_before_a_faster_speed_reduces_it(program):
    guard = Guard.fit(write_classes("known", each=40), speed="fast", **program.filter)
    guard.export("guard.onnx")
    night = np.random.default_rng(0).normal(8, 1.5, (1080, 1920, 3)).round().clip(0).astype(np.uint8)
    files = [save(Path("night.png"), night), save(Path("dead.png"), 0 * night)]
    for one in (guard, ExportedGuard("guard.onnx")):
        for given in (files, [night, 0 * night], [io.BytesIO(file.read_bytes()) for file in files]):
            assert [verdict.reason for verdict in one(given)] == [None, "it is blank"]


def test_update_learns_a_remote_example_only_if_it_is_declared_genuine():
    random = np.random.default_rng(0)
    guard, odd = Guard.fit_features(*blobs(random, [100] * 3, 7)), blobs(random, [1], 7)[0] + 12 * np.eye(16)[9]
    with pytest.raises(DfcError, match=r"foreign to the others.*--junk genuine"):
        guard.update(odd, [0])
    assert guard.update(odd, [0], junk="genuine")(odd[0]).score < guard(odd[0]).score / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [lambda pixels: pixels // 16, lambda pixels: (pixels > 90) * np.uint8(255)],
    ids=["dark", "scans"],
)
def test_a_quarter_of_another_look_is_learnt(program, change):
    def source(count):
        return [change(picture(n % 3, random)) if n % 4 == 0 else picture(n % 3, random) for n in range(count)]

    random = np.random.default_rng(0)
    for number, pixels in enumerate(source(300)):
        save(Path(f"known/class{number % 3}/{number}.png"), pixels)
    guard = Guard.fit("known", **program.filter)
    assert alarms(guard, source(300)) < 0.12 and guard(BLACK).is_alarm and alarms(guard, program.shared / "noise") > 0.9


@pytest.mark.slow
def test_a_heavy_tail_is_neither_refused_nor_trimmed():
    for seed in range(6):
        random = np.random.default_rng(seed)
        rows, labels = blobs(random, [300] * 3, 0)
        rows = 7 * np.eye(16)[labels] + rows * np.sqrt(3 / random.chisquare(3, (900, 1)))
        guard = Guard.fit_features(rows[::2], labels[::2], seed=seed, group_near_duplicates=False)
        assert guard.calibration_images == 99 and guard.calibrate(rows[1::2]).calibration_images == 450


@pytest.mark.slow
def test_handwritten_digits_keep_their_rate():
    (pixels, labels), rates = load_digits(return_X_y=True), []
    for seed in range(30):
        fitted, new = np.split(np.random.default_rng(seed).permutation(len(labels)), [1000])
        rates.append(alarms(Guard.fit_features(pixels[fitted], labels[fitted], seed=seed), pixels[new]))
    assert np.mean(rates) == pytest.approx(0.05, abs=0.008)  # which is 2.5 standard errors


@pytest.mark.slow
def test_a_run_stores_its_flags_and_its_guard_follows_them(program):
    known = write_classes("known", each=150)
    stray = Path(shutil.move(write_noise(Path("noise"), 1) / "000.png", known / "class1/stray.png"))
    save(known / "class0/black.png", BLACK)
    given = ["--data.path=known", "--data.held_out_classes=[]", "--ood.false_alarm_rate=0.1"]
    run = program.fit(*given)
    splits = table(run, "splits").query("split != 'test'").set_index("sample")
    assert splits.loc[["class0/black.png", "class1/stray.png"], "flag"].tolist() == ["blank", "junk"]
    guard = Guard.load(run)
    assert len(guard.state.learnt.labels) == (splits["flag"].isna() & (splits["split"] == "train")).sum()
    assert guard(stray).is_alarm and table(program.test(run), "splits").equals(table(run, "splits"))
    for number in range(60):
        save(known / f"class{number % 3}/black{number}.png", BLACK)
    assert "are blank" in record(program.fit(*given))["guard"]
