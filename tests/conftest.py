import gc
import os
import shutil
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import lightning  # noqa: F401 - its log handler must not bind to one test's captured stream
import pytest
import timm
import torch
from safetensors.torch import save_file

from dfc.data.cache import keep_latest
from tests.fake_cuda import fake_cuda
from tests.support import Program, write_classes, write_noise
from tests.wandb_server import logged_in

# These test how images are decoded and encoded, so they start from an empty cache.
WITH_OWN_CACHE = {"cli", "data", "datamodules", "features", "networks", "released"}
WITH_OWN_CACHE |= {"test_check", "test_cost", "test_pixel_mapping", "test_precision", "test_speeds"}


def pytest_addoption(parser):
    parser.addoption("--slurm", action="store_true", help="run the tests that submit jobs to a real SLURM cluster")


def pytest_configure():
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slurm") and not config.getoption("--slurm"):
            item.add_marker(pytest.mark.skip("`make test-slurm` submits these to a cluster"))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.slow)
            if item.get_closest_marker("hardware"):
                item.add_marker(pytest.mark.skip("no CUDA device, and a faked one will not do"))


def pytest_collection_finish():
    # Otherwise every full collection walks the millions of objects that the libraries made on import.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _device(request):
    is_faked = request.node.get_closest_marker("gpu") and not torch.cuda.is_available()
    with fake_cuda() if is_faked else nullcontext():
        yield


def isolate(patch, folder):
    patch.chdir(folder)
    patch.setenv("DFC_DATA", str(folder / "data"))
    patch.setenv("DFC_CACHE", str(folder / "cache"))
    patch.setenv("DFC_OFFLINE", "1")
    patch.setenv("WANDB_MODE", "offline")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    before = dict(os.environ)  # Lightning leaves its seed there
    isolate(monkeypatch, tmp_path)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(autouse=True)
def _shared_cache(request, tmp_path, tmp_path_factory):
    """Most quick tests share their decoded pixels and frozen features, as a user's runs do."""
    is_listed = WITH_OWN_CACHE & {request.path.parent.name, request.path.stem}
    if is_listed or "passes" in request.fixturenames or request.node.get_closest_marker("slow"):
        return
    cache = tmp_path_factory.getbasetemp() / "shared_cache"
    cache.mkdir(exist_ok=True)
    keep_latest(cache.rglob("*"), 60)  # it is kept small, since every write lists all of it
    for lock in cache.rglob("*.lock"):
        lock.unlink()
    (tmp_path / "cache").symlink_to(cache)


@pytest.fixture(scope="session")
def shared(tmp_path_factory) -> Path:
    """Read-only images: five classes, four domains, two out-of-domain folders, and a tiny filter's weights."""
    root = tmp_path_factory.mktemp("shared")
    write_classes(root / "shapes", classes=5, each=61)
    for number, domain in enumerate(("day", "dusk", "fog", "night")):
        write_classes(root / "domains" / domain, classes=4, each=15, seed=number + 1, tint=30 * number)
    write_noise(root / "noise", 37, seed=0)
    write_noise(root / "tuning", 23, seed=1)
    torch.manual_seed(0)
    save_file(timm.create_model("test_vit", num_classes=0).state_dict(), root / "filter.safetensors")
    return root


@pytest.fixture(scope="session")
def program(shared) -> Program:
    return Program(shared)


@pytest.fixture(scope="session")
def finished_run(program, tmp_path_factory) -> Path:
    """Read-only: three epochs of cross-entropy with one class held out."""
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch, tmp_path_factory.mktemp("finished"))
        return program.fit("--trainer.max_epochs=3", "--ood.every_n_epochs=1", "--ood.percentiles=[98, 99.9]")


@pytest.fixture
def refused(capsys):
    """Runs a command that must fail with a message, and returns the message."""
    from dfc.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == 1
        errors = capsys.readouterr().err
        assert "Error: " in errors and "Traceback" not in errors
        return errors

    return run


@pytest.fixture
def wandb_server(monkeypatch, tmp_path):
    with logged_in(monkeypatch, tmp_path) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    from tests.browser import chromium

    with chromium() as opened:
        yield opened


@pytest.fixture
def passes(monkeypatch):
    """Counts the images that each backbone is given, by its name."""
    from dfc.networks.backbone import Backbone

    seen, normalise = Counter(), Backbone.normalise  # every pass starts there

    def counting(network, images):
        seen[network.name] += len(images)
        return normalise(network, images)

    monkeypatch.setattr(Backbone, "normalise", counting)
    return seen


@pytest.fixture
def strict_guards(monkeypatch):
    """A run's guard then tolerates no change, so that its scores are those of `layered_fused`."""
    monkeypatch.setattr("dfc.guard.from_run.TOLERANCES", ())


@pytest.fixture
def run(finished_run):
    """A copy of the finished run, to change."""
    return Path(shutil.copytree(finished_run, "runs/copy")).absolute()


@pytest.fixture
def importable(monkeypatch):
    """Lets child processes import tests.runs.plugins."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=":")
