"""Models that were stored before tags were followed go on ignoring them, and new ones follow them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from dfc import ExportedGuard, Guard
from dfc.data.pixels.decoding import read_image
from tests.data.files import geotiff, with_adobe_profile
from tests.released import networks  # noqa: F401 - registers the models
from tests.released import store_version3 as store
from tests.support import alarms, approx_scores, record

LABELS = np.arange(120) % 3
PICTURES = store.pictures(LABELS, seed=1)


@pytest.fixture(autouse=True)
def _released(_isolated, tmp_path):
    for version in ("version1", "version3"):
        shutil.copytree(Path(__file__).with_name(version), tmp_path / version)


def tagged_folder():
    for number, (pixels, label) in enumerate(zip(PICTURES, LABELS, strict=True)):
        with_adobe_profile(pixels, f"tagged/c{label}/{number}.png")
    return "tagged"


@pytest.mark.parametrize("name", ["version1/guard", "version1/runs/finished", "version3/plain", "version3/guard.onnx"])
def test_a_stored_guard_ignores_a_colour_profile_also_after_saving(name):
    path, guards = with_adobe_profile(PICTURES[0], "a.png"), []
    if name.endswith(".onnx"):
        guards.append(ExportedGuard(name))
    else:
        Guard.load(name).save("again")
        guards += [Guard.load(name), Guard.load("again")]
    for guard in guards:
        assert guard(path).score == guard(PICTURES[0]).score != guard(read_image(path)).score


def test_a_stored_mapping_ignores_a_scale():
    guard, values = Guard.load("version3/deep"), store.deepened(PICTURES[0])
    assert guard(geotiff(values, scale=[1e-4], offset=[-0.1])).score == guard(values).score


def test_a_stored_guard_and_a_new_one_each_learn_their_own_reading():
    taught = Guard.load("version3/plain").update(tagged_folder())
    Guard.fit("tagged", **store.FILTER).save("new")
    new, path = Guard.load("new"), Path("tagged/c0/0.png")
    assert new(path).score == approx_scores(new(read_image(path)).score) != new(PICTURES[0]).score
    assert alarms(taught, "tagged") < 0.15 and alarms(new, "tagged") < 0.15


def test_a_stored_run_goes_on_ignoring_tags(program):
    tested = program.test(
        Path("version1/runs/finished"),
        "--data.path=version1/images.npz",
        "--ood.enabled=false",
    )
    assert record(tested)["follows_tags"] is False and record(tested)["pixel_mapping"] is None


def test_a_run_on_tagged_files_is_not_averaged_with_those_that_ignored_the_tags(program, finished_run):
    run = program.fit(f"--data.path={tagged_folder()}", "--data.held_out_classes=[]", "--ood.enabled=false")
    assert record(run)["data_variant"].get("tags") and "tags" not in record(finished_run)["data_variant"]
