"""DICOM files, through pydicom. A file's own display window is never applied."""

import math
import os
import zlib
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np

from dfc.data.pixels.formats import library
from dfc.data.pixels.raster import (
    MAX_BYTES,
    TOO_LARGE,
    Raster,
    Tags,
    UnreadableImage,
    check_size,
    negative,
    rescaled,
)

# Their numbers are measurements or counts, which mean the same in however many bits they are stored.
_MEASURING_MODALITIES = ("CT", "MR", "PT", "NM", "RTDOSE")
_META_GROUP = 2  # of the elements that describe the file, which are never compressed
_NO_IMAGE = "a DICOM file with no image in it"


def read_dicom(file: BinaryIO, *, tags: bool = True) -> Raster:
    """In the scanner's units. Without `tags`, for a mapping that does not follow them."""
    pydicom = library("pydicom", "DICOM")
    _check_inflated_size(file, pydicom)
    file.seek(0)
    _check_header(pydicom.dcmread(file, stop_before_pixels=True, defer_size="1 MB"))
    if file.seek(0, os.SEEK_END) > MAX_BYTES:
        raise UnreadableImage(TOO_LARGE)
    file.seek(0)
    scan = pydicom.dcmread(file)
    values = _stored_values(scan)
    if not tags:
        return _without_tags(values, scan, pydicom.pixels)
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        raster = Raster(_palette_colours(values, scan, pydicom.pixels))
    else:
        raster = _in_units(np.atleast_3d(values), scan, pydicom.pixels)
    return replace(raster, colour_space=scan.get("ICCProfile"), depends_on_tags=True)


def _check_inflated_size(file: BinaryIO, pydicom: Any) -> None:
    """A deflated file hides its header too, and pydicom inflates all of it at once to read that."""
    pydicom.filereader.read_preamble(file, force=False)
    meta = pydicom.filereader.read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != _META_GROUP)
    if meta.get("TransferSyntaxUID") != pydicom.uid.DeflatedExplicitVRLittleEndian:
        return
    inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
    while not inflater.eof and (chunk := file.read(4096)):  # which inflates to 4 MB at most
        if (size := size + len(inflater.decompress(chunk))) > MAX_BYTES:
            raise UnreadableImage(TOO_LARGE)


def _check_header(scan: Any) -> None:
    if "Rows" not in scan or "Columns" not in scan:
        raise UnreadableImage(_NO_IMAGE)
    check_size(scan.Columns, scan.Rows, scan.get("SamplesPerPixel", 1) * math.ceil(scan.BitsAllocated / 8))
    if (frames := int(scan.get("NumberOfFrames") or 1)) > 1:
        raise UnreadableImage(f"a DICOM clip or stack of {frames} frames; save each frame as a file")


