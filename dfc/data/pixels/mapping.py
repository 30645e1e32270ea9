"""Which bands are red, green and blue, and which values are black and white."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dfc.data.pixels.raster import RGB, PixelType, Raster, UnreadableImage
from dfc.errors import DfcError

ASK_FOR_BANDS = (
    "Use `bands` to say which are red, green and blue, counting from 1: `--bands 4 3 2`, or `--data.bands=[4,3,2]` "
    "in `lightning fit`. A single band gives a grey image."
)


@dataclass(frozen=True)
class PixelMapping:
    """How images of one type become 8-bit RGB. It is chosen once, from training images, and stored with the model.

    Ordinary 8-bit pictures need none, so wherever a mapping is taken, None stands for `by_full_range`.

    Attributes:
        kind: The type of value that it takes: `8-bit`, `integer` or `float`; or `any`, in `UNMAPPED_WITHOUT_TAGS`.
        black: This value and those below it become 0.
        white: This value and those above it become 255.
        bands: Red, green and blue, or one grey band, counted from 1. None takes grey and RGB images as they are.
        band_count: How many bands an image has, if `bands` chooses among them.
        band_names: What the training files call the bands that are shown. A file that has these may order them freely.
        bits: The depth that `black` and `white` are counted in, to which files of other depths are scaled.
        file_bits: The depth that the training files declare, which is never scaled. It is more than `bits` where
            16-bit files hold a shallower camera's values.
        is_rescaled: Whether the training files declare a scale and an offset, so that `black` and `white` have a unit.
        is_inverted: Whether the training files show low values as white. The result is then inverted, last of all.
        follows_tags: If not, files are read as models of dfc 0.2 and a user's own loaders read them.
    """

    kind: str
    black: float
    white: float
    bands: tuple[int, ...] | None = None
    band_count: int | None = None
    band_names: tuple[str, ...] | None = None
    bits: int | None = None
    file_bits: int | None = None
    is_rescaled: bool = False
    is_inverted: bool = False
    follows_tags: bool = True

    def __post_init__(self) -> None:
        for name in ("bands", "band_names"):  # JSON gives lists
            object.__setattr__(self, name, tuple(getattr(self, name) or ()) or None)

    def __str__(self) -> str:
        if not is_mapped(self):
            return "none, and colour profiles and other tags are ignored"
        kind = f"{self.bits}-bit" if self.bits and self.bits == self.file_bits != 16 else self.kind
        low, high = ("white", "black") if self.is_inverted else ("black", "white")
        values = f"{kind} values from {self.black:.10g} ({low}) to {self.white:.10g} ({high})"
        values += " after each file's scale and offset" if self.is_rescaled else ""
        names = f" (named {', '.join(self.band_names)})" if self.band_names else ""
        if self.bands is None:
            return f"{values}, in grey or RGB{names}"
        shown = "band {} of {} as grey" if len(self.bands) == 1 else "bands {} of {} as red, green and blue"
        return f"{values}, with {shown.format(', '.join(map(str, self.bands)), self.band_count)}{names}"

    def shown_bands(self, found: PixelType) -> list[int]:
        """The positions of the bands that it shows of such an image, or none if that lacks them."""
        if named := found.tags.positions(self.band_names or ()):
            return named
        if self._disagrees_with(found.tags.band_names):
            return []
        if self.bands is None:
            return picture_bands(found)
        has_them = self.band_count in (found.bands, found.bands - found.has_alpha)
        return [band - 1 for band in self.bands] if has_them else []

    def misfit(self, found: PixelType) -> str:
        """Why an image of that type cannot be mapped, or nothing."""
        shares_unit = found.tags.is_rescaled and self.is_rescaled
        if (found.kind == self.kind or shares_unit) and self.shown_bands(found):
            return ""
        names = found.tags.band_names
        named = f" whose bands are named {', '.join(names[:20])}" if self._disagrees_with(names) else ""
        return f"{found}{named} does not fit the pixel mapping: {self}"

    def in_own_units(self, values: np.ndarray, found: PixelType) -> np.ndarray:
        """Floats of such an image, as a training file would hold them."""
        bits = found.tags.bits
        if self._mirrors(found):
            values = (2**bits - 1 if bits else 1 if found.kind == "float" else -1) - values
        if self.bits and bits and bits != self.file_bits:
            values = values * ((2**self.bits - 1) / (2**bits - 1))
        return values

    def __call__(self, raster: Raster) -> np.ndarray:
        """uint8 [H, W, 1 to 4], with any transparency last. Missing data, which NaN marks too, is black."""
        found = raster.type
        if misfit := self.misfit(found):
            raise UnreadableImage(misfit)
        shown = self.shown_bands(found)
        values = _as_floats(raster.values[..., shown])
        if raster.missing is not None:
            values[raster.missing[..., shown]] = np.nan
        elif found.kind == "float" and not np.isfinite(values).any():
            raise UnreadableImage("none of its pixels is a finite number")
        is_inverted = self.is_inverted
        if found.tags.is_inverted is not None and not self._mirrors(found):
            is_inverted = found.tags.is_inverted
        ends = (self.white, self.black) if is_inverted else (self.black, self.white)
        colours = _scaled(self.in_own_units(values, found), *ends)
        if not found.has_alpha or found.bands == self.band_count:
            return colours
        return np.dstack([colours, _scaled(_as_floats(raster.values[..., -1]), 0, raster.opaque)])

    def _disagrees_with(self, names: Sequence[str]) -> bool:
        """Whether they are some of its own names but not all. Names of another style say nothing."""
        return set() < set(self.band_names or ()) & set(names) < set(self.band_names or ())

    def _mirrors(self, found: PixelType) -> bool:
        """Whether the image is stored as a negative of the training files. Values with a unit keep their meaning."""
        has_unit = found.tags.is_rescaled and found.tags.bits is None
        return found.tags.is_inverted not in (None, self.is_inverted) and not has_unit


UNMAPPED_WITHOUT_TAGS = PixelMapping("any", 0, 255, follows_tags=False)


def without_tags(mapping: PixelMapping | None) -> PixelMapping:
    """What a mapping, or the lack of one, means in a model that was stored before tags were followed."""
    return UNMAPPED_WITHOUT_TAGS if mapping is None else replace(mapping, follows_tags=False)


def follows_tags(mapping: PixelMapping | None) -> bool:
    """Whether files are converted to what they declare."""
    return mapping is None or mapping.follows_tags


def is_mapped(mapping: PixelMapping | None) -> bool:
    """Whether it chooses bands and a range. If not, images are read `by_full_range`."""
    return mapping not in (None, UNMAPPED_WITHOUT_TAGS)


def picture_bands(found: PixelType) -> list[int]:
    """The positions of its red, green and blue, or of its one grey band; or none, if they are not known."""
    return found.tags.positions(RGB) or list(range(found.bands - found.has_alpha) if found.is_picture else ())


def by_full_range(raster: Raster) -> np.ndarray:
    """The same result without a mapping: values run from 0 to the top of their depth, and floats from 0 to 1."""
    found = raster.type
    if not (shown := picture_bands(found)):
        raise UnreadableImage(needs_bands(found))
    values = raster.values[..., shown + [-1] * found.has_alpha]
    missing = False if raster.missing is None else raster.missing[..., shown]
    np.copyto(values[..., : len(shown)], 0, where=missing)
    if values.dtype != np.uint8:
        white = raster.white or _white_level(values)
        if not 0 <= values.min() <= values.max() <= white:
            raise UnreadableImage(
                f"{values.dtype} pixels lie outside 0 to {white}; fit the model on images of this type"
            )
        values = np.rint(values.astype(np.float32) * (255 / white)).astype(np.uint8)
    if found.tags.is_inverted:
        values[..., : len(shown)] = np.where(missing, 0, ~values[..., : len(shown)])
    return values


def needs_bands(found: PixelType) -> str:
    """Why a model without `bands` cannot read it."""
    return f"{found}; to read it, fit the model with `bands`"


def _white_level(pixels: np.ndarray) -> int:
    """The top of the full range in an array of one image or of many. One that leaves it in doubt is refused."""
    if pixels.dtype.kind == "f":
        return 1
    if pixels.dtype == np.int64:  # NumPy's default type says nothing about the depth
        raise UnreadableImage("int64 pixels have no known range; convert them to uint8 or uint16")
    if 0 < (brightest := int(pixels.max())) <= 255:
        raise UnreadableImage(
            f"{pixels.dtype} pixels no higher than {brightest} would be black as 16-bit values; if they are 8-bit "
            "values, convert them to uint8"
        )
    return 65535


def check_settings(bands: Any, value_range: Any) -> None:
    """Refuse a user's `bands` or `value_range` that no images could fit."""
    if bands is not None and not (_are_numbers(bands, "iu") and len(bands) in (1, 3) and min(bands) >= 1):
        raise DfcError(f"`bands` must be one or three band numbers, not {bands!r}. {ASK_FOR_BANDS}")
    if value_range is None:
        return
    if not (_are_numbers(value_range, "iuf") and len(value_range) == 2 and 0 < np.diff(value_range)[0] < math.inf):
        raise DfcError(f"`value_range` must be two rising numbers, the values of black and white, not {value_range!r}.")


def _are_numbers(given: Any, kinds: str) -> bool:
    return isinstance(given, list | tuple | np.ndarray) and all(np.dtype(type(one)).kind in kinds for one in given)


def _as_floats(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32 if values.itemsize <= 2 else np.float64)


def _scaled(values: np.ndarray, black: float, white: float) -> np.ndarray:
    levels = (values - black) * (255 / (white - black))
    return np.rint(np.fmin(np.fmax(levels, 0), 255)).astype(np.uint8)  # fmax drops NaN
