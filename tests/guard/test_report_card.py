"""What a guard says of itself, and what `guard evaluate` measures."""

import html
import logging
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from dfc import DfcError, Guard
from dfc.data.readers.user_data import read_user_data
from dfc.features.indexed import read_features
from dfc.features.sets import ImageSet
from dfc.ood.conformal import rate_margin
from tests.support import blobs, dfc, table, write_classes


@pytest.fixture
def fit(program):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in program.filter.items()]
    return lambda images, *more: ["guard", "fit", images, "--out=guard", "--overwrite", *options, *more]


@pytest.fixture
def warnings(monkeypatch):
    seen = []
    monkeypatch.setattr(logging.Logger, "warning", lambda _, message, *__, **___: seen.append(message))
    return seen


def overall(measured, kind, rate=0.05):
    return measured[(measured["kind"] == kind) & (measured["rate"] == rate)].iloc[0]


@pytest.mark.slow
def test_evaluate_agrees_with_scoring_each_image(fit, capsys):
    nasty = "=<b>new"
    dfc(*fit(write_classes("known", each=90)))
    card = capsys.readouterr().out
    assert re.search(r"Accuracy: .*\nFalse alarms: at most 5%.*\nForecast: about \d+%.* from \d+% to \d+%", card)
    assert Guard.load("guard").report_card.partition("Speed: ")[0] + "Speed: " in card

    write_classes("later", each=30, seed=4, tint=4, names=["class0", "class1", "class2", nasty])
    shutil.move("later/class0/000.png", "later/class1/mislabelled.png")
    dfc("guard", "evaluate", "guard", "later", "--out=found")
    found, guard = pd.read_csv("found/evaluation.csv"), Guard.load("guard")
    assert list(found["rate"].unique()) == [0.02, 0.05, 0.1, 0.2]  # 54 calibration images are too few for 1%
    for row in found.itertuples():
        every = {"known": guard.classes, "unknown": [nasty]}[row.kind]
        folders = [Path("later", name) for name in (every if row[1] == "(all)" else [row[1].lstrip("'")])]
        verdicts = guard(folders, false_alarm_rate=row.rate)
        assert row.images == len(verdicts)
        assert row.alarms == pytest.approx(100 * np.mean([verdict.is_alarm for verdict in verdicts]))
        if row.kind == "known":
            assert row.accuracy == pytest.approx(100 * np.mean([v.label == Path(v.path).parent.name for v in verdicts]))
    assert found["accuracy"].min() < 100 and f"'{nasty}" in set(found["class"])
    page = Path("found/index.html").read_text()
    assert nasty not in page and html.escape(nasty) in page and page.count("<polyline") == 3
    assert "Unknown classes caught: " in capsys.readouterr().out


def test_evaluate_without_images_gives_the_forecast_until_the_guard_is_calibrated_anew(run, refused, shared, capsys):
    dfc("guard", "evaluate", run)
    found = pd.read_csv("guard_evaluation/evaluation.csv").query("kind == 'unknown'")
    assert set(found["class"]) == {"(all)", "class0", "class1", "class2", "class3"}
    assert "for the frozen network alone" in capsys.readouterr().out
    dfc(
        "guard",
        "calibrate",
        run,
        write_classes("site", seed=3, names=["monday", "tuesday", "friday"]),
        "--out=site_guard",
    )
    assert "Forecast" not in capsys.readouterr().out
    assert "Give labelled images" in refused("guard", "evaluate", "site_guard")
    assert "no class folders" in refused("guard", "evaluate", run, shared / "noise")


def test_evaluate_leaves_out_training_images_and_joins_a_misspelt_class(program, warnings):
    guard = Guard.fit(write_classes("known", each=40), **program.filter)
    assert overall(guard.evaluate("known"), "known")["images"] == 42 and "78 of 120" in warnings.pop()
    assert overall(guard.evaluate(write_classes("later", names=["Class0"], seed=2)), "known")["images"] == 12
    assert "read 'Class0' as 'class0'" in warnings.pop()


