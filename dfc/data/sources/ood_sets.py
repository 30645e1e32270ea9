"""The out-of-domain sets. Any folder of images stands in for a set's download."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dfc.common.locations import data_root
from dfc.data.collection import describe_skipped, fixed_sample
from dfc.data.images import ArrayImages, Images
from dfc.data.readers import arrays
from dfc.data.readers.listing import list_images
from dfc.data.readers.scan import scan_files
from dfc.data.sources import demo
from dfc.data.sources.catalogue import Publication, idx_source, medmnist_source
from dfc.data.sources.download import Download, Source
from dfc.errors import DfcError

log = logging.getLogger(__name__)

_TIN_VALIDATION = Path("tiny-imagenet-200/val/images")
_TIN_TUNING_SHARE = 0.1  # 1,000 of the 10,000, as in OpenOOD


@dataclass(frozen=True)
class OODSet(Publication):
    """A published out-of-domain set."""

    read_data_files: Callable[[Sequence[Path]], np.ndarray] | None = None

    @property
    def folder(self) -> Path:
        return data_root() / "ood" / self.name


def _archive(url: str, md5: str | None, *data_files: str, page: str) -> Source:
    return Source([Download(url, md5 and f"md5:{md5}")], data_files=data_files, page=page)


_MNIST_MD5S = [
    *("f68b3c2dcbeaaa9fbdd348bbdeb94873", "d53e105ee54ea40749a09fcbcd1e9432"),
    *("9fb629c4189551a2d022fa330f9573f3", "ec29112dd5afa0611ce80d1b7f02629c"),
]
_CIFAR = "https://www.cs.toronto.edu/~kriz"  # the binary editions, since the Python ones are pickles
_CIFAR_PAGE = f"{_CIFAR}/cifar.html"
_SETS = [
    OODSet(
        "chest",
        medmnist_source("chestmnist.npz", "02c8a6516a18b556561a56cbdd36c4a8"),
        "Yang et al. 2023, MedMNIST v2 (ChestMNIST)",
        lambda files: arrays.read_npz_images(files[0], "test_images"),
        licence="CC BY 4.0",
    ),
    OODSet(
        "cifar10",
        _archive(
            f"{_CIFAR}/cifar-10-binary.tar.gz", "c32a1d4ab5d03f1284b67883e8d87530", "test_batch.bin", page=_CIFAR_PAGE
        ),
        "Krizhevsky 2009, CIFAR-10",
        lambda files: arrays.read_cifar(files[0], label_bytes=1),
    ),
    OODSet(
        "cifar100",
        _archive(f"{_CIFAR}/cifar-100-binary.tar.gz", "03b5dce01913d631647c71ecec9e9cb8", "test.bin", page=_CIFAR_PAGE),
        "Krizhevsky 2009, CIFAR-100",
        lambda files: arrays.read_cifar(files[0], label_bytes=2),
    ),
    OODSet(
        "mnist",
        idx_source("https://ossci-datasets.s3.amazonaws.com/mnist", _MNIST_MD5S, "http://yann.lecun.com/exdb/mnist/"),
        "LeCun et al. 1998, MNIST",
        lambda files: np.concatenate([arrays.read_idx(file) for file in files[::2]]),
    ),
    OODSet(
        "places365",
        _archive(
            "http://data.csail.mit.edu/places/places365/val_256.tar",
            "e27b17d8d44f4af9a78502beb927f808",
            page="http://places2.csail.mit.edu",
        ),
        "Zhou et al. 2017, Places365",
    ),
    OODSet(
        "svhn",
        _archive(
            "http://ufldl.stanford.edu/housenumbers/test_32x32.mat",
            "eb5a983be6a315427106f1b164d9cef3",
            "test_32x32.mat",
            page="http://ufldl.stanford.edu/housenumbers/",
        ),
        "Netzer et al. 2011, SVHN",
        lambda files: arrays.read_svhn(files[0]),
    ),
    OODSet(
        "texture",
        _archive(
            "https://www.robots.ox.ac.uk/~vgg/data/dtd/download/dtd-r1.0.1.tar.gz",
            "fff73e5086ae6bdbea199a49dfb8a4c1",
            page="https://www.robots.ox.ac.uk/~vgg/data/dtd/",
        ),
        "Cimpoi et al. 2014, DTD",
    ),
    OODSet(
        "tin",
        _archive("http://cs231n.stanford.edu/tiny-imagenet-200.zip", None, page="http://cs231n.stanford.edu"),
        "Stanford CS231N, Tiny ImageNet",
    ),
]
OOD_SETS = {ood_set.name: ood_set for ood_set in _SETS}
TUNING_SET = "tin_tuning"


def load_ood_set(name: str, max_images: int | None) -> Images:
    """A fixed sample of a catalogued set, or of the folder `<data root>/ood/<name>`."""
    if name in demo.OOD_SETS:
        return _sample_array(demo.OOD_SETS[name](), max_images)
    if name in ("tin", TUNING_SET):
        return _load_tiny_imagenet(name, max_images)
    if name not in OOD_SETS:
        return load_ood_folder(data_root() / "ood" / name, max_images)
    ood_set = OOD_SETS[name]
    ood_set.source.obtain(ood_set.folder)
    if ood_set.read_data_files and (files := ood_set.source.find_data_files(ood_set.folder)):
        return _sample_array(ood_set.read_data_files(files), max_images)
    return load_ood_folder(ood_set.folder, max_images)


def load_ood_folder(folder: Path, max_images: int | None, files: Sequence[str] | None = None) -> Images:
    """A fixed sample of a folder's images at any depth, or of `files` in it."""
    files = list(list_images(folder)) if files is None else files
    images, _, skipped = scan_files(folder, [files[position] for position in fixed_sample(len(files), max_images)])
    if skipped:
        log.warning(f"{folder}: {describe_skipped(skipped)}")
    return images


def _sample_array(array: np.ndarray, max_images: int | None) -> Images:
    return ArrayImages.of(array).take(fixed_sample(len(array), max_images))


def _load_tiny_imagenet(name: str, max_images: int | None) -> Images:
    """One download gives both sets: a tenth of its validation images tune, and the rest test."""
    tin, own_folder = OOD_SETS["tin"], data_root() / "ood" / name
    if name == TUNING_SET and own_folder.is_dir():
        return load_ood_folder(own_folder, max_images)
    tin.source.obtain(tin.folder)
    if not (tin.folder / _TIN_VALIDATION).is_dir():
        if name == TUNING_SET:
            raise DfcError(f"put images that are in no test set in {own_folder.absolute()}.")
        return load_ood_folder(tin.folder, max_images)
    files = [f"{_TIN_VALIDATION.as_posix()}/{file}" for file in list_images(tin.folder / _TIN_VALIDATION)]
    tuning = set(fixed_sample(len(files), round(_TIN_TUNING_SHARE * len(files))))
    chosen = [file for position, file in enumerate(files) if (position in tuning) == (name == TUNING_SET)]
    return load_ood_folder(tin.folder, max_images, chosen)
