"""The things that a guard can be called on, as a stream."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from dfc.data.pixels.decoding import UnreadableImage, read_image, to_rgb
from dfc.data.readers.listing import list_images

Single = str | os.PathLike[str] | Image.Image | np.ndarray
Input = Single | Iterable[Single]


def is_single(images: Input) -> bool:
    if isinstance(images, str | os.PathLike):
        return not Path(images).is_dir()
    return isinstance(images, Image.Image) or (isinstance(images, np.ndarray) and images.ndim <= 3)


def each_image(images: Input) -> Iterator[Path | Image.Image | np.ndarray]:
    """Folders are searched at any depth, and 4-dimensional arrays are batches."""
    if isinstance(images, str | os.PathLike):
        path = Path(images)
        yield from (path / file for file in list_images(path)) if path.is_dir() else [path]
    elif isinstance(images, Image.Image | np.ndarray) and is_single(images):
        yield images
    elif isinstance(images, Iterable) and not hasattr(images, "requires_grad"):
        for image in images:
            yield from each_image(image)
    else:
        raise TypeError(f"A guard takes paths, PIL images and NumPy arrays, not {type(images).__name__}.")


def open_image(image: Path | Image.Image | np.ndarray) -> Image.Image:
    if isinstance(image, Path):
        return read_image(image)
    try:
        return to_rgb(image)
    except (OSError, ValueError) as error:  # a PIL image is decoded only now
        raise UnreadableImage(str(error)) from error
