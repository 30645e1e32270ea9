"""The formats that Pillow alone cannot read whole, each through its own library."""

import importlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from dfc.data.pixels.raster import MAX_PIXELS, Raster, UnreadableImage, check_size

HEADER_BYTES = 132
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = range(3)
_PILLOWS_CODECS = (5, 6, 7)  # LZW and JPEG, for which tifffile needs imagecodecs
_PREMULTIPLIED, _ALPHA = 1, 2
_FLIPS = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}  # by orientation; from 5 on, after a transpose
_SLACK_SECONDS = 0.25  # by which a whole video may end before its stated length
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,asf,flv"  # no playlists, which name other files and addresses


def format_of(header: bytes) -> str | None:
    """`DICOM`, `TIFF` or `HEIC`, if a file starts as one. DICOM is first, since its preamble may be a TIFF header."""
    if header[128:132] == b"DICM":
        return "DICOM"
    if header.startswith(_TIFF_STARTS):
        return "TIFF"
    return "HEIC" if header[4:8] == b"ftyp" and header[8:12] in _HEIF_BRANDS and b"avif" not in header[:40] else None


def read_tiff(file: BinaryIO) -> Raster | None:
    """None for what Pillow turns into RGB and tifffile does not, such as palettes, CMYK and YCbCr."""
    with _library("tifffile", "TIFF").TiffFile(file) as tiff:
        if not tiff.series:
            raise UnreadableImage("a damaged TIFF, with no page")
        series, page = tiff.series[0], tiff.series[0].keyframe
        area, depth = page.imagewidth * page.imagelength, page.bitspersample
        check_size(page.imagewidth, page.imagelength, series.nbytes // max(1, area))
        is_stack = series.size > area * page.samplesperpixel
        is_grey_or_rgb = page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) and depth >= 8
        # A smaller page is a thumbnail or a pyramid level.
        others = [one.keyframe for one in tiff.series[1:] if not one.keyframe.is_mask]
        if any(one.imagewidth * one.imagelength >= area for one in others) or (is_stack and not is_grey_or_rgb):
            raise UnreadableImage("a multi-page stack; save each page as a file")
        if not is_grey_or_rgb and depth > 8 and page.planarconfig == 2:
            raise UnreadableImage(f"{depth}-bit separate planes that are neither grey nor RGB")
        is_plain = page.dtype == np.uint8 and page.samplesperpixel == (3 if page.photometric == _RGB else 1)
        if not is_grey_or_rgb or (is_plain and not is_stack and page.compression in _PILLOWS_CODECS):
            return None
        if page.compression in _PILLOWS_CODECS or page.predictor > 2 or depth % 8:
            _library("imagecodecs", "This TIFF's compression")
        values, axes = series.asarray(maxworkers=1), series.axes
        orientation, no_data = page.tags.valueof("Orientation", 1), page.nodata if "GDAL_NODATA" in page.tags else None
    if values.dtype.kind == "c":
        raise UnreadableImage("complex values are not pixels; save their magnitude")
    if axes == "QYX" and values.shape[2] < min(values.shape[:2]):  # an [H, W, bands] array, saved with no tags
        axes = "YXS"
    values = np.moveaxis(values, [axes.index("Y"), axes.index("X")], [0, 1])
    values = values.reshape(*values.shape[:2], -1)
    values = np.flip(values.swapaxes(0, 1) if orientation > 4 else values, _FLIPS.get(orientation, ()))
    white = 65535 if values.itemsize == 2 and values.dtype.kind != "f" else None
    if page.photometric == _WHITE_IS_ZERO:
        values = np.dstack([negative(values[..., :1]), values[..., 1:]]) if page.extrasamples else negative(values)
    is_tagged_alpha = bool({_PREMULTIPLIED, _ALPHA} & set(page.extrasamples)) and not is_stack
    raster = Raster(values, white, is_tagged_alpha, is_stack and not set(axes) <= set("YXSC"), no_data)
    if _PREMULTIPLIED in page.extrasamples and raster.type.has_alpha and values.dtype.kind == "u":
        colours = values[..., :-1] * np.uint32(raster.opaque) // np.maximum(values[..., -1:], 1)
        values[..., :-1] = np.minimum(colours, raster.opaque)
    return raster