def _stored_values(scan: Any) -> np.ndarray:
    if not any(name in scan for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise UnreadableImage(_NO_IMAGE)
    try:
        values = scan.pixel_array
    except RuntimeError as error:  # none of its decoders could
        raise UnreadableImage(
            f"a DICOM file in {scan.file_meta.TransferSyntaxUID.name} that is damaged, or needs more packages: "
            "pip install 'pylibjpeg[all]'"
        ) from error
    if len(np.atleast_3d(values)) != scan.Rows or values.ndim != (2 if scan.SamplesPerPixel == 1 else 3):
        raise UnreadableImage("a DICOM file with more frames than its header says")
    return values.astype(values.dtype.newbyteorder("="))


def _rescaling(scan: Any) -> tuple[Any, float, float]:
    """The dataset that holds the rescale tags, which enhanced CT and MR nest, with its slope and its intercept."""
    groups = [*scan.get("PerFrameFunctionalGroupsSequence", ()), *scan.get("SharedFunctionalGroupsSequence", ())]
    holder = next((one for group in groups for one in group.get("PixelValueTransformationSequence", ())), scan)
    return holder, float(holder.get("RescaleSlope") or 1), float(holder.get("RescaleIntercept") or 0)


def _in_units(values: np.ndarray, scan: Any, pixels: Any) -> Raster:
    holder, slope, intercept = _rescaling(scan)
    bands, bits = values.shape[2], scan.get("BitsStored", scan.BitsAllocated)
    missing, is_inverted = _padding(values, scan), scan.PhotometricInterpretation == "MONOCHROME1"
    if table := holder.get("ModalityLUTSequence"):
        values, bits = pixels.apply_modality_lut(values, holder), table[0].LUTDescriptor[2]
    elif (slope, intercept) != (1, 0):
        values = rescaled(values, [slope] * bands, [intercept] * bands)
        return Raster(values, tags=Tags(is_rescaled=True, is_inverted=is_inverted), missing=missing)
    white = 2**bits - 1 if values.dtype.kind == "u" else None
    if values.dtype == np.uint8:
        return Raster(values * np.uint8(255 // (white or 1)), tags=Tags(8, is_inverted=is_inverted), missing=missing)
    is_measured = scan.get("Modality") in _MEASURING_MODALITIES or holder.get("RescaleType") == "HU"
    is_measured |= "CT Image" in getattr(scan.get("SOPClassUID"), "name", "")
    declared = Tags(bits if white and not is_measured else None, is_measured or "RescaleSlope" in holder, is_inverted)
    return Raster(values, white, tags=declared, missing=missing)


def _padding(values: np.ndarray, scan: Any) -> np.ndarray | None:
    """The pixels that only fill the rectangle, such as those outside a CT's circle."""
    first = scan.get("PixelPaddingValue")
    ends = [end for end in (first, scan.get("PixelPaddingRangeLimit")) if isinstance(end, int)]
    if values.dtype == np.int16:  # writers often store a negative one as unsigned
        ends = [end - 65536 * (end > 32767) for end in ends]
    return (min(ends) <= values) & (values <= max(ends)) if isinstance(first, int) else None


def _palette_colours(values: np.ndarray, scan: Any, pixels: Any) -> np.ndarray:
    entries, first, _ = scan.RedPaletteColorLookupTableDescriptor
    entries = entries or 2**16
    for colour in ("Red", "Green", "Blue", "Alpha"):  # pydicom counts 8-bit entries in 8 bits, so they are widened
        name = f"{colour}PaletteColorLookupTableData"
        if 0 < len(stored := scan.get(name) or b"") <= entries + entries % 2:
            setattr(scan, name, np.frombuffer(stored, np.uint8, entries).astype(np.uint16).tobytes())
    table = pixels.apply_color_lut(first + np.arange(entries), scan)
    table = table >> 8 if table.max() > 255 else table  # 8-bit entries may be stored in either half of 16 bits
    return table.astype(np.uint8)[(values.astype(np.int32) - first).clip(0, entries - 1)]


def _without_tags(values: np.ndarray, scan: Any, pixels: Any) -> Raster:
    """Inverted before it is rescaled, and with no depth, unit or padding."""
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        colours = pixels.apply_color_lut(values, scan)
        return Raster((colours >> 8).astype(np.uint8) if colours.itemsize == 2 else colours)
    bits = scan.get("BitsStored", scan.BitsAllocated)
    white = 2**bits - 1 if values.dtype.kind == "u" else None
    if scan.PhotometricInterpretation == "MONOCHROME1":
        values = white - values if white else negative(values)
    holder, slope, intercept = _rescaling(scan)
    if (slope, intercept) != (1, 0) or holder.get("ModalityLUTSequence"):
        values, white = pixels.apply_modality_lut(values, holder), None
        if values.dtype.kind == "f" and slope.is_integer() and intercept.is_integer() and "PixelData" in scan:
            values = values.astype(np.int32)
    elif bits < 8:
        values = values * np.uint8(255 // (white or 1))
    return Raster(np.atleast_3d(values), white)
