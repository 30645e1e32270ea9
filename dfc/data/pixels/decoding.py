"""From a file, a PIL image or an array to upright 8-bit RGB."""

import io
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from dfc.errors import DfcError

MAX_PIXELS = 80_000_000
_TOO_LARGE = f"past the limit of {MAX_PIXELS:,} pixels; cut it into tiles or scale it down"
_JPEG_END = b"\xff\xd9"


class UnreadableImage(DfcError):
    """The message gives the reason alone; the caller knows which image it was."""


def read_image(path: Path) -> Image.Image:
    try:
        with path.open("rb") as file:
            _refuse_many_bands(file)
            return to_rgb(_load(file))
    except UnreadableImage:
        raise
    except Image.DecompressionBombError:
        raise UnreadableImage(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise UnreadableImage("not in an image format that Pillow reads") from None
    except Exception as error:  # Pillow's decoders raise many types on damaged files
        raise UnreadableImage(getattr(error, "strerror", None) or str(error)) from error


def to_rgb(image: Image.Image | np.ndarray) -> Image.Image:
    """Apply the EXIF rotation, scale deep images by their full range, and lay transparency over white."""
    if isinstance(image, np.ndarray):
        image = _from_array(image)
    _check_size(*image.size)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _from_array(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UnreadableImage(_TOO_LARGE)
    if width * height == 0:
        raise UnreadableImage("it has no pixels")


def _load(file: BinaryIO) -> Image.Image:
    image = Image.open(file)
    _check_size(*image.size)
    if isinstance(image, TiffImagePlugin.TiffImageFile) and image.is_animated:
        size = image.size
        image.seek(1)
        if image.size == size:  # a smaller second page is only a thumbnail or a pyramid level
            raise UnreadableImage("a multi-band or multi-page stack; save one page, or three bands as RGB")
        image.seek(0)
    try:
        image.load()
    except OSError:
        if image.format != "JPEG":
            raise
        # Published datasets hold JPEGs that lack only their last bytes. Closed with an end marker they decode,
        # with mid-grey wherever data is missing; a wholly grey last tenth means that real content is lost.
        file.seek(0)
        image = Image.open(io.BytesIO(file.read() + _JPEG_END))
        if (np.asarray(image)[-max(1, image.height // 10) :] == 128).all():
            raise
    return image


def _refuse_many_bands(file: BinaryIO) -> None:
    """Pillow fails to identify most multi-band TIFFs and silently drops the fourth band of the rest."""
    header = file.read(8)
    if header[:4] in (b"II*\0", b"MM\0*"):
        tags = TiffImagePlugin.ImageFileDirectory_v2(header)
        file.seek(tags.next)
        tags.load(file)
        alpha = sum(extra in (1, 2) for extra in tags.get(TiffImagePlugin.EXTRASAMPLES, ()))
        bands = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1) - alpha
        is_cmyk = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 5
        if bands not in (1, 3) and not is_cmyk:
            raise UnreadableImage(f"a multi-band image ({bands} bands); choose three bands and save them as RGB")
    file.seek(0)


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim != 2 and array.shape[2:] not in ((3,), (4,)):
        raise UnreadableImage(
            f"shape {array.shape} is multi-band or no image; give height × width, with 1, 3 or 4 channels last"
        )
    _check_size(array.shape[1], array.shape[0])
    if array.dtype != np.uint8:
        if array.dtype == np.int64:  # NumPy's default type says nothing about the depth
            raise UnreadableImage("int64 pixels have no known range; convert them to uint8 or uint16")
        white = 65535 if array.dtype.kind in "iu" else 1
        if not 0 <= array.min() <= array.max() <= white:
            raise UnreadableImage(f"{array.dtype} pixels lie outside 0 to {white}; rescale them to 8 or 16 bits")
        array = np.rint(array.astype(np.float32) * (255 / white)).astype(np.uint8)
    return Image.fromarray(array)
