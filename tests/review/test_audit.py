import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageFilter

import dfc as package
from dfc.features.encoder import DomainEncoder
from dfc.review.explain import HeatMaps, visible_fault
from tests.support import dfc, picture, save, write_classes


@pytest.fixture
def flags(program):
    return [f"--{name.replace('_', '-')}={value}" for name, value in program.filter.items()]


@pytest.fixture
def spoilt():
    write_classes("images", each=50, names=["red", "green", "=blue"])
    shutil.move("images/red/000.png", "images/=blue/stray.png")
    save(Path("images/red/dead.png"), np.zeros((32, 32, 3), np.uint8))
    shutil.copy("images/green/001.png", "images/green/again.png")
    shutil.copy("images/green/002.png", "images/red/twin.png")
    Path("images/red/empty.png").touch()


def files_in(folder):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in Path(folder).rglob("*.png")}


def test_each_kind_of_fault_is_found_and_no_file_changes(spoilt, flags, program, capsys):
    before = files_in("images")
    dfc("data", "audit", "images", "--out=found", *flags)
    found = pd.read_csv("found/audit.csv")
    assert list(found) == ["path", "label", "issue", "score", "detail"] and files_in("images") == before
    assert {issue: set(rows["path"]) for issue, rows in found.groupby("issue")} == {
        "wrong_label": {"'=blue/stray.png", "red/twin.png"},
        "foreign": {"red/dead.png"},
        "near_duplicate": {"green/again.png"},
        "conflicting_labels": {"green/002.png", "red/twin.png"},
        "unreadable": {"red/empty.png"},
    }
    wrong = found.query("issue == 'wrong_label'").set_index("path")
    assert wrong["score"].is_monotonic_decreasing and wrong.at["'=blue/stray.png", "detail"] == "red"
    assert "7 finding(s) among 153" in capsys.readouterr().out and "It is blank" in Path("found/index.html").read_text()
    assert list(package.audit("images", **program.filter)["issue"]) == list(found["issue"])


def test_guard_fit_names_the_worst_suspects(spoilt, flags, monkeypatch):
    said = []
    monkeypatch.setattr("dfc.guard.from_images.log.warning", said.append)
    dfc("guard", "fit", "images", "--out=guard", *flags)
    assert "red/dead.png is unlike" in said[-1] and "=blue/stray.png looks like red, not =blue" in said[-1]


def test_clean_flat_tiny_and_array_sets(program, shared):
    assert len(package.audit(shared / "shapes", "found", **program.filter)) <= 3
    save(write_classes("flat", classes=1, each=40) / "class0/dead.png", np.zeros((32, 32, 3), np.uint8))
    assert list(package.audit("flat/class0", "found", **program.filter)["path"]) == ["dead.png"]
    assert "only among 20" in package.audit(write_classes("one", 1, 1), "found", **program.filter).attrs["summary"]
    random, labels = np.random.default_rng(0), np.arange(60) % 2
    images = np.stack([picture(label, random) for label in labels])
    labels[0] = 1
    np.savez("set.npz", train_images=images, train_labels=labels[:, None])
    assert list(package.audit("set.npz", "found", **program.filter)["detail"]) == ["0"]


@pytest.mark.parametrize("file", ["paper/index.html", "paper/audit.csv", "paper"])
def test_a_users_file_is_not_replaced(refused, shared, flags, file):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text("mine")
    assert file in refused("data", "audit", shared / "shapes", "--out=paper", *flags)
    assert Path(file).read_text() == "mine"


def test_a_heat_map_points_at_what_was_pasted_in(program):
    encoder = DomainEncoder.pretrained("test_vit", 64, program.filter["filter_weights"], whole=True)
    random = np.random.default_rng(0)
    heat = HeatMaps(encoder, [Image.fromarray(picture(0, random)) for _ in range(6)], torch.device("cpu"))
    for row, column in ((3, 0), (0, 3)):
        pixels = picture(0, random)
        pixels[8 * row : 8 * row + 8, 8 * column : 8 * column + 8] = (0, 255, 255)
        assert heat.distances(Image.fromarray(pixels)).argmax() == 4 * row + column
        red, green, _ = np.asarray(heat.drawn(Image.fromarray(pixels), 32), dtype=int).T
        assert np.unravel_index((red - green).argmax(), (32, 32))[0] // 8 == column


def test_faults_that_an_operator_can_act_on():
    random = np.random.default_rng(0)
    own, *known = (Image.fromarray(picture(1, random)) for _ in range(4))
    assert visible_fault(own, known) is None
    assert "light" in visible_fault(own.point(lambda level: level // 4), known)
    assert "exposure" in visible_fault(own.point(lambda level: 190 + level // 4), known)
    assert "focus" in visible_fault(own.filter(ImageFilter.GaussianBlur(4)), known)
