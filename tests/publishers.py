"""Tiny downloads in each publisher's own layout."""

import gzip
import io
import json
import tarfile
import zipfile

import numpy as np
from PIL import Image
from scipy.io import savemat

from dfc.data.sources.catalogue import DATASETS, IDX_FILES
from dfc.data.sources.ood_sets import OOD_SETS
from tests.support import picture

CLASSES = [f"kind_{label}" for label in range(6)]
EACH = 10
DOMAINS = {
    "pacs": ("kfold/", ["art_painting", "cartoon", "photo", "sketch"]),
    "vlcs": ("VLCS/", ["Caltech101", "LabelMe", "SUN09", "VOC2007"]),
    "office_home": ("OfficeHomeDataset_10072016/", ["Art", "Clipart", "Product", "Real World"]),
    "domain_net": ("", ["clipart", "infograph", "painting", "quickdraw", "real", "sketch"]),
    "terra_incognita": ("", ["location_100", "location_38", "location_43", "location_46"]),
}
_FOLDERS = {
    "eurosat": "2750/{name}/{name}_{number}.jpg",
    "food": "food-101/images/{name}/{number}.jpg",
    "garbage": "realwaste-main/RealWaste/{name}/{name}_{number}.jpg",
    "plant": "Plant_leave_diseases_dataset_without_augmentation/{name}/image ({number}).JPG",
    "rock": "Dataset/family{family}/{name}/{number}.jpg",
    "cards": "{split}/{name}/{number}.jpg",
    "yoga": "YogaPoses/{name}/{number}.jpg",
    "butterfly": "train/Image_{label}{number}.jpg",
}
_random = np.random.default_rng(0)


def written(write):
    content = io.BytesIO()
    write(content)
    return content.getvalue()


def jpeg(label=0):
    return written(lambda file: Image.fromarray(picture(label, _random)).save(file, "JPEG"))


def pack(name, files):
    def as_zip(file):
        with zipfile.ZipFile(file, "w") as archive:
            for path, content in files.items():
                archive.writestr(path, content)

    def as_tar(file):
        with tarfile.open(fileobj=file, mode="w:gz" if name.endswith("gz") else "w") as archive:
            for path, content in files.items():
                entry = tarfile.TarInfo(path)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))

    return written(as_zip if name.endswith("zip") else as_tar)


def images_at(pattern, each=EACH):
    return {
        pattern.format(
            name=name, label=label, number=n, family=label % 3, split=["valid", "test", "train"][min(n, 2)]
        ): (jpeg(label))
        for label, name in enumerate(CLASSES)
        for n in range(each)
    }


def arrays(count, grey=False):
    labels = np.arange(count, dtype=np.uint8) % 6
    images = np.stack([picture(int(label), _random) for label in labels])
    return images[..., 0] if grey else images, labels


def medmnist(counts, grey):
    content = {}
    for split, count in zip(("train", "val", "test"), counts, strict=True):
        content[f"{split}_images"], labels = arrays(count, grey)
        content[f"{split}_labels"] = labels[:, None]
    return written(lambda file: np.savez_compressed(file, **content))


def idx_files():
    parts = [*arrays(48, grey=True), *arrays(12, grey=True)]
    contents = [bytes([0, 0, 8, part.ndim]) + np.array(part.shape, ">u4").tobytes() + part.tobytes() for part in parts]
    return {f"{name}.gz": gzip.compress(content) for name, content in zip(IDX_FILES, contents, strict=True)}


def terra():
    kinds = ["bird", "bobcat", "cat", "coyote", "dog", "empty", "car"]  # cars and location 7 are left out
    rows = [(place, kind, n) for place in (38, 43, 46, 100, 7) for kind in range(7) for n in range(3)]
    annotations = {
        "images": [{"id": str(row), "location": row[0], "file_name": f"{at}.jpg"} for at, row in enumerate(rows)],
        "annotations": [{"image_id": str(row), "category_id": row[1]} for row in rows],
        "categories": [{"id": number, "name": name} for number, name in enumerate(kinds)],
    }
    return [
        {f"eccv_18_all_images_sm/{at}.jpg": jpeg(row[1] % 6) for at, row in enumerate(rows)},
        {"eccv_18_annotation_files/train_annotations.json": json.dumps(annotations).encode()},
    ]


def _archives(name):
    if name in _FOLDERS:
        files = images_at(_FOLDERS[name])
        if name == "butterfly":
            rows = [f"{path[6:]},{CLASSES[int(path[12])]}" for path in files]
            files |= {"Training_set.csv": "\n".join(["filename,label", *rows]).encode(), "test/Image_00.jpg": jpeg()}
        if name == "plant":
            files["Plant_leave_diseases_dataset_without_augmentation/Background_without_leaves/a.jpg"] = jpeg()
        return [files]
    if name == "terra_incognita":
        return terra()
    if name in DOMAINS:
        top, domains = DOMAINS[name]
        each = [images_at(f"{top}{domain}/{{name}}/{{number}}.jpg", 3) for domain in domains]
        if name == "domain_net":
            return [each[0] | {"clipart/kind_0/twin.jpg": jpeg()}, *each[1:]]
        return [{path: content for files in each for path, content in files.items()}]
    if name.startswith("cifar"):
        file = {"cifar10": "cifar-10-batches-bin/test_batch.bin", "cifar100": "cifar-100-binary/test.bin"}[name]
        return [{file: b"".join(bytes(len(name) - 6) + i.transpose(2, 0, 1).tobytes() for i in arrays(60)[0])}]
    if name == "tin":
        files = images_at("tiny-imagenet-200/val/images/val_{label}{number}.JPEG")
        return [files | {"tiny-imagenet-200/train/n01/images/a.JPEG": jpeg()}]
    return [images_at({"places365": "val_256/{label}{number}.jpg", "texture": "dtd/images/{name}/{number}.jpg"}[name])]


def downloads(name):
    """GuardState by file name. Each single-domain set holds 60 usable images of 6 classes, and each domain 18."""
    source = (DATASETS | OOD_SETS)[name].source
    names = [download.name for download in source.downloads] or ["archive.zip"]
    if name in ("fashion", "mnist"):
        return idx_files()
    if name in ("colon", "tissue", "chest"):
        counts = {"colon": (48, 12, 6), "tissue": (36, 12, 12), "chest": (6, 6, 60)}[name]
        return {names[0]: medmnist(counts, grey=name != "colon")}
    if name == "svhn":
        return {names[0]: written(lambda file: savemat(file, {"X": np.moveaxis(arrays(60)[0], 0, 3)}))}
    packed = {file: pack(file, files) for file, files in zip(names, _archives(name), strict=False)}
    return packed | ({names[-1]: b"clipart/kind_0/twin.jpg\n"} if name == "domain_net" else {})


def put_by_hand(name):
    folder = (DATASETS | OOD_SETS)[name].folder
    folder.mkdir(parents=True)
    for file, content in downloads(name).items():
        (folder / file).write_bytes(content)
