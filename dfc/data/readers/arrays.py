"""Datasets published as arrays: MedMNIST, MNIST's idx files, CIFAR's binary batches and SVHN."""

import gzip
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from dfc.data.collection import Collection
from dfc.data.images import ArrayImages, texts
from dfc.data.pixels.raster import UnreadableImage, bands_last
from dfc.errors import DfcError


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except UnreadableImage as error:
        raise DfcError(f"{path}: {error}.") from error
    except DfcError:
        raise
    except Exception as error:  # a false header ends in anything from a syntax error to a lack of memory
        raise DfcError(f"{path} is damaged or in another format ({error}). Replace it.") from error


def read_medmnist(path: Path, splits: Sequence[str] = ("train", "val", "test")) -> Collection:
    """Images are numbered through the splits in the order given."""
    with _parsing(path), zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
        with_images = [split for split in splits if f"{split}_images" in keys]
        present = [split for split in with_images if f"{split}_labels" in keys]
        if "train" not in present:
            raise DfcError(f"{path} lacks MedMNIST's `train_images` and `train_labels`; it has {keys}.")
        labels = [_read_member(archive, f"{split}_labels") for split in present]
        parts = [_read_member(archive, f"{split}_images") for split in present]
        _check_labels(path, labels, parts)
        if len({(part.dtype.kind == "f", part.itemsize == 1) for part in parts if part.size}) > 1:
            raise DfcError(f"{path} mixes pixel types: {[str(part.dtype) for part in parts]}. Use one for all splits.")
        images = np.concatenate(parts)
        bands_last(images[0])  # refuses a bad shape now, not in training
    return Collection(
        ArrayImages.of(images),
        labels=texts([str(label) for part in labels for label in part.ravel()]),
        given_splits=np.repeat(texts(present), [len(part) for part in labels]),
        skipped={f"{split}_images": f"there is no `{split}_labels`" for split in with_images if split not in present},
    )


def _check_labels(path: Path, labels: list[np.ndarray], images: list[np.ndarray]) -> None:
    if any(part.size != len(part) for part in labels):
        raise DfcError(f"{path} is multi-label (labels of shape {labels[0].shape}). Keep one label per image.")
    if [len(part) for part in images] != [len(part) for part in labels]:
        raise DfcError(f"{path} does not hold one label for each image.")
    if any(part.dtype.kind == "f" and np.isnan(part).any() for part in labels):
        raise DfcError(f"{path} has labels that are NaN. Label those images or remove them.")


def read_npz_images(path: Path, key: str) -> np.ndarray:
    """One array of an .npz file."""
    with _parsing(path), zipfile.ZipFile(path) as archive:
        return _read_member(archive, key)


def _read_member(archive: zipfile.ZipFile, key: str) -> np.ndarray:
    """Unlike `np.load`, read to the end: only there is the checksum tested, and too small a shape exposed."""
    with archive.open(key if key in archive.namelist() else f"{key}.npy") as member:
        array = np.lib.format.read_array(member)
        if member.read(1):
            raise ValueError(f"`{key}` holds more than its header says")
    return array


def read_idx(path: Path) -> np.ndarray:
    """One of MNIST's idx files, gzipped or not."""
    with _parsing(path):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        # Four magic bytes, the last being the rank; one big-endian size per axis; then the values.
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def read_cifar(path: Path, label_bytes: int) -> np.ndarray:
    """[N, 32, 32, 3] from a binary batch whose records start with `label_bytes`."""
    with _parsing(path):
        records = np.fromfile(path, np.uint8).reshape(-1, label_bytes + 3 * 32 * 32)
        return records[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)


def read_svhn(path: Path) -> np.ndarray:
    """[N, 32, 32, 3] from SVHN's MATLAB file."""
    from scipy.io import loadmat

    with _parsing(path):
        return np.moveaxis(loadmat(path)["X"], 3, 0)
