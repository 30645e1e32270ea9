"""The things that can be streamed through encoders: paths, folders, PIL images and arrays."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from dfc.data.pixels.decoding import UnreadableImage, read_image, to_rgb
from dfc.data.readers.listing import list_images
from dfc.errors import DfcError
from dfc.files import check_exists

Single = str | os.PathLike[str] | Image.Image | np.ndarray
Input = Single | Iterable[Single]

NOT_FINITE = "the network's features for it are not finite (NaN)"  # why an image that opened is unreadable


def is_single(images: Input) -> bool:
    """Whether this is one image rather than several."""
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
    elif (
        isinstance(images, Iterable)
        and not isinstance(images, bytes | bytearray)
        and not hasattr(images, "requires_grad")
    ):
        for image in images:
            yield from each_image(_own_copy(image))
    else:
        raise TypeError(f"A guard takes paths, PIL images and NumPy arrays, not {type(images).__name__}.")


def open_image(image: Path | Image.Image | np.ndarray, draft_side: int | None = None) -> Image.Image:
    """Upright 8-bit RGB."""
    if isinstance(image, Path):
        return read_image(image, draft_side)
    try:
        return to_rgb(image, draft_side)
    except (OSError, ValueError) as error:  # a PIL image is decoded only now
        raise UnreadableImage(str(error)) from error


def check_paths(paths: list[Path]) -> None:
    """Refuse paths that are mistyped, or that lead to no image."""
    for path in paths:
        check_exists(path)
    if all(path.is_dir() and next(list_images(path), None) is None for path in paths):
        raise DfcError(f"There are no images in {', '.join(map(str, paths))}.")


def _own_copy(image: Single) -> Single:
    """A camera loop may fill one buffer again and again, and images are read ahead of their use."""
    if isinstance(image, Image.Image | np.ndarray):
        with contextlib.suppress(OSError, ValueError):  # a damaged PIL image is reported when it is opened
            return image.copy()
    return image