@pytest.mark.slow
@pytest.mark.parametrize("apart", [2.5, 5, 9])
def test_the_forecast_follows_the_truth(apart):
    random = np.random.default_rng(0)
    guard = Guard.fit_features(*blobs(random, [250] * 8, apart))
    truth = guard.evaluate(*blobs(random, [100] * 12, apart))
    assert overall(guard.evaluate(), "unknown")["alarms"] == pytest.approx(overall(truth, "unknown")["alarms"], abs=12)
    assert ("That is poor" in guard.report_card) == (overall(truth, "unknown")["alarms"] < 35)
    assert ("train a network" in guard.report_card) == (apart == 2.5)


def test_evaluate_gives_exact_intervals_and_the_softmax_thresholds_catch(finished_run):
    guard, later = Guard.load(finished_run), write_classes("later", classes=5, each=20, seed=3)
    found = guard.evaluate(later).query("rate == 0.1").set_index("class")
    interval = stats.binomtest(round(found.at["class0", "alarms"] / 5), 20).proportion_ci()
    assert found.loc["class0", ["alarms_low", "alarms_high"]].tolist() == pytest.approx(100 * np.array(interval))
    encoders = guard.state.encoders
    images = read_features(encoders, ImageSet.of("", read_user_data(later).images), torch.device("cpu"))
    usual, own = (part.logits.double().softmax(1).amax(1) for part in (guard.state.calibration, images[80:]))
    threshold = usual.sort().values[int(0.1 * (len(usual) + 1)) - 1]
    assert found.at["class4", "softmax_alarms"] == pytest.approx(100 * (own < threshold).double().mean().item())


def test_the_margin_covers_a_guards_true_rate():
    # With uniform scores, a guard's true rate is the share that lies above its fifth highest calibration score.
    true_rates = 1 - np.sort(np.random.default_rng(0).random((4000, 100)), axis=1)[:, -5]
    assert rate_margin(100, 0.05) == pytest.approx(np.quantile(true_rates, [0.025, 0.975]), abs=0.005)


