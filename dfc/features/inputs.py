"""The things that can be streamed through encoders: paths, folders, encoded images, PIL images and arrays."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from dfc.data.pixels.decoding import UnreadableImage, read_image, to_rgb
from dfc.data.readers.listing import list_images
from dfc.errors import DfcError
from dfc.files import check_exists

Single = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | np.ndarray | None
Input = Single | Iterable[Single]
Source = Path | bytes | Image.Image | np.ndarray | None  # what `each_image` makes of a Single

NOT_FINITE = "the network's features for it are not finite (NaN)"  # why an image that opened is unreadable


def is_single(images: Input) -> bool:
    """Whether this is one image rather than several."""
    if isinstance(images, str | os.PathLike):
        return not Path(images).is_dir()
    if isinstance(images, np.ndarray):
        return images.ndim <= 3
    return images is None or isinstance(images, bytes | bytearray | memoryview | Image.Image) or hasattr(images, "read")


def each_image(images: Any) -> Iterator[Source]:
    """Folders are searched at any depth, and 4-dimensional arrays are batches."""
    if isinstance(images, str | os.PathLike):
        path = Path(images)
        yield from (path / file for file in list_images(path)) if path.is_dir() else [path]
    elif isinstance(images, bytes | bytearray | memoryview):
        yield bytes(images)
    elif hasattr(images, "read"):
        yield _content_of(images)
    elif is_single(images):
        yield images
    elif isinstance(images, Iterable) and not isinstance(images, Mapping) and not hasattr(images, "requires_grad"):
        for image in images:
            yield from each_image(_own_copy(image))
    else:
        raise _wrong_type(images)


def open_image(image: Source, draft_side: int | None = None) -> Image.Image:
    """Upright 8-bit RGB."""
    if image is None:
        raise UnreadableImage("it is None, as a failed read of a camera or a file gives")
    if isinstance(image, Path | bytes):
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


def _wrong_type(given: object) -> DfcError:
    return DfcError(
        "A guard takes paths, encoded images as bytes or binary file objects, PIL images and NumPy arrays, "
        f"not {type(given).__name__}."
    )


def _content_of(file: Any) -> bytes:
    """From its start, as Pillow reads it: a buffer that was just written stands at its end."""
    with contextlib.suppress(AttributeError, OSError, ValueError):  # a socket's file cannot seek
        file.seek(0)
    try:
        content = file.read()
    except (OSError, ValueError) as error:
        raise DfcError(f"Cannot read the {type(file).__name__}: {error}. Give a file that is open as 'rb'.") from error
    if not isinstance(content, bytes):
        raise _wrong_type(file)
    return content


def _own_copy(image: Any) -> Any:
    """A camera loop may fill one buffer again and again, and images are read ahead of their use."""
    if isinstance(image, Image.Image | np.ndarray) and is_single(image):
        with contextlib.suppress(OSError, ValueError):  # a damaged PIL image is reported when it is opened
            return image.copy()
    return image
