import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import dfc as package
from dfc.ood.suspects import find_suspects
from tests.support import dfc, picture, save, write_classes, write_noise

BLACK = np.zeros((32, 32, 3), np.uint8)


@pytest.fixture
def flags(program):
    return [f"--{name.replace('_', '-')}={value}" for name, value in program.filter.items()]


@pytest.fixture
def spoilt():
    write_classes("images", each=50, names=["red", "green", "=blue"])
    shutil.move("images/red/000.png", "images/=blue/stray.png")
    save(Path("images/red/dead.png"), BLACK)
    shutil.move(write_noise(Path("noise"), 1) / "000.png", "images/red/junk.png")
    shutil.copy("images/green/001.png", "images/green/again.png")
    Image.open("images/green/003.png").save("images/green/resaved.jpg", quality=98, subsampling=0)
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
        "foreign": {"red/junk.png"},
        "blank": {"red/dead.png"},
        "near_duplicate": {"green/again.png", "green/resaved.jpg"},
        "conflicting_labels": {"green/002.png", "red/twin.png"},
        "unreadable": {"red/empty.png"},
    }
    wrong = found.query("issue == 'wrong_label'").set_index("path")
    assert wrong["score"].is_monotonic_decreasing and wrong.at["'=blue/stray.png", "detail"] == "red"
    summary, page = capsys.readouterr().out, Path("found/index.html").read_text()
    assert "9 finding(s) among 155" in summary and "majority" not in summary and page.count("<article") == 9
    assert all(f"<h2>{line.strip()}</h2>" in page for line in summary.splitlines() if line.startswith("  "))
    assert list(package.audit("images", **program.filter)["issue"]) == list(found["issue"])


def test_guard_fit_names_the_worst_doubtful_labels(spoilt, flags, monkeypatch):
    said = []
    monkeypatch.setattr("dfc.prepare.checks.doubtful.log.warning", said.append)
    dfc("guard", "fit", "images", "--out=guard", *flags)
    assert "=blue/stray.png looks like red, not =blue" in "\n".join(said)


def test_related_images_that_are_no_copies_are_counted_and_not_listed(program):
    random = np.random.default_rng(0)
    for part in range(45):
        pixels = np.full((32, 32, 3), 30.0)
        pixels[..., part % 3] = 170
        pixels += random.uniform(0, 60, (4, 4, 3)).repeat(8, axis=0).repeat(8, axis=1)
        for view in range(4):  # the same part, with other fine detail
            noisy = (pixels + random.normal(0, 6, pixels.shape)).clip(0, 255).astype(np.uint8)
            save(Path(f"images/class{part % 3}/{part}_{view}.png"), noisy)
    found = package.audit("images", **program.filter)
    assert found.empty and re.search("The images show 4[0-5] scenes", found.attrs["summary"])
    assert "scenes" not in package.audit("images", group_near_duplicates=False, **program.filter).attrs["summary"]


def test_an_image_is_judged_on_its_own_features_and_without_its_scene():
    generator, labels = torch.Generator().manual_seed(0), torch.arange(120) % 3
    features = torch.randn(120, 32, generator=generator) + 3 * torch.randn(3, 32, generator=generator)[labels]
    scenes = torch.arange(120) // 2 * 2  # each links two classes, as a generous scene may
    features[91], labels[90:92] = features[90], 1  # copies of a class 0 image, which must not vouch for each other
    assert sorted(find_suspects(features, features, labels, scenes).mislabelled.tolist()) == [90, 91]


def test_a_wrong_label_inside_a_burst_is_found_in_classes_of_few_scenes():
    generator, scenes = torch.Generator().manual_seed(0), torch.arange(240) // 10
    features = torch.randn(24, 32, generator=generator)[scenes] + 0.3 * torch.randn(240, 32, generator=generator)
    labels = scenes // 3
    labels[[0, 55, 139]] = torch.tensor([4, 6, 0])
    assert sorted(find_suspects(features, features, labels, scenes).mislabelled.tolist()) == [0, 55, 139]


def test_a_flat_folder_with_many_foreign_images_casts_doubt_on_the_majority(program):
    flat = write_noise(write_classes("flat", classes=1, each=50) / "class0/junk", 8).parent
    for file in (flat / "junk").iterdir():
        file.rename(flat / f"junk{file.name}")
    found = package.audit(flat, "found", **program.filter)
    assert set(found["path"]) == {file.name for file in flat.glob("junk*.png")}
    assert "the majority is suspect" in found.attrs["summary"]
    assert "the majority is suspect" in Path("found/index.html").read_text()


def test_clean_flat_tiny_and_array_sets(program, shared):
    assert len(package.audit(shared / "shapes", "found", **program.filter)) <= 3
    save(write_classes("flat", classes=1, each=40) / "class0/dead.png", BLACK)
    assert package.audit("flat/class0", **program.filter)[["path", "issue"]].values.tolist() == [["dead.png", "blank"]]
    assert "at least 20" in package.audit(write_classes("one", 1, 1), "found", **program.filter).attrs["summary"]
    random, labels = np.random.default_rng(0), np.arange(120) % 2
    images = np.stack([picture(label, random) for label in labels])
    labels[0] = 1
    np.savez("set.npz", train_images=images, train_labels=labels[:, None])
    assert list(package.audit("set.npz", "found", **program.filter)["detail"]) == ["0"]


def test_the_page_of_a_table_of_absolute_paths_reveals_none(spoilt, program, tmp_path):
    files = [*(tmp_path / "images").rglob("*.*"), tmp_path / "elsewhere/red/lost.png"]
    pd.DataFrame({"path": files, "label": [file.parent.name for file in files]}).to_csv("all.csv", index=False)
    package.audit(tmp_path / "all.csv", "found", **program.filter)
    page = Path("found/index.html").read_text()
    assert tmp_path.name not in page and "a copy of green/001.png" in page and "lost.png" in page


@pytest.mark.parametrize("file", ["paper/index.html", "paper/audit.csv", "paper"])
def test_a_users_file_is_not_replaced(refused, shared, flags, file):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text("mine")
    assert Path(file).name in refused("data", "audit", shared / "shapes", "--out=paper", *flags)
    assert Path(file).read_text() == "mine"
