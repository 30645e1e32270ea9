"""The published training datasets: where each comes from, how it is read, and whom to credit."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from dfc.common.locations import data_root
from dfc.data.collection import Collection
from dfc.data.readers import layouts
from dfc.data.readers.arrays import read_medmnist
from dfc.data.readers.folders import read_class_folders, read_domain_folders
from dfc.data.sources.download import Download, Source

log = logging.getLogger(__name__)

MEDMNIST = "https://zenodo.org/record/6496656/files"
IDX_FILES = [f"{part}-{kind}-ubyte" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]


@dataclass(frozen=True)
class Publication:
    """A published set of images: where it comes from, and whom to credit."""

    name: str
    source: Source
    citation: str
    licence: str = field(default="see the source", kw_only=True)

    @property
    def folder(self) -> Path:
        """Where its files are kept."""
        raise NotImplementedError


@dataclass(frozen=True)
class Dataset(Publication):
    """A published training dataset."""

    expected_images: int | None = None
    read_folder: Callable[[Path], Collection] = read_class_folders
    read_data_files: Callable[[Sequence[Path]], Collection] | None = None
    aliases: Sequence[str] = ()  # folder names that DomainBed uses

    @property
    def folder(self) -> Path:
        folders = [data_root() / name for name in (self.name, *self.aliases)]
        return next((folder for folder in folders if folder.exists()), folders[0])

    def load(self) -> Collection:
        """The publisher's splits are pooled, because the benchmarks draw their own from the seed."""
        self.source.obtain(self.folder)
        files = self.source.find_data_files(self.folder)
        collection = self.read_data_files(files) if self.read_data_files and files else self.read_folder(self.folder)
        if self.expected_images not in (None, len(collection.images)):
            log.warning(
                f"{self.folder} has {len(collection.images):,} images; the published {self.name} has "
                f"{self.expected_images:,}."
            )
        return replace(collection, given_splits=None)


def idx_source(address: str, md5s: Sequence[str], page: str) -> Source:
    """The four files of MNIST's layout."""
    downloads = [Download(f"{address}/{file}.gz", f"md5:{md5}") for file, md5 in zip(IDX_FILES, md5s, strict=True)]
    return Source(downloads, data_files=IDX_FILES, page=page)


def medmnist_source(file: str, md5: str) -> Source:
    """One of MedMNIST's archives."""
    return Source([Download(f"{MEDMNIST}/{file}", f"md5:{md5}")], data_files=[file], page="https://medmnist.com")


def _drive(identifier: str, save_as: str) -> Source:
    """The links are reported dead. The thread lists a user's copies, which have no checksum and are not fetched."""
    address = f"https://drive.usercontent.google.com/download?id={identifier}&export=download&confirm=t"
    return Source([Download(address, save_as=save_as)], page="https://github.com/facebookresearch/DomainBed/issues/165")


_EUROSAT = Download(
    "https://huggingface.co/datasets/torchgeo/eurosat/resolve/c877bcd43f099cd0196738f714544e355477f3fd/EuroSAT.zip",
    "md5:c8fa014336c82ac7804f0398fcb19387",
)
_FASHION_MD5S = [
    *("8d4fb7e6c68d591d4c3dfef9ec88bf0d", "25c81989df183df01b3e8a0aad5dffbe"),
    *("bef4ecab320f06d8554ea6380940ec79", "bb300cfdad3c16e7a12a480ee83cd310"),
]
_PLANT = Download(
    "https://data.mendeley.com/public-files/datasets/tywbtsjrjv/files/d5652a28-c1d8-4b76-97f3-72fb80f94efc/file_downloaded",
    "sha256:ac3432453984d02a86197987e775a5429d0d59e7cc7c35bcf5a8f50349b90ff0",
    save_as="plant_village.zip",
)
_TERRA = [
    Download(f"https://storage.googleapis.com/public-datasets-lila/caltechcameratraps/eccv_18_{part}.tar.gz")
    for part in ("all_images_sm", "annotations")
]
_DOMAIN_NET = [
    *(
        Download(f"http://csr.bu.edu/ftp/visda/2019/multi-source/{part}.zip")
        for part in ("groundtruth/clipart", "infograph", "groundtruth/painting", "quickdraw", "real", "sketch")
    ),
    Download(
        f"https://raw.githubusercontent.com/facebookresearch/DomainBed/main/domainbed/misc/{layouts.DOMAIN_NET_DUPLICATES}",
        "sha256:a52b4ab70203f4f3df381077694dba3e33ff44c26407e1c5faca76919c702770",
    ),
]
_PACS = _drive("1JFr8f805nMUelQWWmfnJR3y4_SYoN5Pd", "PACS.zip")
_VLCS = _drive("1skwblH1_okBwxWxmRsp9_qi15hyPpxg8", "VLCS.tar.gz")
_OFFICE_HOME = _drive("1uY0pj7oFsjMxRwaD3Sxy0jgel0fsYXLC", "office_home.zip")
_BUTTERFLY = Source(kaggle="phucthaiv02/butterfly-image-classification")
_FOOD = Download("http://data.vision.ee.ethz.ch/cvl/food-101.tar.gz", "md5:85eeb15f3717b99a5da872d97d918f87")
_REAL_WASTE = Download("https://archive.ics.uci.edu/static/public/908/realwaste.zip")
_FASHION_ADDRESS = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"

