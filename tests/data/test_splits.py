import hashlib
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from dfc.data.collection import Collection
from dfc.data.images import ArrayImages, texts
from dfc.data.readers.folders import read_domain_folders
from dfc.data.splits.domainbed import split_domains
from dfc.data.splits.stratified import SHARES, choose_held_out, split_collection, split_scenes
from tests.support import write_classes


def made_up(contents, labels):
    pixels = np.asarray(contents, np.uint32).view(np.uint8).reshape(-1, 2, 2)
    return Collection(ArrayImages.of(pixels), texts([f"c{label}" for label in labels]))


@pytest.mark.parametrize("seed", range(10))
def test_splits_are_stratified_and_follow_the_seed(seed):
    labels = np.repeat(range(6), np.random.default_rng(seed).integers(10, 150, 6))
    collection = made_up(range(len(labels)), labels)
    held_out = choose_held_out(collection.classes, seed, 1 / 3)
    splits = split_collection(collection, seed, held_out)
    assert len(held_out) == 2
    for name in collection.classes:
        counts = Counter(splits.parts[collection.labels == name])
        if name in held_out:
            assert set(counts) == {"adjacent", "adjacent_val"}
        else:
            assert all(abs(counts[part] - share * counts.total()) < 1.5 for part, share in SHARES.items())
    assert (split_collection(collection, seed, held_out).parts == splits.parts).all()
    assert (split_collection(collection, seed + 1, held_out).parts != splits.parts).any()


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_copies_and_groups_never_straddle_parts(seed, given):
    random = np.random.default_rng(seed)
    contents, groups = random.integers(0, 2500, 400), random.integers(0, 250, 400)
    collection = replace(made_up(contents, random.integers(0, 4, 400)), groups=texts(list(map(str, groups))))
    if given:
        collection = replace(collection, given_splits=texts(random.choice(["train", "test"], 400, p=[0.9, 0.1])))
    parts = split_collection(collection, seed, ["c3"]).parts
    side = {"adjacent": "test", "adjacent_val": "val"}
    for keys in (contents, groups):
        used = {(key, side.get(part, part)) for key, part in zip(keys, parts, strict=True) if part != "unused"}
        assert len(used) == len(dict(used))
    assert set(SHARES) <= set(parts)


def test_a_seed_gives_these_splits_in_every_release():
    collection = made_up(range(20), [0] * 10 + [1] * 10)
    assert (
        "".join(part[:2] for part in split_collection(collection, 3).parts)
        == "trtrtrtrcatetrvatrtrtrtrvatetrtrtrtrtrca"
    )
    assert choose_held_out(list("abcdefghij"), 3, 1 / 3) == ["b", "e", "f"]


@pytest.mark.parametrize("seed", [0, 2])
def test_domainbed_splits_survive_an_unreadable_file_and_a_missing_class(seed, tmp_path):
    write_classes(tmp_path / "d/a", classes=3, each=9)
    write_classes(tmp_path / "d/b", names=["class0", "class2"], each=11, seed=1)
    (tmp_path / "d/a/class0/004.png").write_bytes(b"")
    collection = read_domain_folders(tmp_path / "d")
    splits = split_domains(collection, seed, target="b")
    part_of = dict(zip(collection.images.names, splits.parts, strict=True))
    for number, (domain, inside, out) in enumerate([("a", "train", "val"), ("b", "test", "unused")]):
        files = sorted(path.relative_to(tmp_path / "d").as_posix() for path in tmp_path.glob(f"d/{domain}/*/*"))
        cut = int(0.2 * len(files))
        np.random.RandomState(int(hashlib.md5(str((seed, number)).encode()).hexdigest(), 16) % 2**31).shuffle(files)
        assert {part_of.get(file, out) for file in files[:cut]} == {out}
        assert {part_of.get(file, inside) for file in files[cut:]} == {inside}
    assert set(splits.labels[collection.domains == "b"]) == {0, 2}


def test_large_scenes_are_as_likely_to_calibrate_as_single_images():
    groups = texts([f"burst{number // 5}" for number in range(100)] + [""] * 200)
    images = ArrayImages.of(np.arange(300, dtype=np.int32).reshape(-1, 1, 1))
    collection, shares = Collection(images, texts(["a", "b"] * 150), groups=groups), {"train": 0.8, "calibration": 0.2}
    parts = np.stack([split_scenes(collection, seed, shares).parts for seed in range(40)])
    assert (parts[:, :100].reshape(40, 20, 5) == parts[:, :100:5, None]).all()
    calibrates = parts == "calibration"
    assert [calibrates[:, :100].mean(), calibrates[:, 100:].mean()] == pytest.approx([0.2, 0.2], abs=0.04)