def read_dicom(file: BinaryIO) -> Raster:
    """In the scanner's units, and with low values dark. The file's own display window is not applied."""
    pydicom = _library("pydicom", "DICOM")
    scan = pydicom.dcmread(file)
    if not any(name in scan for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise UnreadableImage("a DICOM file with no image in it")
    check_size(scan.Columns, scan.Rows, scan.get("SamplesPerPixel", 1) * math.ceil(scan.BitsAllocated / 8))
    if (frames := int(scan.get("NumberOfFrames") or 1)) > 1:
        raise UnreadableImage(f"a DICOM clip or stack of {frames} frames; save each frame as a file")
    try:
        values, bits = scan.pixel_array, scan.get("BitsStored", scan.BitsAllocated)
    except RuntimeError as error:  # none of its decoders could
        raise UnreadableImage(
            f"a DICOM file in {scan.file_meta.TransferSyntaxUID.name} that is damaged, or needs more packages: "
            "pip install 'pylibjpeg[all]'"
        ) from error
    values = values.astype(values.dtype.newbyteorder("="))
    if len(np.atleast_3d(values)) != scan.Rows or values.ndim != (2 if scan.SamplesPerPixel == 1 else 3):
        raise UnreadableImage("a DICOM file with more frames than its header says")
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        colours = pydicom.pixels.apply_color_lut(values, scan)
        return Raster((colours >> 8).astype(np.uint8) if colours.itemsize == 2 else colours)
    white = 2**bits - 1 if values.dtype.kind == "u" else None
    if scan.PhotometricInterpretation == "MONOCHROME1":
        values = white - values if white else negative(values)
    # Enhanced CT and MR keep their rescale tags in nested sequences.
    groups = [*scan.get("PerFrameFunctionalGroupsSequence", ()), *scan.get("SharedFunctionalGroupsSequence", ())]
    holder = next((one for group in groups for one in group.get("PixelValueTransformationSequence", ())), scan)
    slope, intercept = float(holder.get("RescaleSlope") or 1), float(holder.get("RescaleIntercept") or 0)
    if (slope, intercept) != (1, 0) or holder.get("ModalityLUTSequence"):
        values, white = pydicom.pixels.apply_modality_lut(values, holder), None
        if values.dtype.kind == "f" and slope.is_integer() and intercept.is_integer() and "PixelData" in scan:
            values = values.astype(np.int32)
    elif bits < 8:
        values = values * np.uint8(255 // (white or 1))
    return Raster(np.atleast_3d(values), white)


def open_heic(file: BinaryIO) -> Image.Image:
    """Not yet decoded, as from `Image.open`."""
    return _library("pillow_heif", "HEIC").HeifImageFile(file)


def read_deep_colour(image: Any, file: BinaryIO) -> Raster | None:
    """All 16 bits of a colour PNG, PPM or JPEG 2000 that Pillow has opened, and of which it would keep the top 8."""
    if image.format not in ("PNG", "PPM", "JPEG2000") or image.mode not in ("RGB", "RGBA"):
        return None
    codec, _, offset, arguments = image.tile[0]
    if codec == "ppm" and arguments[-1] == 65535:
        file.seek(offset)
        values = np.frombuffer(file.read(), ">u2", 3 * image.width * image.height).astype(np.uint16)
        return Raster(values.reshape(image.height, image.width, 3), 65535)
    if codec != "jpeg2k" and not (codec == "zip" and ";16" in arguments):
        return None
    codecs = _library("imagecodecs", f"A 16-bit colour {image.format}")
    file.seek(0)
    values = (codecs.jpeg2k_decode if codec == "jpeg2k" else codecs.png_decode)(file.read())
    return Raster(values, 65535, is_tagged_alpha=True) if values.itemsize == 2 else None


def read_video(path: Path) -> Iterator[np.ndarray]:
    """Upright frames: RGB, or grey at their own depth. A fault raises `UnreadableImage` after the frames before it."""
    av = _library("av", "Video")
    try:
        with path.open("rb") as file, av.open(file, container_options={"format_whitelist": _CONTAINERS}) as video:
            if not video.streams.video:
                raise UnreadableImage("a video file with no picture in it")
            stream, count, end = video.streams.video[0], 0, 0.0
            check_size(stream.width or 1, stream.height or 1)
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS), "err_detect": "explode"}
            for packet in video.demux():  # sound too, which counts towards the file's length
                end = max(end, ((packet.pts or packet.dts or 0) + (packet.duration or 0)) * (packet.time_base or 0))
                for frame in packet.decode() if packet.stream is stream else ():
                    is_deep_grey = frame.format.name.startswith("gray1")
                    yield np.rot90(frame.to_ndarray(format=None if is_deep_grey else "rgb24"), frame.rotation // 90)
                    count += 1
            length = (video.duration or 0) / av.time_base
            if not count or end + max(_SLACK_SECONDS, 2 / (stream.average_rate or 1)) < length:
                raise UnreadableImage(f"the video is cut short: it has {count:,} frames for its {length:.1f} seconds")
    except (av.FFmpegError, OSError, ValueError) as error:
        raise UnreadableImage(f"a damaged video, or in another format ({getattr(error, 'strerror', error)})") from error


def negative(values: np.ndarray) -> np.ndarray:
    """Black for white, within the type's full range."""
    return 1 - values if values.dtype.kind == "f" else ~values


def _library(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UnreadableImage(f"{purpose} needs another package: pip install {name.replace('_', '-')}") from error
