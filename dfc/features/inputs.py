"""The things that can be streamed through encoders: paths, folders, videos, encoded images, PIL images and arrays."""

import contextlib
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image, ImageFile

from dfc.common.files import check_exists
from dfc.data.pixels.decoding import read_image, to_rgb
from dfc.data.pixels.mapping import PixelMapping, follows_tags
from dfc.data.pixels.raster import Raster, UnreadableImage
from dfc.data.pixels.video import read_video
from dfc.data.readers.listing import describe_ignored, is_video_name, list_images
from dfc.errors import DfcError

log = logging.getLogger(__name__)


class VideoFrame(NamedTuple):
    """One frame, or why the video cannot be read from there on."""

    path: str  # as `clip.mp4#12`, counted from 0
    pixels: np.ndarray | None = None  # these two are as in `video.Frame`
    raster: Raster | None = None
    fault: str = ""

    @property
    def nbytes(self) -> int:
        return 0 if self.pixels is None else self.pixels.nbytes


Single = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | np.ndarray | None
Input = Single | Iterable[Single]
Source = Path | bytes | VideoFrame | Image.Image | np.ndarray | None  # what `each_image` makes of a Single

NOT_FINITE = "the network's features for it are not finite (NaN)"  # why an image that opened is unreadable


def is_single(images: Input) -> bool:
    """Whether this is one image rather than several."""
    if isinstance(images, str | os.PathLike):
        return not Path(images).is_dir() and not is_video_name(Path(images).name)
    if isinstance(images, np.ndarray):
        return images.ndim <= 3
    return images is None or isinstance(images, bytes | bytearray | memoryview | Image.Image) or hasattr(images, "read")


def each_image(images: Any) -> Iterator[Source]:
    """Folders are searched at any depth, videos give every frame, and 4-dimensional arrays are batches."""
    if isinstance(images, str | os.PathLike):
        for path in _files_in(Path(images)) if Path(images).is_dir() else [Path(images)]:
            yield from _frames_of(path) if is_video_name(path.name) and path.is_file() else [path]
    elif _is_unread_file(images):
        yield _content_of(images.fp)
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


def path_of(image: Source) -> str | None:
    """What a verdict calls the image, if it came from a file."""
    return str(image) if isinstance(image, Path) else image.path if isinstance(image, VideoFrame) else None


def open_image(image: Source, draft_side: int | None = None, mapping: PixelMapping | None = None) -> Image.Image:
    """Upright 8-bit RGB."""
    if isinstance(image, VideoFrame):
        if image.raster is None or image.pixels is None:
            raise UnreadableImage(image.fault)
        return to_rgb(image.raster if follows_tags(mapping) else image.pixels, draft_side, mapping)
    if image is None:
        raise UnreadableImage("it is None, which usually means a failed read of a camera or a file")
    if isinstance(image, Path | bytes):
        return read_image(image, draft_side, mapping)
    return to_rgb(image, draft_side, mapping)


def check_paths(paths: list[Path]) -> None:
    """Refuse paths that are mistyped, or that lead to no image."""
    for path in paths:
        check_exists(path)
    ignored: Counter[str] = Counter()
    if all(path.is_dir() and next(list_images(path, videos=True, ignored=ignored), None) is None for path in paths):
        others = f" The files there are of these types: {', '.join(list(ignored)[:20])}." if ignored else ""
        raise DfcError(f"There are no images in {', '.join(map(str, paths))}.{others}")


def _files_in(folder: Path) -> Iterator[Path]:
    ignored: Counter[str] = Counter()
    yield from (folder / file for file in list_images(folder, videos=True, ignored=ignored))
    if ignored:
        log.warning(describe_ignored(folder, ignored))


def _frames_of(video: Path) -> Iterator[VideoFrame]:
    count = 0
    try:
        for frame in read_video(video):
            yield VideoFrame(f"{video}#{count}", *frame)
            count += 1
    except UnreadableImage as error:
        yield VideoFrame(f"{video}#{count}" if count else str(video), fault=str(error))


def _is_unread_file(image: Any) -> bool:
    """Whether it is a still PNG or TIFF fresh from `Image.open`, whose file has bits and bands that Pillow drops."""
    if not isinstance(image, ImageFile.ImageFile) or image.format not in ("PNG", "TIFF"):
        return False
    return bool(image.tile and image.fp and not image.fp.closed and not getattr(image, "is_animated", False))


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
    if isinstance(image, Image.Image | np.ndarray) and is_single(image) and not _is_unread_file(image):
        with contextlib.suppress(OSError, ValueError):  # a damaged PIL image is reported when it is opened
            return image.copy()
    return image
