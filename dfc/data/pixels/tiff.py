"""TIFF files, with GeoTIFF and OME-TIFF, through tifffile."""

from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from dfc.data.pixels.formats import library
from dfc.data.pixels.mapping import needs_bands
from dfc.data.pixels.raster import PixelType, Raster, Tags, UnreadableImage, check_size, kind_of, negative, rescaled
from dfc.data.pixels.tiff_tags import OmeHeader, gdal_tags, missing_data, ome_header

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = range(3)
_PILLOWS_CODECS = (5, 6, 7)  # LZW and JPEG, for which tifffile needs imagecodecs
_PREMULTIPLIED, _ALPHA = 1, 2
_FLIPS = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}  # by orientation; from 5 on, after a transpose
_MULTI_PAGE = "a multi-page stack; save each page as a file"


def read_tiff(file: BinaryIO, *, tags: bool = True, stacks: bool = True) -> Raster | Image.Image:
    """The file's own largest image. `tags` and `stacks` are as in `decode`."""
    # Micro-Manager's series would be completed from the files beside it.
    with library("tifffile", "TIFF").TiffFile(file, is_mmstack=False, is_ndtiff=False) as tiff:
        ome = _restrict_to_own_planes(tiff)
        series = _main_series(tiff)
        page = series.keyframe
        planes = series.size // max(1, _area(series))
        check_size(page.imagewidth, page.imagelength, series.nbytes // max(1, _area(series)))
        are_channels = ome is not None and not tiff.is_ome and ome.has_channels_first and planes == len(ome.channels)
        has_pages = planes > page.samplesperpixel
        is_stack = has_pages and not are_channels and not set(_axes(series)) <= set("YXSC")
        if _needs_pillow(page, has_pages):
            picture = _through_pillow(file, page)
            return _picture_with_tags(picture, page) if tags else picture
        if is_stack and not stacks:
            raise UnreadableImage(needs_bands(PixelType(kind_of(series.dtype), planes, is_stack=True)))
        raster = _raster(_upright_values(series), page, is_stack, has_pages)
        if tags:
            return _with_tags(raster, page, ome, is_inverted=page.photometric == _WHITE_IS_ZERO)
    if page.photometric == _WHITE_IS_ZERO:
        shown = slice(1 if page.extrasamples else None)
        raster.values[..., shown] = negative(raster.values[..., shown])
    return raster


def _restrict_to_own_planes(tiff: Any) -> OmeHeader | None:
    """Left to itself, tifffile makes room for every plane that an OME header names, and opens the other files."""
    if not tiff.is_ome:
        return None
    ome, pages = ome_header(tiff.pages.first.description), len(tiff.pages)
    if ome is not None and ome.planes > pages and not ome.has_other_files:
        raise UnreadableImage(f"a damaged OME-TIFF stack, with {pages:,} of its {ome.planes:,} planes")
    tiff.is_ome = ome is not None and not ome.has_other_files
    return ome


def _area(series: Any) -> int:
    return series.keyframe.imagewidth * series.keyframe.imagelength


def _main_series(tiff: Any) -> Any:
    """Smaller pages after it are thumbnails or pyramid levels. One before it must be marked so, or be far smaller."""
    if not (found := [series for series in tiff.series if not series.keyframe.is_mask] or tiff.series):
        raise UnreadableImage("a damaged TIFF, with no page")
    main = max(found, key=_area)
    place = next(place for place, series in enumerate(found) if series is main)
    has_earlier_page = any(not one.keyframe.is_reduced and 4 * _area(one) > _area(main) for one in found[:place])
    if has_earlier_page or any(_area(one) == _area(main) for one in found[place + 1 :]):
        raise UnreadableImage(_MULTI_PAGE)
    return main


def _axes(series: Any) -> str:
    is_untagged_array = series.axes == "QYX" and series.shape[2] < min(series.shape[:2])  # [H, W, bands]
    return "YXS" if is_untagged_array else series.axes


def _needs_pillow(page: Any, has_pages: bool) -> bool:
    """It turns palettes, CMYK and YCbCr into RGB, and has the commonest compressions built in."""
    if page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) and page.bitspersample >= 8:
        is_plain = page.dtype == np.uint8 and page.samplesperpixel == (3 if page.photometric == _RGB else 1)
        return is_plain and not has_pages and page.compression in _PILLOWS_CODECS and not page.is_subifd
    if has_pages:
        raise UnreadableImage(_MULTI_PAGE)
    if page.bitspersample > 8 and page.planarconfig == 2:
        raise UnreadableImage(f"{page.bitspersample}-bit separate planes that are neither grey nor RGB")
    if page.is_subifd:
        raise UnreadableImage("a TIFF whose main image is neither grey nor RGB, such as a camera's raw file")
    return True