def test_small_and_much_flagged_classes_are_announced(warnings):
    random = np.random.default_rng(0)
    Guard.fit_features(*blobs(random, [200, 200, 200], 6))
    assert not warnings
    assert "cannot be promised for 2," in Guard.fit_features(*blobs(random, [200, 200, 8], 6)).report_card
    groups = np.concatenate([np.arange(400), 400 + np.arange(200) // 25])
    assert "promised for 2," in Guard.fit_features(*blobs(random, [200, 200, 200], 6), groups=groups).report_card
    assert "Forecast: none" in Guard.fit_features(*blobs(random, [200, 6], 6)).report_card
    Guard.fit_features(*blobs(random, [150] * 8, 6, noise=[1] * 7 + [2.5]))
    assert re.search(r": 7 \(\d+ alarms among 30", warnings.pop())


@pytest.mark.slow
def test_the_rate_can_hold_for_each_class():
    noise, shares = [1, 1, 2], {False: [], True: []}
    for seed in range(25):
        random = np.random.default_rng(seed)
        known, new = blobs(random, [100, 100, 100], 8, noise), blobs(random, [100] * 4, 8, [*noise, 1])
        for per_class, found in shares.items():
            guard = Guard.fit_features(*known, false_alarm_rate=0.1, per_class=per_class)
            found.append(guard.evaluate(*new).query("rate == 0.1").set_index("class")["alarms"][list("0123")])
    over_all, for_each = np.array(shares[False]), np.array(shares[True])
    assert over_all[:, 2].mean() > 20
    assert (for_each.mean(axis=0)[:3] <= 10 + 2 * stats.sem(for_each)[:3]).all() and for_each[:, 3].mean() > 20


@pytest.mark.slow
def test_the_forecast_pays_for_a_rate_for_each_class():
    random = np.random.default_rng(0)
    known, new = blobs(random, [300] * 5, 4, [1, 1, 1, 1, 2]), blobs(random, [0] * 5 + [100] * 5, 4)
    guards = [Guard.fit_features(*known, per_class=per_class) for per_class in (False, True)]
    forecasts = [overall(guard.evaluate(), "unknown")["alarms"] for guard in guards]
    truths = [overall(guard.evaluate(*new), "unknown")["alarms"] for guard in guards]
    assert truths[1] < truths[0] - 10 and forecasts[1] < forecasts[0] - 10


def test_training_images_that_cannot_all_be_told_are_refused(monkeypatch):
    monkeypatch.setattr("dfc.guard.gallery._MOST_IMAGES", 50)
    known = blobs(np.random.default_rng(0), [200] * 3, 4)
    with pytest.raises(DfcError, match="would flatter it"):
        Guard.fit_features(*known).evaluate(*known)


def test_a_rate_for_each_class_is_stored_and_has_limits():
    random = np.random.default_rng(0)
    rows, labels = blobs(random, [150, 150, 30], 6)
    guard = Guard.fit_features(rows, labels, per_class=True)
    assert "for each class but 2, with too few images" in guard.report_card
    guard.save("guard")
    assert Guard.load("guard")(rows) == guard(rows)
    with pytest.raises(DfcError, match="49 calibration images of each, and '0' has fewer"):
        guard(rows, false_alarm_rate=0.02)
    assert "each class's label but 2" in guard.calibrate(blobs(random, [30, 30], 6)[0]).report_card
    with pytest.raises(DfcError, match=r"the largest has 1[0-8]"):
        Guard.fit_features(*blobs(random, [40] * 3, 6), per_class=True)


def test_a_new_class_and_a_wrong_kind_of_image_get_their_own_names():
    random = np.random.default_rng(0)
    guard = Guard.fit_features(*blobs(random, [200] * 4, 5))
    new_class, junk = blobs(random, [0] * 4 + [200], 5)[0], 4 * random.normal(size=(200, 16))
    kinds = [pd.DataFrame(guard(rows)).query("verdict != 'known'")["verdict"] for rows in (new_class, junk)]
    assert len(kinds[0]) > 50 and (kinds[0] == "unknown_class").mean() > 0.7
    assert len(kinds[1]) > 190 and (kinds[1] == "out_of_domain").mean() > 0.9


@pytest.mark.slow
def test_a_poorly_trained_network_does_not_spoil_the_labels(program, capsys, shared):
    nothing_to_detect = ["--data.held_out_classes=[]", "--ood.folders=null", "--ood.tuning_set=null"]
    run = program.fit("--model.lr=1e-9", *nothing_to_detect)
    assert table(run, "accuracy")["accuracy"].max() < 60 and "Training has not helped" in capsys.readouterr().out
    assert overall(Guard.load(run).evaluate(write_classes("later", classes=4, seed=5)), "known")["accuracy"] > 90


def test_a_users_poor_classifier_keeps_its_labels_and_is_announced(program):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 3))
    module[2].bias.data[0] = 100
    guard = Guard.fit(
        write_classes("known", each=40), classifier=module, image_size=32, images_are_unseen=True, **program.filter
    )
    assert "Accuracy: 33.3%" in guard.report_card and "needs none, and is more accurate" in guard.report_card


@pytest.mark.slow
def test_one_class_two_classes_a_flat_folder_and_classes_of_two_images(fit, capsys):
    assert "needs two classes or more" in Guard.fit_features(*blobs(np.random.default_rng(0), [100], 1)).report_card
    expected = {1: "needs two classes or more", 2: "a rough guide"}
    for classes, words in expected.items():
        dfc(*fit(write_classes(f"known{classes}", classes=classes, each=100)))
        assert words in capsys.readouterr().out
        dfc("guard", "evaluate", "guard")
    dfc(*fit("known1/class0"))
    assert "needs two classes or more" in capsys.readouterr().out
    dfc("guard", "evaluate", "guard", write_classes("later", classes=1, seed=1) / "class0")
    assert "False alarms: " in (out := capsys.readouterr().out) and "Accuracy" not in out
    for number, file in enumerate(sorted(Path("known2").rglob("*.png"))):
        Path(f"pairs/{number // 2}").mkdir(parents=True, exist_ok=True)
        shutil.copy(file, f"pairs/{number // 2}/{number}.png")
    dfc(*fit("pairs"))  # one image of each class is learnt, and the card shows how little that gives
    assert re.search(r"Accuracy: \d\.\d% on 100 calibration images", capsys.readouterr().out)
