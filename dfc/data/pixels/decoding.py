"""From a file, a PIL image or an array to upright 8-bit RGB."""

import io
import stat
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from dfc.data.pixels import tiff
from dfc.data.pixels.unreadable import UnreadableImage

__all__ = ["MAX_PIXELS", "UnreadableImage", "read_image", "to_8_bits", "to_rgb", "white_level"]

MAX_PIXELS = 80_000_000
_TOO_LARGE = f"past the limit of {MAX_PIXELS:,} pixels; cut it into tiles or scale it down"
_JPEG_END = b"\xff\xd9"
_WHITE_16 = 65535


def read_image(source: Path | bytes, draft_side: int | None = None) -> Image.Image:
    """The file's picture, whatever its name says, as `to_rgb` gives it. Any fault raises `UnreadableImage`."""
    try:
        if isinstance(source, Path) and not stat.S_ISREG(source.stat().st_mode):  # opening a pipe would wait for ever
            raise UnreadableImage("not a regular file, but a pipe, a device or a folder")
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
            tiff.check_bands(file)
            return to_rgb(_load(file, draft_side), draft_side)
    except UnreadableImage:
        raise
    except Image.DecompressionBombError:
        raise UnreadableImage(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise UnreadableImage("not in an image format that Pillow reads") from None
    except Exception as error:  # Pillow's decoders raise many types on damaged files
        raise UnreadableImage(getattr(error, "strerror", None) or str(error)) from error


def to_rgb(image: Image.Image | np.ndarray, draft_side: int | None = None) -> Image.Image:
    """Apply the EXIF rotation, scale deep images by their full range, and lay transparency over white.

    With a `draft_side` it is halved for as long as both sides stay that long, which a JPEG's decoder does for free.
    """
    if isinstance(image, np.ndarray):
        image = _from_array(image)
    _check_size(*image.size)
    tiff.mend_planes(image)
    white = _WHITE_16 if _declares_16_bits(image) else None
    is_negative = tiff.white_is_zero(image)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _from_array(np.asarray(image), white)
        if is_negative:  # Pillow applies "white is zero" only up to 8 bits
            image = ImageOps.invert(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    halvings = 0 if draft_side is None else (min(image.size) // draft_side).bit_length() - 1
    return image.reduce(2**halvings) if halvings > 0 else image


def white_level(pixels: np.ndarray) -> int:
    """The value that stands for white in an array of one image or of many. One that leaves it in doubt is refused."""
    if pixels.dtype == np.uint8:
        return 255
    if pixels.dtype.kind not in "biuf":
        raise UnreadableImage(f"{pixels.dtype} values are not pixels; convert them to uint8 or uint16")
    if pixels.dtype == np.int64:  # NumPy's default type says nothing about the depth
        raise UnreadableImage("int64 pixels have no known range; convert them to uint8 or uint16")
    if pixels.dtype.kind in "bf":
        return 1
    if 0 < (brightest := int(pixels.max())) <= 255:
        raise UnreadableImage(
            f"{pixels.dtype} pixels no higher than {brightest} would be black as 16-bit values; if they are 8-bit "
            "values, convert them to uint8"
        )
    return _WHITE_16


def to_8_bits(pixels: np.ndarray, white: int) -> np.ndarray:
    """Scale from 0 to `white` down, or up, to uint8."""
    if pixels.dtype == np.uint8:
        return pixels
    if not 0 <= pixels.min() <= pixels.max() <= white:
        raise UnreadableImage(f"{pixels.dtype} pixels lie outside 0 to {white}; rescale them to 8 or 16 bits")
    return np.rint(pixels.astype(np.float32) * (255 / white)).astype(np.uint8)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UnreadableImage(_TOO_LARGE)
    if width * height == 0:
        raise UnreadableImage("it has no pixels")


def _open(file: BinaryIO, draft_side: int | None) -> Image.Image:
    image = Image.open(file)
    _check_size(*image.size)
    tiff.check_pages(image)
    tiff.mend_planes(image)
    if draft_side is not None:
        image.draft(None, (draft_side, draft_side))
    return image


def _load(file: BinaryIO, draft_side: int | None) -> Image.Image:
    image = _open(file, draft_side)
    try:
        image.load()
    except OSError:
        if image.format != "JPEG":
            raise
        # Published datasets hold JPEGs that lack only their last bytes. Closed with an end marker they decode,
        # with mid-grey wherever data is missing; a wholly grey last tenth means that real content is lost.
        file.seek(0)
        image = _open(io.BytesIO(file.read() + _JPEG_END), draft_side)
        if np.isin(np.asarray(image)[-max(1, image.height // 10) :], (127, 128)).all():  # CMYK is stored inverted
            raise
    return image


def _declares_16_bits(image: Image.Image) -> bool:
    """Pillow's mode "I" has 32 bits and no known range, unless it came from a format or a header that says 16."""
    if image.mode == "I":
        return image.format in ("PNG", "PPM") or tiff.bits(image) == 16
    return image.mode.startswith("I;16")


def _from_array(array: np.ndarray, white: int | None = None) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim != 2 and array.shape[2:] not in ((3,), (4,)):
        channels_first = array.ndim == 3 and len(array) in (1, 3, 4)
        fault = "has its channels first" if channels_first else "is multi-band or no image"
        raise UnreadableImage(f"shape {array.shape} {fault}; give height × width, with 1, 3 or 4 channels last")
    _check_size(array.shape[1], array.shape[0])
    return Image.fromarray(to_8_bits(array, white or white_level(array)))
