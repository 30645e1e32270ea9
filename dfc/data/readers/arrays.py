"""Datasets published as arrays: MedMNIST, MNIST's idx files, CIFAR's binary batches and SVHN."""

import gzip
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from dfc.data.collection import Collection
from dfc.data.images import ArrayImages, texts
from dfc.data.pixels.decoding import UnreadableImage, to_rgb
from dfc.errors import DfcError


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except UnreadableImage as error:
        raise DfcError(f"{path}: {error}.") from error
    except (OSError, ValueError, KeyError, EOFError, IndexError, zipfile.BadZipFile, zlib.error) as error:
        raise DfcError(f"{path} is damaged or in another format ({error}). Replace it.") from error


def read_medmnist(path: Path, splits: Sequence[str] = ("train", "val", "test")) -> Collection:
    """Images are numbered through the splits in the order given."""
    with _parsing(path), np.load(path) as archive:
        present = [split for split in splits if f"{split}_images" in archive and f"{split}_labels" in archive]
        if "train" not in present:
            raise DfcError(f"{path} lacks MedMNIST's `train_images` and `train_labels`; it has {archive.files}.")
        labels = [archive[f"{split}_labels"] for split in present]
        if any(part.size != len(part) for part in labels):
            raise DfcError(f"{path} is multi-label (labels of shape {labels[0].shape}). Keep one label per image.")
        parts = [archive[f"{split}_images"] for split in present]
        if [len(part) for part in parts] != [len(part) for part in labels]:
            raise DfcError(f"{path} does not hold one label for each image.")
        images = np.concatenate(parts)
        for extreme in (images.min(axis=0), images.max(axis=0)):
            to_rgb(extreme)  # refuses a bad shape or range now, rather than in training
    return Collection(
        ArrayImages.of(images),
        labels=texts([str(label) for part in labels for label in part.ravel()]),
        given_splits=np.repeat(texts(present), [len(part) for part in labels]),
    )


def read_npz_images(path: Path, key: str) -> np.ndarray:
    with _parsing(path), np.load(path) as archive:
        return archive[key]


def read_idx(path: Path) -> np.ndarray:
    with _parsing(path):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        # Four magic bytes, the last being the rank; one big-endian size per axis; then the values.
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def read_cifar(path: Path, label_bytes: int) -> np.ndarray:
    with _parsing(path):
        records = np.fromfile(path, np.uint8).reshape(-1, label_bytes + 3 * 32 * 32)
        return records[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)


def read_svhn(path: Path) -> np.ndarray:
    from scipy.io import loadmat

    with _parsing(path):
        return np.moveaxis(loadmat(path)["X"], 3, 0)
