import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from dfc.common.locations import cache_folder
from dfc.data.pixels.preprocessing import Preprocessing
from dfc.data.pixels.store import Pixels, StoredPixels
from dfc.data.readers.user_data import read_user_data
from dfc.errors import DfcError
from tests.support import write_classes

RECORD = 3 * 8 * 8 + 4


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:1000] + b"\xff\x00\xff\x00" + content[1004:],
        lambda content: bytes(len(content)),
        lambda content: content[RECORD:] + content[:RECORD],
    ],
)
def test_damaged_pixels_are_decoded_again(damage):
    images, view, order = read_user_data(write_classes("images")).images, Preprocessing(8), np.arange(36)[::-1]
    file = StoredPixels(images, view).file
    whole = file.read_bytes()
    file.write_bytes(damage(whole))
    in_worker = pickle.loads(pickle.dumps(StoredPixels(images, view)))
    assert torch.equal(in_worker[order], Pixels(images, view)[order])
    assert in_worker[order].is_contiguous() and file.read_bytes() == whole


def test_a_damaged_index_that_still_parses_is_rebuilt():
    before = read_user_data(write_classes("images")).images
    (index,) = Path("cache").rglob("*.index")
    index.write_text(index.read_text().replace(before.digests[0], before.digests[1]).replace("32, 32", "32, 92"))
    after = read_user_data("images").images
    assert after.fingerprint == before.fingerprint and (after.sizes == 32).all()


def test_an_unwritable_cache_names_its_variable(monkeypatch):
    write_classes("images")
    read_user_data("images")
    (index,) = Path("cache").rglob("*.index")
    index.unlink()
    index.mkdir()
    with pytest.raises(DfcError, match="DFC_CACHE"):
        read_user_data("images")
    Path("file").touch()
    monkeypatch.setenv("DFC_CACHE", "file")
    with pytest.raises(DfcError, match="DFC_CACHE"):
        cache_folder("features")
