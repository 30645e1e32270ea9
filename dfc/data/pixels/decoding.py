"""From a file, a PIL image or an array to upright 8-bit RGB."""

import io
import stat
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from dfc.data.pixels import colour_spaces, formats
from dfc.data.pixels.dicom import read_dicom
from dfc.data.pixels.mapping import UNMAPPED_WITHOUT_TAGS, PixelMapping, by_full_range, follows_tags, is_mapped
from dfc.data.pixels.profiles import ORDINARY, Profile, ranges_of
from dfc.data.pixels.raster import TOO_LARGE, PixelType, Raster, Tags, UnreadableImage, bands_last, check_size, negative
from dfc.data.pixels.tiff import read_tiff

_JPEG_END = b"\xff\xd9"


def read_image(
    source: Path | bytes, draft_side: int | None = None, mapping: PixelMapping | None = None, *, clips: bool = False
) -> Image.Image:
    """The file's picture, whatever its name says, as `to_rgb` gives it. Any fault raises `UnreadableImage`.

    An animated file is unreadable unless `clips` asks for its first frame.
    """
    stacks = mapping is not None and mapping.bands is not None
    decoded = decode(source, draft_side, every_bit=is_mapped(mapping), tags=follows_tags(mapping), stacks=stacks)
    if not clips and is_clip(decoded):
        raise UnreadableImage("an animated clip; give its frames one by one, or save it as a video")
    return to_rgb(decoded, draft_side, mapping)


def decode(
    source: Path | bytes,
    draft_side: int | None = None,
    *,
    every_bit: bool = True,
    tags: bool = True,
    stacks: bool = True,
) -> Image.Image | Raster:
    """A file's pixels, before any mapping.

    Args:
        source: A file or its content.
        draft_side: As in `to_rgb`.
        every_bit: If not, 16-bit colour keeps its top 8 bits, as in Pillow.
        tags: If not, it is read for a mapping that does not follow tags.
        stacks: If not, a stack of pages is refused before it is loaded.
    """
    kind = None
    try:
        if isinstance(source, Path) and not stat.S_ISREG(source.stat().st_mode):  # opening a pipe would wait for ever
            raise UnreadableImage("not a regular file, but a pipe, a device or a folder")
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
            kind = formats.format_of(file.read(formats.HEADER_BYTES))
            file.seek(0)
            if kind == "DICOM":
                return read_dicom(file, tags=tags)
            if kind == "TIFF":
                decoded = read_tiff(file, tags=tags, stacks=stacks)
                return decoded if every_bit or isinstance(decoded, Image.Image) else _top_8_bits(decoded)
            image = formats.open_heic(file) if kind == "HEIC" else Image.open(file)
            check_size(*image.size)
            if tags and (codes := formats.colour_codes(image, file)) and colour_spaces.differs_from_srgb(codes):
                return colour_spaces.declared_as(codes, _load(image, file, draft_side))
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
    """Turn it upright, convert its colours to sRGB, apply the `mapping`, and lay transparency over white.

    With a `draft_side` it is halved for as long as both sides stay that long, which a JPEG's decoder does for free.
    """
    try:
        upright = _upright(image)
        upright = _as_picture(colour_spaces.to_srgb(upright) if follows_tags(mapping) else upright)
        if is_mapped(mapping) or isinstance(upright, Raster):
            pixels = (mapping if mapping and is_mapped(mapping) else by_full_range)(_as_raster(upright))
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
    depends_on_tags = colour_spaces.needs_conversion(image) or (isinstance(image, Raster) and image.depends_on_tags)
    if isinstance(image, Image.Image) and not image.mode.startswith(("I", "F")):
        found = PixelType(bands=4, has_alpha=True) if image.mode == "RGBA" else PixelType()
        return Profile(found, depends_on_tags=depends_on_tags), to_rgb(image, mapping=UNMAPPED_WITHOUT_TAGS).size
    upright = _as_picture(colour_spaces.to_srgb(_upright(image)))
    if isinstance(upright, Image.Image):
        return ORDINARY._replace(depends_on_tags=depends_on_tags), upright.size
    found, fault = upright.type, ""
    try:
        by_full_range(upright)
    except UnreadableImage as error:
        fault = str(error)
    ranges = () if found.kind == "8-bit" else ranges_of(upright)
    return Profile(found, ranges, fault, depends_on_tags), upright.values.shape[1::-1]


def is_clip(image: Image.Image | Raster) -> bool:
    """Whether `decode` gave the first of several frames."""
    return isinstance(image, Image.Image) and image.info.get("is_clip", False)


def _load(image: Image.Image, file: BinaryIO, draft_side: int | None) -> Image.Image:
    # The further images of these formats are previews, depth maps, other exposures and layers.
    is_still_heic = image.format == "HEIF" and "sequence" not in (getattr(image, "custom_mimetype", None) or "")
    has_frames = image.format not in ("MPO", "PSD") and not is_still_heic and getattr(image, "is_animated", False)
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
    if not is_deep_colour or raster.white != 65535:
        return raster
    raster = colour_spaces.to_srgb(raster)
    return replace(raster, values=(raster.values >> 8).astype(np.uint8))


def _upright(image: Image.Image | np.ndarray | Raster) -> Image.Image | Raster:
    """An 8-bit PIL image stays one, and anything else becomes a Raster."""
    if not isinstance(image, Image.Image):
        return image if isinstance(image, Raster) else Raster(bands_last(image))
    check_size(*image.size)
    image.load()
    turned = ImageOps.exif_transpose(image) if ExifTags.Base.Orientation in image.getexif() else image  # it copies
    if not image.mode.startswith(("I", "F")):
        return turned
    values = bands_last(np.asarray(turned))
    # Pillow's mode "I" has 32 bits and no known range, unless it came from a format that has 16.
    has_16_bits = image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))
    values = values.astype(np.uint16, copy=False) if has_16_bits else values
    tags = formats.SIXTEEN_BITS if has_16_bits and image.format else Tags()  # with no format, it was an array
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:  # white is zero
        values = negative(values)  # Pillow does this only up to 8 bits
    if has_16_bits and "transparency" in image.info:
        values = np.dstack([values, (values != image.info["transparency"]) * np.uint16(65535)])
    white, profile = 65535 if has_16_bits else None, image.info.get("icc_profile")
    return Raster(values, white, is_tagged_alpha=True, tags=tags, colour_space=profile)


def _as_picture(image: Image.Image | Raster) -> Image.Image | Raster:
    """A PIL image, if it is 8-bit grey or RGB and its tags ask for nothing more."""
    if isinstance(image, Image.Image) or image.values.dtype != np.uint8 or image.values.shape[2] not in (1, 3):
        return image
    if image.is_stack or image.missing is not None or image.tags.is_inverted or image.tags.band_names:
        return image
    return Image.fromarray(image.values if image.values.shape[2] == 3 else image.values[..., 0])


def _as_raster(image: Image.Image | Raster) -> Raster:
    if isinstance(image, Raster):
        return image
    values = np.asarray(image if image.mode == "RGBA" else _over_white(image))
    return Raster(values, is_tagged_alpha=True, tags=Tags(bits=8, is_inverted=False))


def _over_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
