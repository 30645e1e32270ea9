import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from dfc.data import cache
from dfc.data.pixels.preprocessing import Preprocessing
from dfc.data.pixels.store import StoredPixels, open_pixels
from dfc.data.readers.user_data import read_user_data
from dfc.errors import DfcError
from dfc.features import indexed
from dfc.features.encoder import DomainEncoder
from dfc.features.sets import ImageSet
from tests.support import write_classes


@pytest.fixture
def encode(shared):
    shutil.copy(shared / "filter.safetensors", "weights.safetensors")
    write_classes("images", suffix="bmp")  # files of equal length

    def run(size=32):
        encoder = DomainEncoder.pretrained("test_vit", size, "weights.safetensors")
        members = ImageSet.of("", read_user_data("images").images)
        return indexed.encode(encoder, members, torch.device("cpu"))["domain"], encoder.images_forwarded

    return run


def test_only_a_changed_image_is_computed_again(encode):
    first, _ = encode()
    changed = Path("images/class0/000.bmp")
    times = changed.stat()
    changed.write_bytes(changed.read_bytes()[:-600] + bytes(600))
    os.utime(changed, ns=(times.st_atime_ns, times.st_mtime_ns))
    Path("images/class2/011.bmp").rename("images/class2/renamed.bmp")
    second, computed = encode()
    assert computed == 1 and torch.equal(first[1:], second[1:]) and not torch.equal(first[0], second[0])


def test_a_changed_image_is_noticed_behind_an_absolute_path():
    files = sorted(write_classes("images").absolute().rglob("*.png"))
    Path("labels.csv").write_text("file,label\n" + "".join(f"{file},{file.parent.name}\n" for file in files))
    before = read_user_data("labels.csv").images.digests
    write_classes("images", classes=1, each=1, seed=1)
    assert (read_user_data("labels.csv").images.digests != before).sum() == 1


def test_other_weights_or_another_size_miss_the_cache(encode):
    encode()
    assert [encode()[1], encode(48)[1]] == [0, 36]
    save_file({name: 2 * value for name, value in load_file("weights.safetensors").items()}, "weights.safetensors")
    assert encode()[1] == 36


def test_concurrent_writers_and_damaged_shards(encode):
    with ThreadPoolExecutor(3) as pool:
        results = [features for features, _ in pool.map(encode, [32] * 3)]
    for shard in Path("cache").rglob("*.safetensors"):
        shard.write_bytes(shard.read_bytes()[:-9])
    again, computed = encode()
    assert computed == 36 and all(torch.allclose(again, features, atol=1e-6) for features in results)


def test_any_changed_byte_of_a_shard_is_noticed(encode):
    clean, _ = encode()
    for share in (0.02, 0.1, 0.5, 0.999):
        (shard,) = Path("cache").rglob("*.safetensors")
        content = bytearray(shard.read_bytes())
        content[int(share * len(content))] ^= 1
        shard.write_bytes(content)
        again, computed = encode()
        assert computed == 36 and torch.equal(again, clean)


def test_the_store_equals_streaming_and_mends_itself():
    images, view, everything = read_user_data(write_classes("images")).images, Preprocessing(20), np.arange(36)
    streamed, stored = open_pixels(images, view, 1e-6), open_pixels(images, view, 1)
    assert isinstance(stored, StoredPixels) and not isinstance(streamed, StoredPixels)
    stored.file.write_bytes(b"cut short")
    assert torch.equal(open_pixels(images, view, 1)[everything], streamed[everything])


def store(folder, size=20):
    return open_pixels(read_user_data(folder).images, Preprocessing(size), 1)


@pytest.fixture
def folders(monkeypatch):
    """Three, with room in the cache for the stores of two."""
    monkeypatch.setenv("DFC_CACHE_GB", str(2.6 * 36 * 1204 / 1e9))
    return [write_classes(name, seed=seed) for seed, name in enumerate("abc")]


def test_the_least_recently_used_store_is_evicted_and_the_users_files_are_not(folders):
    first, second = (store(folder).file for folder in folders[:2])
    mine = [Path("cache/pixels-2/notes.u8"), Path("cache/mine", first.name)]
    for file in mine:
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(bytes(10**6))
        os.utime(file, (0, 0))
    store(folders[0])
    third = store(folders[2]).file
    assert [file.exists() for file in (first, second, third, *mine)] == [True, False, True, True, True]


def test_a_store_in_use_is_spared_however_old(folders):
    in_use, idle = store(folders[0]), store(folders[1]).file
    os.utime(in_use.file, (0, 0))
    store(folders[2])
    assert in_use.file.exists() and not idle.exists()


def test_without_flock_a_store_is_spared_for_a_week(folders, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "no flock")

    monkeypatch.setattr(cache, "fcntl", SimpleNamespace(flock=unsupported, LOCK_SH=0, LOCK_EX=0, LOCK_NB=0))
    files = [store(folder).file for folder in folders]
    os.utime(files[1], (0, 0))
    cache.make_room(0)
    assert [file.exists() for file in files] == [True, False, True]


def test_a_growing_folder_keeps_three_stores_and_a_moved_one_shares_its_store():
    other_size = store(write_classes("images"), size=8).file
    for each in range(13, 19):
        latest = store(write_classes("images", each=each)).file
    assert len(list(Path("cache").rglob("*.u8"))) == 3 + 1 and other_size.exists()
    assert store(Path("images").rename("moved")).file == latest


def test_features_are_evicted_by_their_last_use_and_computed_again(encode, monkeypatch):
    first, _ = encode()
    (shard,) = Path("cache").rglob("*.safetensors")
    monkeypatch.setenv("DFC_CACHE_GB", str(2.5 * shard.stat().st_size / 1e9))
    assert [encode(size)[1] for size in (48, 32, 64, 32, 48)] == [36, 0, 36, 0, 36]
    monkeypatch.setenv("DFC_CACHE_GB", "0")
    encode(64)
    again, computed = encode()
    assert computed == 36 and torch.equal(again, first)


def test_a_dataset_beyond_the_limit_is_streamed_and_a_bad_limit_is_refused(folders, monkeypatch):
    assert not isinstance(store(folders[0], size=64), StoredPixels)
    for limit in ("50GB", "-1", "nan"):
        monkeypatch.setenv("DFC_CACHE_GB", limit)
        with pytest.raises(DfcError, match="DFC_CACHE_GB must be a number"):
            store(folders[0])
