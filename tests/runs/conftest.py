from pathlib import Path

import pytest


@pytest.fixture
def importable(monkeypatch):
    """Lets child processes import tests.runs.plugins."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")