_DATASETS = [
    Dataset("butterfly", _BUTTERFLY, "AI Planet, Data Sprint 107", 6_499, layouts.read_butterfly),
    Dataset("cards", Source(kaggle="gpiosenka/cards-image-datasetclassification"), "gpiosenka, Kaggle", 8_154),
    Dataset(
        "colon",
        medmnist_source("pathmnist.npz", "a8b06965200029087d5bd730944a56c1"),
        "Yang et al. 2023, MedMNIST v2 (PathMNIST)",
        100_000,
        # The official test part comes from another clinical centre, so it is not in-distribution.
        read_data_files=lambda files: read_medmnist(files[0], splits=("train", "val")),
        licence="CC BY 4.0",
    ),
    Dataset(
        "eurosat",
        Source([_EUROSAT], page="https://github.com/phelber/eurosat"),
        "Helber et al. 2019, EuroSAT",
        27_000,
        licence="MIT",
    ),
    Dataset(
        "fashion",
        idx_source(_FASHION_ADDRESS, _FASHION_MD5S, "https://github.com/zalandoresearch/fashion-mnist"),
        "Xiao et al. 2017, Fashion-MNIST",
        70_000,
        read_data_files=layouts.read_fashion,
        licence="MIT",
    ),
    Dataset(
        "food",
        Source([_FOOD], page="https://data.vision.ee.ethz.ch/cvl/datasets_extra/food-101/"),
        "Bossard et al. 2014, Food-101",
        101_000,
    ),
    Dataset(
        "garbage",
        Source([_REAL_WASTE], page="https://archive.ics.uci.edu/dataset/908/realwaste"),
        "Single et al. 2023, RealWaste",
        4_752,
        licence="CC BY-NC-SA 4.0",
    ),
    Dataset(
        "plant",
        Source([_PLANT], page="https://data.mendeley.com/datasets/tywbtsjrjv/1"),
        "Hughes and Salathé 2015, PlantVillage",
        read_folder=layouts.read_plant,
    ),
    Dataset(
        "rock",
        Source(kaggle="salmaneunus/rock-classification"),
        "salmaneunus, Kaggle",
        read_folder=partial(read_class_folders, nested=True),  # the kind of rock lies below its family
        licence="none stated",
    ),
    Dataset(
        "tissue",
        medmnist_source("tissuemnist.npz", "ebe78ee8b05294063de985d821c1c34b"),
        "Yang et al. 2023, MedMNIST v2 (TissueMNIST)",
        236_386,
        read_data_files=lambda files: read_medmnist(files[0]),
        licence="CC BY 4.0",
    ),
    Dataset("yoga", Source(kaggle="sumanthvrao/yoga-poses/versions/6"), "sumanthvrao, Kaggle", 2_964),
    Dataset("pacs", _PACS, "Li et al. 2017, PACS", 9_991, read_domain_folders, aliases=["PACS"]),
    Dataset("vlcs", _VLCS, "Fang et al. 2013, VLCS", 10_729, read_domain_folders, aliases=["VLCS"]),
    Dataset("office_home", _OFFICE_HOME, "Venkateswara et al. 2017, Office-Home", 15_588, read_domain_folders),
    Dataset(
        "terra_incognita",
        Source(_TERRA, page="https://lila.science/datasets/caltech-camera-traps"),
        "Beery et al. 2018, Recognition in Terra Incognita",
        24_330,  # DomainBed's paper counts 24,788, in an earlier edition
        layouts.read_terra_incognita,
    ),
    Dataset(
        "domain_net",
        Source(_DOMAIN_NET, page="http://ai.bu.edu/M3SDA/"),
        "Peng et al. 2019, DomainNet",
        586_575,
        layouts.read_domain_net,
    ),
]
DATASETS = {dataset.name: dataset for dataset in _DATASETS}
