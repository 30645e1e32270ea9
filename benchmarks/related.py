"""Sets of related images, made from independent ones as augmentation tools make them."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

from dfc.data.collection import Collection
from dfc.data.readers.user_data import read_user_data

SOURCES, COPIES = 300, 3


def augmented(image: Image.Image, random: np.random.Generator) -> Image.Image:
    """Perhaps mirrored, cropped to 80% of the side or more, turned by up to 15 degrees, and up to 20% off in light."""
    if random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    side = random.uniform(0.8, 1)
    left, top = random.uniform(0, 1 - side, 2) * image.size
    box = (left, top, left + side * image.width, top + side * image.height)
    image = image.resize(image.size, Image.Resampling.BILINEAR, box)
    image = image.rotate(random.uniform(-15, 15), Image.Resampling.BILINEAR)
    return ImageEnhance.Brightness(image).enhance(random.uniform(0.8, 1.2))


def augmented_copies(whole: Collection, folder: Path) -> Collection:
    """Write copies of a fixed sample into `folder`, and read them back with their true groups."""
    sources, random = whole.sample(SOURCES), np.random.default_rng(0)
    for row, label in enumerate(sources.labels):
        (folder / label).mkdir(parents=True, exist_ok=True)
        for copy in range(COPIES):
            augmented(sources.images.open(row), random).save(folder / label / f"{row}_{copy}.png", compress_level=1)
    return read_user_data(folder, group_pattern=r"(\d+)_\d+\.png")
