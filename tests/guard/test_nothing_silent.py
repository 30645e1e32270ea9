"""Ways in which a guard could be wrong, or lose a file, without a word."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from dfc import DfcError, Guard
from dfc.guard import storage
from tests.support import COLOURS, dfc, picture, save, write_classes


@pytest.fixture
def warnings(monkeypatch):
    seen = []
    monkeypatch.setattr(logging.Logger, "warning", lambda _, message, *__, **___: seen.append(message))
    return seen


@pytest.fixture
def guard(program):
    guard = Guard.fit(write_classes("known", each=40), **program.filter)
    guard.save("guard")
    return guard


def by_colour(order, *last):
    """A classifier whose output i stands for class order[i]."""
    head = torch.nn.Linear(3, 3, bias=False)
    head.weight.data = torch.tensor(COLOURS[order] / 10.0, dtype=torch.float32)
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), head, *last)


def write_bursts(root, scenes, frames, seed):
    random = np.random.default_rng(seed)
    for number in range(scenes):
        scene = picture(number % 3, random)
        for frame in range(frames):
            pixels = (scene + random.normal(0, 1.5, scene.shape)).clip(0, 255).astype(np.uint8)
            save(Path(root, f"class{number % 3}", f"{number}-{frame}.png"), pixels)
    return root


@pytest.mark.slow
def test_bursts_count_once_in_fitting_and_in_calibrating(program):
    guard = Guard.fit(write_bursts("bursts", 120, 3, seed=0), **program.filter)
    assert guard.calibration_images == 42  # of 120 scenes, so that two ranks raise an alarm
    assert guard.calibrate(write_bursts("site", 30, 4, seed=1)).calibration_images == 30
    with pytest.raises(DfcError, match="there are 9, counting each scene"):
        guard.calibrate(write_bursts("few", 9, 4, seed=2))


def test_calibrating_on_training_images_or_on_alarms(program, warnings):
    guard = Guard.fit(write_classes("known"), unseen=write_classes("unseen", each=20, seed=1), **program.filter)
    with pytest.raises(DfcError, match=r"36 of 36 image\(s\) are ones that the guard was fitted on"):
        guard.calibrate("known")
    assert guard.calibrate(["known", write_classes("site", seed=2)]).calibration_images == 36
    assert len(warnings) == 1 and "Left out: 36 of 72" in warnings[0]
    with pytest.raises(DfcError, match="foreign"):
        guard.calibrate(program.shared / "noise")
    guard.calibrate(list(map(Image.open, write_classes("bright", seed=3, tint=40).rglob("*.png"))), junk="genuine")
    assert "% of these images are alarms" in warnings[-1]


def test_a_reused_buffer_gives_each_frame_its_own_verdict(guard):
    frames = [picture(number % 3, np.random.default_rng(number)) for number in range(50)]

    def camera(buffer):
        for frame in frames:
            buffer[:] = frame
            yield buffer

    assert guard(camera(np.empty_like(frames[0]))) == guard(frames)


def test_wide_images_are_seen_whole_unless_the_user_crops(program):
    random = np.random.default_rng(0)
    for number in range(120):
        save(Path(f"wide/{number}.png"), np.hstack([picture(0, random) for _ in range(3)]))
    clean = np.hstack([picture(0, random) for _ in range(3)])
    spoilt = clean.copy()
    spoilt[:, :24] = 255
    whole, cropped = (Guard.fit("wide", whole_images=choice, **program.filter) for choice in (None, False))
    assert whole(spoilt).is_alarm and cropped(spoilt).score == cropped(clean).score


def test_the_class_order_is_checked_against_the_labels(program, warnings):
    known, options = write_classes("known", each=40), {"image_size": 32, "images_are_unseen": True, **program.filter}
    guard = Guard.fit(known, classifier=by_colour([2, 0, 1]), **options)
    assert guard.classes == ["class2", "class0", "class1"] and "fit the class order" in warnings.pop()
    assert {verdict.label for verdict in guard("known/class0")} == {"class0"}
    stated = Guard.fit(known, classifier=by_colour([2, 0, 1]), classes=["class0", "class1", "class2"], **options)
    assert stated.classes[0] == "class0" and "The order that you gave is used" in warnings.pop()
    Guard.fit(known, classifier=by_colour([0, 1, 2]), **options)
    assert not warnings


def test_a_nan_feature_is_named_in_fitting_and_unreadable_in_scoring(program):
    module = by_colour([0, 1, 2])
    module.register_forward_pre_hook(lambda _, images: images[0] / images[0].amax((1, 2, 3), keepdim=True))
    options = {
        "classifier": module,
        "image_size": 32,
        "mean": [0],
        "std": [1],
        "images_are_unseen": True,
        **program.filter,
    }
    guard, black = Guard.fit(write_classes("known", each=40), **options), np.zeros((32, 32, 3), np.uint8)
    verdicts = guard([black, picture(1, np.random.default_rng(0))])
    assert (verdicts[0].verdict, verdicts[1].label) == ("unreadable", "class1") and "NaN" in verdicts[0].reason
    save(Path("known/class1/black.png"), black)
    with pytest.raises(DfcError, match=r"NaN.*class1/black\.png"):
        Guard.fit("known", **options)


def test_a_version_1_guard_keeps_reading_the_modules_own_output(program):
    module, pixels = by_colour([0, 1, 2], torch.nn.Softmax(dim=1)), picture(0, np.random.default_rng(0))
    options = {"image_size": 32, "mean": [0.5], "std": [0.25], "images_are_unseen": True, **program.filter}
    Guard.fit(write_classes("known", each=40), classifier=module, **options).save("guard")
    images = (torch.tensor(pixels).permute(2, 0, 1)[None] / 255 - 0.5) * 4
    assert Guard.load("guard", classifier=module)(pixels).confidence == pytest.approx(module(images).max().item())
    description = json.loads(Path("guard/guard.json").read_text())
    del description["checksum"], description["encoders"]["classifier"]["network"]["is_as_in_version_1"]
    Path("guard/guard.json").write_text(json.dumps(description | {"checksum": storage._checksum(description)}))
    Guard.load("guard", classifier=module).save("again")
    assert Guard.load("again", classifier=module)(pixels).confidence == pytest.approx(
        module(images).softmax(1).max().item()
    )


@pytest.mark.parametrize(
    ("command", "file"),
    [
        (["score", "guard", "known", "--out=labels.csv"], "labels.csv"),
        (["score", "guard", "known", "--out=guard/guard.json"], "guard/guard.json"),
        (["score", "guard", "known", "--html"], "verdicts.html"),
        (["evaluate", "guard", "--out=paper"], "paper/index.html"),
        (["evaluate", "guard", "--out=paper"], "paper/evaluation.csv"),
        (["discover", "guard", "known", "--out=paper"], "paper/index.html"),
        (["discover", "guard", "known", "--out=paper"], "paper/discover.csv"),
        (["update", "guard", "known", "--out=project", "--overwrite"], "project/guard.json"),
        (["export", "guard", "--out=model.onnx"], "model.onnx"),
        (["calibrate", "guard", "known", "--out=project", "--overwrite"], "project/guard.json"),
        (["calibrate", "guard", "known", "--out=notes.txt"], "notes.txt"),
    ],
)
def test_no_command_replaces_a_users_file(guard, refused, command, file):
    Path(file).parent.mkdir(exist_ok=True)
    if not Path(file).exists():
        Path(file).write_text("file,label\n")
    before = Path(file).read_bytes()
    message = refused("guard", *command)
    assert all(part in message for part in Path(file).parts)
    assert Path(file).read_bytes() == before and not Path("verdicts.csv").exists()


def test_outputs_that_would_be_lost(guard, run, refused):
    assert "would both be" in refused("guard", "score", "guard", "known", "--out=v.html", "--html")
    assert "folder" in refused("guard", "score", "guard", "known", "--out=.")
    assert str(run / "guard") in refused("guard", "calibrate", run, "known", "--out", run)
    for _ in range(2):  # its own files it does replace
        dfc("guard", "score", "guard", "known/class0", "--html")


def test_saves_at_the_same_moment_leave_a_whole_guard():
    random = np.random.default_rng(0)
    guards = [Guard.fit_features(random.normal(size=(100 + 10 * number, 4))) for number in range(4)]
    for _ in range(10):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda guard: guard.save("guard"), guards))
        assert storage.load(Path("guard")).classes == [] and len(list(Path("guard").iterdir())) == 2
