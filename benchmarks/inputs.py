"""Decoded and augmented images per CPU second on one thread, against Pillow and against ImageFolder."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.measure import Line, in_turns, seconds
from dfc.data.pixels.augmentation import AugmentationName
from dfc.data.pixels.decoding import read_image
from dfc.data.sources.catalogue import DATASETS
from dfc.datamodules import FolderDataModule

_FLIP_CROP = [
    *(transforms.Resize(64), transforms.CenterCrop(64)),
    *(transforms.RandomHorizontalFlip(), transforms.RandomCrop(64, padding=4)),
]
_SUPCON = [
    *(transforms.RandomResizedCrop(64, scale=(0.2, 1)), transforms.RandomHorizontalFlip()),
    *(transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8), transforms.RandomGrayscale(0.2)),
]


def inputs() -> Iterator[Line]:
    eurosat = next(DATASETS["eurosat"].folder.rglob("Forest")).parent
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield _compare("EuroSAT", eurosat, "flip_crop", _FLIP_CROP, "≥ 6")
    yield _compare("SupCon views", eurosat, "supcon", _SUPCON, "≥ 3")
    yield _compare("1,280 × 854 photos", photos := _photos(), "flip_crop", _FLIP_CROP, "≥ 50")
    for what, folder, count in [
        ("64 px tiles", eurosat / "Forest", 1000),
        ("1,280 × 854 photos", photos / "china", 10),
    ]:
        for suffix in ("jpg", "png"):
            yield _decoding(what, sorted(folder.iterdir())[:count], suffix)
    torch.set_num_threads(threads)


def _decoding(what: str, originals: list[Path], suffix: str) -> Line:
    """Against the least that gives an upright RGB image, with no checks and no other formats."""
    files = [Path(os.environ["DFC_CACHE"], f"{number}.{suffix}") for number in range(len(originals))]
    for original, file in zip(originals, files, strict=True):
        Image.open(original).save(file)
    ours, theirs = in_turns(
        lambda: [read_image(file).size for file in files],
        lambda: [ImageOps.exif_transpose(Image.open(file)).convert("RGB").size for file in files],
        rounds=15,
        clock=time.process_time,
    )
    detail = f"{len(files) / ours:,.0f} against {len(files) / theirs:,.0f} images with Pillow alone"
    return Line(f"Decoding per CPU second: {what} as .{suffix}", theirs / ours, "≥ 0.95", detail)


def _photos() -> Path:
    root = Path(os.environ["DFC_CACHE"], "photos")
    for name in ("china", "flower"):
        photo = np.asarray(Image.fromarray(load_sample_image(f"{name}.jpg")).resize((1280, 854)))
        (root / name).mkdir(parents=True)
        for shift in range(200):
            Image.fromarray(np.roll(photo, shift, axis=1)).save(root / name / f"{shift}.jpg", quality=90)
    return root


def _compare(what: str, root: Path, name: AugmentationName, steps: list[Callable], target: str) -> Line:
    data = FolderDataModule(str(root), augmentation=name, max_images=3000)
    _ = data.splits
    decoding = seconds(lambda: data.setup("fit"), time.process_time)
    transform = transforms.Compose([*steps, transforms.ToTensor()])
    folder = ImageFolder(root, lambda image: [transform(image) for _ in range(data.augmentation.views)])
    count, our_loader = len(data.splits.indices("train")), data.train_dataloader()
    their_loader = DataLoader(folder, data.batch_size, sampler=torch.randperm(len(folder))[:count].tolist())
    ours, theirs = in_turns(
        lambda: sum(len(data.augment(batch).images) for batch in our_loader),
        lambda: sum(len(labels) for _, labels in their_loader),
        clock=time.process_time,
    )
    detail = f"{count / ours:,.0f} against {count / theirs:,.0f} images; decoding once took {decoding:.1f} s"
    return Line(f"Input per CPU second: {what}", theirs / ours, target, detail)
