"""Which format a file has, and the pictures that Pillow alone cannot read whole."""

import importlib
import re
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from dfc.data.pixels.raster import ColourCodes, Raster, Tags, UnreadableImage

HEADER_BYTES = 132
SIXTEEN_BITS = Tags(bits=16, is_inverted=False)
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
# The length and the name of the chunk or box, and then the primaries and the transfer function.
_COLOUR_CODES = {
    "PNG": re.compile(rb"\0\0\0\x04cICP(.)(.)", re.DOTALL),
    "AVIF": re.compile(rb"\0\0\0\x13colrnclx\0(.)\0(.)", re.DOTALL),
}
_METADATA_BYTES = 1 << 16


def format_of(header: bytes) -> str | None:
    """`DICOM`, `TIFF` or `HEIC`, if a file starts as one. DICOM is first, since its preamble may be a TIFF header."""
    if header[128:132] == b"DICM":
        return "DICOM"
    if header.startswith(_TIFF_STARTS):
        return "TIFF"
    return "HEIC" if header[4:8] == b"ftyp" and header[8:12] in _HEIF_BRANDS and b"avif" not in header[:40] else None


def open_heic(file: BinaryIO) -> Image.Image:
    """Not yet decoded, as from `Image.open`."""
    return library("pillow_heif", "HEIC").HeifImageFile(file)


def colour_codes(image: Image.Image, file: BinaryIO) -> ColourCodes | None:
    """Those of a colour PNG or AVIF, which Pillow does not report."""
    if image.format not in _COLOUR_CODES or image.mode not in ("RGB", "RGBA"):
        return None
    file.seek(0)
    found = _COLOUR_CODES[image.format].search(file.read(_METADATA_BYTES))
    return ColourCodes(*map(ord, found.groups())) if found else None


def read_deep_colour(image: Any, file: BinaryIO) -> Raster | None:
    """All 16 bits of a colour PNG, PPM or JPEG 2000 that Pillow has opened, and of which it would keep the top 8."""
    if image.format not in ("PNG", "PPM", "JPEG2000") or image.mode not in ("RGB", "RGBA"):
        return None
    codec, _, offset, arguments = image.tile[0]
    if codec == "ppm" and arguments[-1] == 65535:
        file.seek(offset)
        values = np.frombuffer(file.read(), ">u2", 3 * image.width * image.height).astype(np.uint16)
        return Raster(values.reshape(image.height, image.width, 3), 65535, tags=SIXTEEN_BITS)
    if codec != "jpeg2k" and not (codec == "zip" and ";16" in arguments):
        return None
    codecs = library("imagecodecs", f"A 16-bit colour {image.format}")
    file.seek(0)
    values = (codecs.jpeg2k_decode if codec == "jpeg2k" else codecs.png_decode)(file.read())
    if values.itemsize != 2:
        return None
    return Raster(values, 65535, is_tagged_alpha=True, tags=SIXTEEN_BITS, colour_space=image.info.get("icc_profile"))


def library(name: str, purpose: str) -> Any:
    """An optional module, without which the image is unreadable."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UnreadableImage(f"{purpose} needs another package: pip install {name.replace('_', '-')}") from error
