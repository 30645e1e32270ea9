"""Guards of format version 2 and an export, as store_version2.py wrote them, opened by today's code."""

import json
import shutil
from pathlib import Path

import pytest

from dfc import ExportedGuard, Guard
from tests.released import networks  # noqa: F401 - registers the models
from tests.released import store_version2 as store
from tests.support import SCORE_TOLERANCE

STORED = Path(__file__).with_name("version2")


@pytest.fixture(autouse=True)
def _released(_isolated, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)


def assert_verdicts_as_released(name, guard):
    # Integer kernels round differently on other processors.
    tolerance = 0.05 if name == "int8" else SCORE_TOLERANCE
    released = json.loads((STORED / "verdicts.json").read_text())[name]
    for now, then in zip(store.verdicts(name, guard), released, strict=True):
        assert now[:2] == then[:2] and now[2] == pytest.approx(then[2], rel=tolerance, abs=tolerance)
        assert now[3] == pytest.approx(then[3], abs=0.1 if name == "int8" else 1e-9)


@pytest.mark.parametrize("name", store.GUARDS)
def test_a_version_2_guard_keeps_its_verdicts_also_after_saving(name):
    guard = Guard.load(name, device="cpu")
    assert_verdicts_as_released(name, guard)
    guard.save("again")
    assert_verdicts_as_released(name, Guard.load("again", device="cpu"))


def test_a_released_export_keeps_its_verdicts():
    assert_verdicts_as_released("onnx", ExportedGuard("guard.onnx"))
