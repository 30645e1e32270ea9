import os
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _one_cache(_isolated, tmp_path_factory, monkeypatch, worker_id):
    """DINOv2's features are the slow part, so these tests share them."""
    own = tmp_path_factory.getbasetemp()
    monkeypatch.setenv("DFC_CACHE", str((own if worker_id == "master" else own.parent) / "real-cache"))


@pytest.fixture
def real(monkeypatch):
    """A folder of the real data root, or a skip."""

    def find(name):
        root = Path(os.environ.get("DFC_REAL_DATA", "unset"))
        if not (root / name).exists():
            pytest.skip(f"DFC_REAL_DATA has no {name}")
        monkeypatch.setenv("DFC_DATA", str(root))
        return root / name

    return find
