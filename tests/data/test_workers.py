"""Decoding in worker processes."""

import multiprocessing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dfc.data.pixels import ahead
from dfc.data.pixels.preprocessing import Preprocessing
from dfc.data.pixels.store import Pixels
from dfc.data.readers.user_data import read_user_data
from dfc.datamodules import FolderDataModule
from tests.support import write_classes

BATCHES = np.split(np.arange(36), 9)


@pytest.fixture
def pixels():
    return Pixels(read_user_data(write_classes("images")).images, Preprocessing(20))


@pytest.fixture(params=["seen beforehand", "met in allocating"])
def no_shared_memory(request, monkeypatch):
    """Forked workers inherit it. A lost batch is a failure after a minute, rather than a wait for ever."""

    def full(*_):
        raise RuntimeError("unable to allocate shared memory(shm) for file: No space left on device (28)")

    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", full)
    monkeypatch.setattr(torch.UntypedStorage, "_share_filename_cpu_", full)
    patience = property(lambda loader: 60 if loader.num_workers else 0, lambda *_: None)
    monkeypatch.setattr(torch.utils.data.DataLoader, "timeout", patience, raising=False)
    if request.param == "seen beforehand":
        monkeypatch.setattr(ahead, "SHARED_MEMORY", Path())
        monkeypatch.setattr(ahead.shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))


@pytest.mark.slow
def test_features_get_every_batch_without_shared_memory(pixels, no_shared_memory):
    loaded = list(ahead.read_ahead(pixels, BATCHES, torch.device("cuda")))
    assert torch.equal(torch.cat(loaded), pixels[np.arange(36)])


@pytest.mark.slow
def test_training_gets_every_batch_without_shared_memory(shared, no_shared_memory):
    def batches(workers):
        data = FolderDataModule(path=str(shared / "shapes"), image_size=20, batch_size=64, num_workers=workers)
        return [vars(batch) for batch in data.train_dataloader()]

    torch.testing.assert_close(batches(workers=1), batches(workers=0), atol=0, rtol=0)


def test_no_process_is_started_when_none_is_wanted(pixels):
    before = set(multiprocessing.active_children())
    with ahead.decoding_workers(0):
        for rows, images in zip(BATCHES, ahead.read_ahead(pixels, BATCHES, torch.device("cuda")), strict=True):
            assert set(multiprocessing.active_children()) <= before and torch.equal(images, pixels[rows])