def _through_pillow(file: BinaryIO, page: Any) -> Image.Image:
    picture = Image.open(file)
    picture.seek(page.index)
    picture.load()
    return picture


def _upright_values(series: Any) -> np.ndarray:
    """[H, W, bands]."""
    page, axes = series.keyframe, _axes(series)
    if series.dtype.kind == "c":
        raise UnreadableImage("complex values are not pixels; save their magnitude")
    if page.compression in _PILLOWS_CODECS or page.predictor > 2 or page.bitspersample % 8:
        library("imagecodecs", "This TIFF's compression")
    values = np.moveaxis(series.asarray(maxworkers=1), [axes.index("Y"), axes.index("X")], [0, 1])
    values, orientation = values.reshape(*values.shape[:2], -1), page.tags.valueof("Orientation", 1)
    return np.flip(values.swapaxes(0, 1) if orientation > 4 else values, _FLIPS.get(orientation, ()))


def _raster(values: np.ndarray, page: Any, is_stack: bool, has_pages: bool) -> Raster:
    white = 65535 if values.itemsize == 2 and values.dtype.kind != "f" else None
    is_tagged_alpha = bool({_PREMULTIPLIED, _ALPHA} & set(page.extrasamples)) and not has_pages
    raster = Raster(values, white, is_tagged_alpha, is_stack)
    if _PREMULTIPLIED in page.extrasamples and raster.type.has_alpha and values.dtype.kind == "u":
        colours = values[..., :-1] * np.uint32(raster.opaque) // np.maximum(values[..., -1:], 1)
        values[..., :-1] = np.minimum(colours, raster.opaque)
    return raster


def _picture_with_tags(picture: Image.Image, page: Any) -> Raster | Image.Image:
    """Pillow has inverted it already, and reads no GeoTIFF tag."""
    is_geotiff = "GDAL_METADATA" in page.tags or "GDAL_NODATA" in page.tags
    if picture.mode == "P" and (is_geotiff or page.colormap.max() < 256):  # some writers do not scale it to 16 bits
        indices = np.asarray(picture)
        colours = (page.colormap >> 8 * int(page.colormap.max() > 255)).astype(np.uint8).T[indices]
        missing = missing_data(page, np.broadcast_to(indices[..., None], colours.shape))
        return Raster(colours, missing=missing, colour_space=picture.info.get("icc_profile"), depends_on_tags=True)
    if is_geotiff and picture.mode in ("L", "RGB"):
        return _with_tags(Raster(np.atleast_3d(np.asarray(picture))), page, None, is_inverted=False)
    return picture


def _with_tags(raster: Raster, page: Any, ome: OmeHeader | None, *, is_inverted: bool) -> Raster:
    values, count = raster.values, raster.values.shape[2]
    names, scales, offsets = gdal_tags(page, count)
    if ome is not None and len(ome.channels) == count and any(ome.channels) and not raster.is_stack:
        names = ome.channels
    if names and names[-1] not in ("", "alpha"):
        raster = replace(raster, is_tagged_alpha=False)
    missing = missing_data(page, values[..., : count - raster.type.has_alpha])
    bits = page.bitspersample if values.dtype in (np.uint8, np.uint16) else None
    if bits == 16 and ome is not None and ome.bits and ome.bits < 16 and values.max() < 2**ome.bits:
        bits = ome.bits
    white = 2**bits - 1 if bits and values.dtype == np.uint16 else raster.white
    if is_rescaled := (scales, offsets) != ([1] * count, [0] * count):
        if raster.type.has_alpha:
            scales[-1], offsets[-1] = 1 / raster.opaque, 0
        values, white, bits = rescaled(values, scales, offsets), None, None
    return replace(
        raster,
        values=values,
        white=white,
        tags=Tags(bits, is_rescaled, is_inverted, names),
        missing=missing,
        colour_space=page.tags.valueof("InterColorProfile"),
        depends_on_tags=is_rescaled or is_inverted or bool(names) or missing is not None or white != raster.white,
    )
