"""Guards of format version 3 and an export of version 2, as store_version3.py wrote them, opened by today's code."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from dfc import ExportedGuard, Guard
from tests.released import networks  # noqa: F401 - registers the models
from tests.released import store_version3 as store
from tests.support import alarms, approx_scores

STORED = Path(__file__).with_name("version3")


@pytest.fixture(autouse=True)
def _released(_isolated, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)


def assert_verdicts_as_released(name, guard):
    released = json.loads((STORED / "verdicts.json").read_text())[name]
    for now, then in zip(store.verdicts(name, guard), released, strict=True):
        assert now[:3] == then[:3] and now[3] == approx_scores(then[3])
        assert now[4] == pytest.approx(then[4], abs=1 / 36)  # one rank, for a score that all but ties with another


@pytest.mark.parametrize("name", store.GUARDS)
def test_a_version_3_guard_keeps_its_verdicts_also_after_saving(name):
    guard = Guard.load(name, device="cpu")
    assert_verdicts_as_released(name, guard)
    guard.save("again")
    assert_verdicts_as_released(name, Guard.load("again", device="cpu"))


def test_a_version_2_export_keeps_its_verdicts():
    assert_verdicts_as_released("onnx", ExportedGuard("guard.onnx"))


@pytest.mark.slow
def test_a_version_3_guard_keeps_its_verdicts_in_a_new_export():
    Guard.load("small_class").export("again.onnx")
    assert_verdicts_as_released("onnx", ExportedGuard("again.onnx"))


@pytest.mark.parametrize("name", ["small_class", "tuned"])
def test_a_version_3_guard_can_be_taught_and_calibrated(name):
    labels = np.arange(200) % 4
    taught = Guard.load(name).update(store.write_images("new", store.pictures([3] * 25, seed=1), [3] * 25))
    for guard in (taught, taught.calibrate(list(store.pictures(labels, seed=2)))):
        assert alarms(guard, list(store.pictures(labels, seed=3))) < 0.15
        assert alarms(guard, list(255 - store.pictures(labels, seed=4))) > 0.95
