"""What GDAL's tags and an OME header say about a TIFF."""

import contextlib
import logging
import math
import re
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from dfc.data.pixels.raster import RGB

_NO_COLOURS = ("", "undefined", "gray", "palette")  # GDAL's colour interpretations that name no band
_FILLER_WORDS = {"b", "band", "channel", "nm", "sr"}
_INITIALS = {colour[0]: colour for colour in RGB}

# tifffile complains of ordinary marks, such as 32767 in int16, for every file. `missing_data` reads the tag itself.
logging.getLogger("tifffile").addFilter(lambda record: "GDAL_NODATA" not in record.getMessage())


class GdalTags(NamedTuple):
    """For each band. A stored value means value × scale + offset."""

    names: tuple[str, ...]  # or none at all
    scales: list[float]
    offsets: list[float]


class OmeHeader(NamedTuple):
    """It describes a whole acquisition, of which the file may hold a part."""

    planes: int
    has_other_files: bool
    channels: tuple[str, ...]  # the first image's, by name
    has_channels_first: bool  # so that successive pages are channels, and not depths or moments
    bits: int | None


def gdal_tags(page: Any, bands: int) -> GdalTags:
    """From the tag GDAL_METADATA, which has an `Item` for each role of each band."""
    items = {}
    with contextlib.suppress(ElementTree.ParseError, TypeError):
        for item in ElementTree.fromstring(page.tags.valueof("GDAL_METADATA", "")).iter("Item"):
            items[item.get("role", "").lower(), item.get("sample")] = (item.text or "").strip().lower()
    colours, descriptions, scales, offsets = (
        [items.get((role, str(band)), "") for band in range(bands)]
        for role in ("colorinterp", "description", "scale", "offset")
    )
    pairs = zip(colours, descriptions, strict=True)
    names = tuple(_band_name(description) if colour in _NO_COLOURS else colour for colour, description in pairs)
    return GdalTags(
        names if any(names) else (), [_number(one, 1) or 1 for one in scales], [_number(one, 0) for one in offsets]
    )


def missing_data(page: Any, values: np.ndarray) -> np.ndarray | None:
    """Where [H, W, bands] values are NaN, or those of the tag GDAL_NODATA."""
    try:
        mark = float(page.tags.valueof("GDAL_NODATA", ""))
    except (TypeError, ValueError):
        return gaps if values.dtype.kind == "f" and (gaps := np.isnan(values)).any() else None
    if values.dtype.kind == "f":  # writers round the mark's digits
        return ~np.isfinite(values) | np.isclose(values, np.float64(mark), rtol=1e-5, atol=0)
    missing = values == mark
    # A true 8-bit colour often has one band at 0 or 255.
    return np.broadcast_to(missing.all(axis=2, keepdims=True), values.shape) if values.itemsize == 1 else missing


def ome_header(description: str) -> OmeHeader | None:
    """None if it is damaged, or only points to another file's."""
    try:
        root = ElementTree.fromstring(description)
        images = root.findall(".//{*}Pixels")
        sizes = [{axis: int(image.get(f"Size{axis}", 1)) for axis in "ZTC"} for image in images]
        channels = [image.findall("{*}Channel") for image in images]
        samples = [int(some[0].get("SamplesPerPixel", 1)) if some else 1 for some in channels]
        order = [axis for axis in images[0].get("DimensionOrder", "") if sizes[0].get(axis, 1) > 1]
        return OmeHeader(
            planes=sum(math.prod(size.values()) // count for size, count in zip(sizes, samples, strict=True)),
            has_other_files=len({root.get("UUID"), *(one.text for one in root.findall(".//{*}UUID"))} - {None}) > 1,
            channels=tuple(_band_name(channel.get("Name", "")) for channel in channels[0]),
            has_channels_first=order[:1] == ["C"],
            bits=int(images[0].get("SignificantBits", 0)) or None,
        )
    except (ElementTree.ParseError, ArithmeticError, IndexError, ValueError):
        return None


def _band_name(description: str) -> str:
    """`B4 (Red)` and `R` are `red`, but `Red edge` is not."""
    name = description.strip().lower()
    words = [word for word in re.findall("[a-z]+", name) if word not in _FILLER_WORDS]
    return words[0] if len(words) == 1 and words[0] in RGB else _INITIALS.get(name, name)


def _number(text: str, default: float) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    return default
