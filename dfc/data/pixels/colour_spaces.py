"""From the colour space that a file declares to sRGB, which untagged images are taken to be in."""

import io
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import TypeVar

import numpy as np
from PIL import Image, ImageCms, ImageFilter

from dfc.data.pixels.formats import library
from dfc.data.pixels.raster import ColourCodes, ColourSpace, Raster

Pixels = TypeVar("Pixels", bound=Image.Image | Raster)
Conversion = Callable[[Image.Image], Image.Image]

_SAME_LEVELS = 2  # by which the many editions of the sRGB profile differ
_EXACT = ImageCms.Flags.NOOPTIMIZE  # its shortcuts lose the shadows of grey and of 16-bit images
_PQ, _HLG = 16, 18
_BT_2020, _DISPLAY_P3 = 9, 12
_TO_SRGB = {  # of linear light, by primaries
    _BT_2020: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    _DISPLAY_P3: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]],
}
_WHITE_NITS = 203  # of white paper in HDR, by ITU-R BT.2408
_KNEE = 0.8  # of that white. Above it, light is compressed so that highlights keep some detail
_TABLE_SIDE = 65


def needs_conversion(image: Image.Image | Raster) -> bool:
    """Whether `to_srgb` would change it."""
    return _conversion_of(image) is not None


def differs_from_srgb(codes: ColourCodes) -> bool:
    """Whether they stand for wide colours or HDR."""
    return codes.primaries in _TO_SRGB or codes.transfer in (_PQ, _HLG)


def declared_as(codes: ColourCodes, image: Image.Image) -> Image.Image:
    """The same image, marked as a HEIC is. An ICC profile beside the codes is only for viewers that lack HDR."""
    image.info.pop("icc_profile", None)
    image.info["nclx_profile"] = {"color_primaries": codes.primaries, "transfer_characteristics": codes.transfer}
    return image


def to_srgb(image: Pixels) -> Pixels:
    """With its transparency. A profile that is damaged, or is for other bands, is ignored, as viewers ignore it."""
    if (convert := _conversion_of(image)) is None:
        return image
    return _raster_in_srgb(image, convert) if isinstance(image, Raster) else _picture_in_srgb(image, convert)  # type: ignore[return-value]


def _conversion_of(image: Image.Image | Raster) -> Conversion | None:
    if isinstance(image, Image.Image):
        codes = image.info.get("nclx_profile")
        declared = codes and ColourCodes(codes["color_primaries"], codes["transfer_characteristics"])
        return _conversion(image.info.get("icc_profile") or declared or None, _colour_mode(image))
    if image.colour_space is None or not image.type.is_picture or image.tags.is_inverted:
        return None
    has_full_range = image.values.dtype == np.uint8 or (image.values.dtype == np.uint16 and image.tags.bits == 16)
    return _conversion(image.colour_space, "RGB" if image.values.shape[2] > 2 else "L") if has_full_range else None


def _colour_mode(image: Image.Image) -> str:
    return "CMYK" if image.mode == "CMYK" else "L" if Image.getmodebase(image.mode) == "L" else "RGB"


def _picture_in_srgb(image: Image.Image, convert: Conversion) -> Image.Image:
    mode, opened = _colour_mode(image), image.convert("RGBA") if image.has_transparency_data else image
    converted = convert(opened.convert(mode))
    converted.info = {}  # or it would be converted again
    if image.has_transparency_data:
        converted.putalpha(opened.getchannel("A"))
    return converted


def _raster_in_srgb(raster: Raster, convert: Conversion) -> Raster:
    values, count = raster.values.copy(), 3 if raster.values.shape[2] > 2 else 1
    colours = np.ascontiguousarray(values[..., :3] if count == 3 else values[..., 0])
    if values.dtype == np.uint8:
        converted = np.asarray(convert(Image.fromarray(colours)))
    else:
        codecs = library("imagecodecs", "A 16-bit image with a colour profile")
        options = {"colorspace": "rgb" if count == 3 else "gray", "outcolorspace": "rgb", "flags": int(_EXACT)}
        converted = codecs.cms_transform(colours, raster.colour_space, codecs.cms_profile("srgb"), **options)
    values[..., :count] = converted[..., :count]
    return replace(raster, values=values, colour_space=None)


@lru_cache(maxsize=32)
def _conversion(space: ColourSpace, mode: str) -> Conversion | None:
    """From 8-bit images of that mode to RGB. None if there is nothing to do."""
    if isinstance(space, ColourCodes):
        if not differs_from_srgb(space):
            return None
        table = _lookup_table(space)
        return lambda image: image.convert("RGB").filter(table)
    if not isinstance(space, bytes):
        return None
    flags = _EXACT if mode == "L" else ImageCms.Flags.NONE
    try:
        transform = ImageCms.buildTransform(io.BytesIO(space), ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags)
    except ImageCms.PyCMSError:
        return None
    probe = Image.fromarray(np.rint(255 * _colour_grid(9)).astype(np.uint8)[None]).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    if np.abs(change).max() <= _SAME_LEVELS:
        return None
    if mode != "L":
        return transform.apply
    levels = np.asarray(transform.apply(Image.linear_gradient("L")))[:, 0, 1].tolist()
    return lambda image: image.point(levels).convert("RGB")


def _colour_grid(side: int) -> np.ndarray:
    """[side³, 3] from 0 to 1, with red changing fastest."""
    return np.indices((side,) * 3).reshape(3, -1).T[:, ::-1] / (side - 1)


def _lookup_table(codes: ColourCodes) -> ImageFilter.Color3DLUT:
    light = _light(_colour_grid(_TABLE_SIDE), codes.transfer)
    light = (light @ np.transpose(_TO_SRGB.get(codes.primaries, np.eye(3)))).clip(min=0)
    if codes.transfer in (_PQ, _HLG):
        excess = (light - _KNEE).clip(min=0)
        light = np.minimum(light, _KNEE) + (1 - _KNEE) * excess / (excess + 1 - _KNEE)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(_TABLE_SIDE, signal.astype(np.float32))


def _light(signal: np.ndarray, transfer: int) -> np.ndarray:
    """What a display gives, with white at 1. PQ and HLG follow ITU-R BT.2100, the latter at 1,000 nits."""
    if transfer == _PQ:
        root = signal ** (1 / 78.84375)
        return ((root - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610) * 10000 / _WHITE_NITS
    if transfer == _HLG:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        return scene * (scene @ [0.2627, 0.6780, 0.0593])[:, None] ** 0.2 * 1000 / _WHITE_NITS
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
