"""From a file, a PIL image or an array to upright 8-bit RGB."""

import io
import stat
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from dfc.data.pixels import formats
from dfc.data.pixels.mapping import ORDINARY, PixelMapping, Profile, by_full_range
from dfc.data.pixels.raster import TOO_LARGE, PixelType, Raster, UnreadableImage, bands_last, check_size

_JPEG_END = b"\xff\xd9"


def read_image(
    source: Path | bytes, draft_side: int | None = None, mapping: PixelMapping | None = None, *, clips: bool = False
) -> Image.Image:
    """The file's picture, whatever its name says, as `to_rgb` gives it. Any fault raises `UnreadableImage`.

    An animated file is unreadable unless `clips` asks for its first frame.
    """
    decoded = decode(source, draft_side, every_bit=mapping is not None)
    if not clips and is_clip(decoded):
        raise UnreadableImage("an animated clip; give its frames one by one, or save it as a video")
    return to_rgb(decoded, draft_side, mapping)


def decode(source: Path | bytes, draft_side: int | None = None, *, every_bit: bool = True) -> Image.Image | Raster:
    """A file's pixels, before any mapping. Without `every_bit`, 16-bit colour keeps its top 8 bits, as in Pillow."""
    kind = None
    try:
        if isinstance(source, Path) and not stat.S_ISREG(source.stat().st_mode):  # opening a pipe would wait for ever
            raise UnreadableImage("not a regular file, but a pipe, a device or a folder")
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
            kind = formats.format_of(file.read(formats.HEADER_BYTES))
            file.seek(0)
            if kind == "DICOM":
                return formats.read_dicom(file)
            if kind == "TIFF" and (raster := formats.read_tiff(file)):
                return raster if every_bit else _top_8_bits(raster)
            image = formats.open_heic(file) if kind == "HEIC" else Image.open(file)
            check_size(*image.size)
            return (every_bit and formats.read_deep_colour(image, file)) or _load(image, file, draft_side)
    except UnreadableImage:
        raise
    except Image.DecompressionBombError:
        raise UnreadableImage(TOO_LARGE) from None
    except UnidentifiedImageError:
        raise UnreadableImage("not in an image format that dfc reads") from None
    except Exception as error:  # decoders raise many types on damaged files
        cause = " ".join((getattr(error, "strerror", None) or str(error)).split())[:300]
        raise UnreadableImage(f"a {kind} file that cannot be decoded: {cause}" if kind else cause) from error


def to_rgb(
    image: Image.Image | np.ndarray | Raster, draft_side: int | None = None, mapping: PixelMapping | None = None
) -> Image.Image:
    """Apply the EXIF rotation and the `mapping`, and lay transparency over white.

    With a `draft_side` it is halved for as long as both sides stay that long, which a JPEG's decoder does for free.
    """
    try:
        upright = _upright(image)
        if mapping is not None or isinstance(upright, Raster):
            pixels = (mapping or by_full_range)(_as_raster(upright))
            upright = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        picture = _over_white(upright)
    except UnreadableImage:
        raise
    except Exception as error:  # a user's PIL image is decoded only now, and EXIF data may be damaged
        raise UnreadableImage(str(error)) from error
    halvings = 0 if draft_side is None else (min(picture.size) // draft_side).bit_length() - 1
    return picture.reduce(2**halvings) if halvings > 0 else picture


def profile_of(image: Image.Image | Raster) -> tuple[Profile, tuple[int, int]]:
    """What a mapping is chosen from, and the image's upright width and height."""
    if isinstance(image, Image.Image) and not image.mode.startswith(("I", "F")):
        return Profile(PixelType(bands=4, has_alpha=True)) if image.mode == "RGBA" else ORDINARY, to_rgb(image).size
    upright = _upright(image)
    if isinstance(upright, Image.Image):
        return ORDINARY, upright.size
    found, fault = upright.type, ""
    try:
        by_full_range(upright)
    except UnreadableImage as error:
        fault = str(error)
    return Profile(found, () if found.kind == "8-bit" else upright.ranges(), fault), upright.values.shape[1::-1]


def is_clip(image: Image.Image | Raster) -> bool:
    """Whether `decode` gave the first of several frames."""
    return isinstance(image, Image.Image) and image.info.get("is_clip", False)


def _load(image: Image.Image, file: BinaryIO, draft_side: int | None) -> Image.Image:
    # The further images of these formats are previews, depth maps and layers.
    has_frames = image.format not in ("MPO", "PSD", "TIFF") and getattr(image, "is_animated", False)
    if draft_side is not None and image.format in ("JPEG", "MPO"):
        image.draft(None, (draft_side, draft_side))
    try:
        image.load()
    except OSError:
        if image.format != "JPEG":
            raise
        # Published datasets hold JPEGs that lack only their last bytes. Closed with an end marker they decode,
        # with mid-grey wherever data is missing; a wholly grey last tenth means that real content is lost.
        file.seek(0)
        image = Image.open(io.BytesIO(file.read() + _JPEG_END))
        image.draft(None, (draft_side, draft_side) if draft_side else None)
        if np.isin(np.asarray(image)[-max(1, image.height // 10) :], (127, 128)).all():  # CMYK is stored inverted
            raise
    image.info["is_clip"] = has_frames
    return image


def _top_8_bits(raster: Raster) -> Raster:
    is_deep_colour = raster.values.dtype == np.uint16 and raster.values.shape[2] >= 3 and raster.type.is_picture
    return replace(raster, values=(raster.values >> 8).astype(np.uint8)) if is_deep_colour else raster


def _upright(image: Image.Image | np.ndarray | Raster) -> Image.Image | Raster:
    """An 8-bit picture as a PIL image, and anything else as a Raster."""
    if not isinstance(image, Image.Image):
        raster = image if isinstance(image, Raster) else Raster(bands_last(image))
        if raster.values.dtype == np.uint8 and raster.values.shape[2] in (1, 3) and not raster.is_stack:
            return Image.fromarray(raster.values if raster.values.shape[2] == 3 else raster.values[..., 0])
        return raster
    check_size(*image.size)
    image.load()
    turned = ImageOps.exif_transpose(image) if ExifTags.Base.Orientation in image.getexif() else image  # it copies
    if not image.mode.startswith(("I", "F")):
        return turned
    values = bands_last(np.asarray(turned))
    # Pillow's mode "I" has 32 bits and no known range, unless it came from a format that has 16.
    has_16_bits = image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))
    values = values.astype(np.uint16, copy=False) if has_16_bits else values
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:  # white is zero
        values = formats.negative(values)  # Pillow does this only up to 8 bits
    if has_16_bits and "transparency" in image.info:
        values = np.dstack([values, (values != image.info["transparency"]) * np.uint16(65535)])
    return Raster(values, 65535 if has_16_bits else None, is_tagged_alpha=True)


def _as_raster(image: Image.Image | Raster) -> Raster:
    if isinstance(image, Raster):
        return image
    return Raster(np.asarray(image if image.mode == "RGBA" else _over_white(image)), is_tagged_alpha=True)


def _over_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
