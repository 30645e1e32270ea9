import pytest

from tests.studies import write_run


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def add_run(runs):
    return lambda *args, **options: write_run(runs, *args, **options)
