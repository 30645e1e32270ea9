import io
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dfc.data.collection import Collection
from dfc.data.images import ArrayImages, texts
from dfc.data.pixels.preprocessing import shows_whole
from dfc.data.sources.demo import read_sample
from dfc.data.splits import near_duplicates
from dfc.data.splits.near_duplicates import THUMBNAIL, near_duplicate_groups
from dfc.data.splits.scenes import group_near_duplicates, scene_numbers
from dfc.data.splits.stratified import split_collection
from tests.support import dfc, picture, save


@pytest.fixture
def random():
    return np.random.default_rng(0)


def noisy(pixels, random, spread=2):
    return (pixels + random.normal(0, spread, pixels.shape)).clip(0, 255).astype(np.uint8)


def landscape(random, width=192):
    coarse = Image.fromarray(random.integers(60, 190, (12, width // 16, 3), dtype=np.uint8))
    return np.asarray(coarse.resize((width, 192), Image.Resampling.BICUBIC))


def groups_of(images):
    return near_duplicate_groups(np.stack([THUMBNAIL(Image.fromarray(image)) for image in images])).tolist()


def collection_of(images):
    return Collection(ArrayImages.of(np.stack(images)), texts(["a"] * len(images)))


def bursts(random, scenes, frames):
    return [noisy(scene, random) for scene in [picture(0, random) for _ in range(scenes)] for _ in range(frames)]


def test_noise_encoding_size_and_a_small_shift_leave_one_scene(random):
    scene, encoded = landscape(random), io.BytesIO()
    Image.fromarray(scene).save(encoded, "JPEG", quality=60)
    copies = [noisy(scene, random, 5), np.asarray(Image.open(encoded)), scene[::2, ::2], scene[2:, 2:]]
    assert groups_of([landscape(random), scene, *copies, scene[:, ::-1]]) == [0, 1, 1, 1, 1, 1, 6]


def test_images_that_only_look_alike_are_left_alone(random):
    squares = collection_of([picture(0, random) for _ in range(300)])
    calm_seas = collection_of([noisy(np.full((32, 32, 3), 60), random, 1) for _ in range(100)])
    blanks = collection_of([np.full((32, 32, 3), shade, np.uint8) for shade in range(20)])
    copies = collection_of([picture(0, random)] * 3)
    for collection in (squares, calm_seas, blanks, copies, read_sample()):
        assert group_near_duplicates(collection) is collection


def test_objects_before_one_background_are_different_scenes(random):
    images = np.stack([landscape(random)] * 6)
    for number, image in enumerate(images):
        image[80:104, 30 * number : 30 * number + 24] = 255
    assert groups_of(images) == list(range(6))


def test_bursts_join_the_given_groups_and_stay_in_one_part(random, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("dfc"), "propagate", True)
    given = texts(["p", "", "", "p"] + [""] * 56 + ["q"])
    collection = replace(collection_of([*bursts(random, 20, 3), picture(1, random)]), groups=given)
    with caplog.at_level(logging.INFO, "dfc"):
        grouped = group_near_duplicates(collection)
    assert scene_numbers(grouped).tolist() == [0] * 6 + [n // 3 * 3 for n in range(6, 61)]
    assert grouped.groups[-1] == "q" and collection.groups[1] == ""
    assert len(set(zip(scene_numbers(grouped), split_collection(grouped, 0).parts, strict=True))) == 20
    assert "such as 6 and 7" in caplog.text and "61 images count as 20 scenes, the largest of 6" in caplog.text


def test_a_long_still_is_one_scene_but_a_long_drift_is_cut(random):
    assert set(groups_of(bursts(random, 1, 120))) == {0}
    panorama = landscape(random, 512)
    pan = [panorama[:, 2 * step : 2 * step + 192] for step in range(150)]
    assert set(groups_of(pan[:40])) == {0}
    assert 20 < np.bincount(groups_of(pan)).max() <= 50


def test_the_search_in_blocks_finds_the_bursts(random, monkeypatch):
    monkeypatch.setattr(near_duplicates, "_ALL_PAIRS", 64)
    monkeypatch.setattr(near_duplicates, "_BLOCK", 64)
    assert groups_of(bursts(random, 200, 2)) == [number // 2 * 2 for number in range(400)]


def test_check_counts_scenes_and_tells_of_the_crop(random, capsys):
    for number, frame in enumerate(bursts(random, 40, 3)):
        save(Path(f"x/c{number // 60}/{number}.png"), frame.repeat(2, axis=1))
    dfc("data", "check", "x")
    report = capsys.readouterr().out
    assert "40 scenes" in report and "shown whole" in report
    dfc("data", "check", "x", "--no-whole-images", "--no-group-near-duplicates")
    report = capsys.readouterr().out
    assert "40 scenes" not in report and "hides up to 50%" in report


def test_whole_images_are_shown_if_asked_or_if_any_is_not_square():
    square, mixed = np.array([[8, 8], [9, 9]]), np.array([[8, 8], [9, 8]])
    assert [shows_whole(square, None), shows_whole(mixed, None)] == [False, True]
    assert [shows_whole(square, True), shows_whole(mixed, False)] == [True, False]
