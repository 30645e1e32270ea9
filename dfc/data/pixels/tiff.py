"""The kinds of TIFF that Pillow would misread without a word. Images of other formats pass through."""

from typing import Any, BinaryIO

from PIL import Image, TiffImagePlugin
from PIL.TiffImagePlugin import TiffImageFile

from dfc.data.pixels.unreadable import UnreadableImage

_HEADER_BYTES = {b"II*\0": 8, b"MM\0*": 8, b"II+\0": 16}  # the last is BigTIFF
_WHITE_IS_ZERO, _CMYK = 0, 5
_SEPARATE_PLANES = 2
_SIGNED = 2


def check_bands(file: BinaryIO) -> None:
    """Pillow fails to identify most multi-band TIFFs, drops the fourth band of the rest, and drops 8-bit signs."""
    header = file.read(16)
    if header[:4] in _HEADER_BYTES:
        tags = TiffImagePlugin.ImageFileDirectory_v2(header[: _HEADER_BYTES[header[:4]]])
        file.seek(tags.next)
        tags.load(file)
        alpha = sum(extra in (1, 2) for extra in tags.get(TiffImagePlugin.EXTRASAMPLES, ()))
        bands = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1) - alpha
        if bands not in (1, 3) and tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) != _CMYK:
            raise UnreadableImage(f"a multi-band image ({bands} bands); choose three bands and save them as RGB")
        depth, kind = tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,))[0], tags.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0]
        if (depth, kind) == (8, _SIGNED) or depth > 32 or (bands > 1 and (depth > 16 or kind != 1)):
            raise UnreadableImage(f"{bands} band(s) of signed, floating-point or very deep pixels; save 8 or 16 bits")
    file.seek(0)


def check_pages(image: Image.Image) -> None:
    """Refuse a stack. A smaller second page is only a thumbnail or a pyramid level."""
    if isinstance(image, TiffImageFile) and image.is_animated:
        size = image.size
        image.seek(1)
        if image.size == size:
            raise UnreadableImage("a multi-band or multi-page stack; save one page, or three bands as RGB")
        image.seek(0)


def mend_planes(image: Image.Image) -> None:
    """Before loading: Pillow unpacks uncompressed separate planes as plain bytes, whatever the header says."""
    if not isinstance(image, TiffImageFile) or _tag(image, TiffImagePlugin.PLANAR_CONFIGURATION) != _SEPARATE_PLANES:
        return
    if not image.tile or image.tile[0].codec_name != "raw":
        return
    order = "L" if image.tag_v2.prefix == b"II" else "B"
    if bits(image) == 16 and image.mode in ("RGB", "RGBA"):
        image.tile = [_as_16_bits(tile, order) for tile in image.tile]
    elif (bits(image), order) != (32, "L") and (bits(image) not in (1, 8) or white_is_zero(image)):
        raise UnreadableImage(f"a {bits(image)}-bit TIFF stored in separate planes; save it interleaved or compressed")


def bits(image: Image.Image) -> int | None:
    """The depth of each band, if `image` is a TIFF."""
    return (_tag(image, TiffImagePlugin.BITSPERSAMPLE) or (1,))[0] if isinstance(image, TiffImageFile) else None


def white_is_zero(image: Image.Image) -> bool:
    """Whether `image` is a TIFF that stores a negative."""
    return bool(_tag(image, TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO)


def _tag(image: Image.Image, number: int) -> Any:
    return image.tag_v2.get(number) if isinstance(image, TiffImageFile) else None


def _as_16_bits(tile: Any, order: str) -> Any:
    band, *rest = tile.args
    return tile._replace(args=(f"{band[0]};16{order}", *rest))
