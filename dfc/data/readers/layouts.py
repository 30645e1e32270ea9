"""Readers for the published datasets whose layout is not plain class folders."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from dfc.data.collection import Collection
from dfc.data.images import ArrayImages, texts
from dfc.data.readers.arrays import read_idx
from dfc.data.readers.folders import read_class_folders, read_domain_folders, read_domain_rows
from dfc.data.readers.tables import read_csv
from dfc.errors import DfcError

FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
DOMAIN_NET_DUPLICATES = "domain_net_duplicates.txt"
_TERRA_LOCATIONS = {"38", "43", "46", "100"}
_TERRA_CLASSES = {"bird", "bobcat", "cat", "coyote", "dog", "empty", "opossum", "rabbit", "raccoon", "squirrel"}


def read_butterfly(folder: Path) -> Collection:
    """Only train/ is labelled."""
    table = next(folder.rglob("Training_set.csv"), None)
    if table is None:
        return read_class_folders(folder)
    collection = read_csv(table, table.parent / "train")
    prefix = (table.parent / "train").relative_to(folder).as_posix()
    return replace(collection, images=replace(collection.images, names=f"{prefix}/" + collection.images.names))


def read_plant(folder: Path) -> Collection:
    """Without the class of backgrounds."""
    collection = read_class_folders(folder)
    return collection.take(np.flatnonzero(collection.labels != "Background_without_leaves"))


def read_fashion(files: Sequence[Path]) -> Collection:
    """Files alternate: images, labels, images, labels."""
    images, labels = (np.concatenate([read_idx(file) for file in files[start::2]]) for start in (0, 1))
    return Collection(ArrayImages.of(images), texts(FASHION_CLASSES)[labels])


def read_domain_net(folder: Path) -> Collection:
    """Without the duplicates that DomainBed lists."""
    listing = folder / DOMAIN_NET_DUPLICATES
    duplicates = listing.read_text("utf-8").split() if listing.exists() else ()
    return read_domain_folders(folder, without=frozenset(duplicates))


def read_terra_incognita(folder: Path) -> Collection:
    """DomainBed's preparation, done on the annotations so that no image is copied."""
    annotation_files = sorted((folder / "eccv_18_annotation_files").glob("[!.]*_annotations.json"))
    if not annotation_files:
        if (folder / "eccv_18_all_images_sm").exists():
            raise DfcError(f"{folder} lacks eccv_18_annotation_files/. Unpack eccv_18_annotations.tar.gz there.")
        return read_domain_folders(folder)  # already prepared
    rows = set()
    for file in annotation_files:
        try:
            content = json.loads(file.read_bytes())
            images = {image["id"]: image for image in content["images"]}
            classes = {category["id"]: category["name"] for category in content["categories"]}
            for annotation in content["annotations"]:
                image, name = images[annotation["image_id"]], classes[annotation["category_id"]]
                if str(image["location"]) in _TERRA_LOCATIONS and name in _TERRA_CLASSES:
                    rows.add((f"location_{image['location']}", name, f"eccv_18_all_images_sm/{image['file_name']}"))
        except (ValueError, KeyError) as error:
            raise DfcError(f"{file} is damaged ({type(error).__name__}: {error}). Unpack it again.") from error
    return read_domain_rows(folder, sorted(rows))
