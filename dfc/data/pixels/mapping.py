"""Which bands are red, green and blue, and which values are black and white."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dfc.data.pixels.raster import PixelType, Raster, UnreadableImage
from dfc.errors import DfcError

_TAIL = 0.02  # of the images at each end, such as overexposed ones, which do not count towards the range
_ASK_FOR_BANDS = (
    "Use `bands` to say which are red, green and blue, counting from 1: `--bands 4 3 2`, or `--data.bands=[4,3,2]` "
    "in `lightning fit`. A single band gives a grey image."
)


class Profile(NamedTuple):
    """What is remembered of an image's values."""

    type: PixelType = PixelType()
    ranges: Sequence[Sequence[float]] = ()
    fault: str = ""  # why it cannot be read without a mapping


ORDINARY = Profile()  # an 8-bit picture's


@dataclass(frozen=True)
class PixelMapping:
    """How images of one type become 8-bit RGB. It is chosen once, from training images, and stored with the model.

    Ordinary 8-bit pictures need none, so wherever a mapping is taken, None stands for `by_full_range`.

    Attributes:
        kind: The type of value that it takes: `8-bit`, `integer` or `float`.
        black: This value and those below it become 0.
        white: This value and those above it become 255.
        bands: Red, green and blue, or one grey band, counted from 1. None takes grey and RGB images as they are.
        band_count: How many bands an image has, if `bands` chooses among them.
    """

    kind: str
    black: float
    white: float
    bands: tuple[int, ...] | None = None
    band_count: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "bands", self.bands and tuple(self.bands))  # JSON gives a list

    def __str__(self) -> str:
        values = f"{self.kind} values from {self.black:.10g} (black) to {self.white:.10g} (white)"
        if self.bands is None:
            return f"{values}, in grey or RGB"
        shown = "band {} of {} as grey" if len(self.bands) == 1 else "bands {} of {} as red, green and blue"
        return f"{values}, with {shown.format(', '.join(map(str, self.bands)), self.band_count)}"

    def misfit(self, found: PixelType) -> str:
        """Why an image of that type cannot be mapped, or nothing."""
        has_bands = self.band_count in (found.bands, found.bands - found.has_alpha) if self.bands else found.is_picture
        return "" if found.kind == self.kind and has_bands else f"{found} does not fit the pixel mapping: {self}"

    def __call__(self, raster: Raster) -> np.ndarray:
        """uint8 [H, W, 1 to 4], with any transparency last. NaN, which marks missing data, is black."""
        found = raster.type
        if misfit := self.misfit(found):
            raise UnreadableImage(misfit)
        has_alpha = found.has_alpha and found.bands != self.band_count
        values = raster.values[..., np.subtract(self.bands, 1) if self.bands else slice(found.bands - has_alpha)]
        if found.kind == "float" and not np.isfinite(values).any():
            raise UnreadableImage("none of its pixels is a finite number")
        colours = _scaled(values, self.black, self.white)
        return np.dstack([colours, _scaled(raster.values[..., -1], 0, raster.opaque)]) if has_alpha else colours


def by_full_range(raster: Raster) -> np.ndarray:
    """The same result without a mapping: 16-bit values run from 0 to 65,535, and floats from 0 to 1."""
    values = raster.values
    if not raster.type.is_picture:
        raise UnreadableImage(f"{raster.type}; to read it, fit the model with `bands`")
    if values.dtype == np.uint8:
        return values
    white = raster.white or _white_level(values)
    if not 0 <= values.min() <= values.max() <= white:
        raise UnreadableImage(f"{values.dtype} pixels lie outside 0 to {white}; fit the model on images of this type")
    return np.rint(values.astype(np.float32) * (255 / white)).astype(np.uint8)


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


def choose_mapping(
    profiles: dict[str, Profile], bands: Sequence[int] | None = None, value_range: Sequence[float] | None = None
) -> PixelMapping | None:
    """The mapping for the commonest type among training images, which are given by name."""
    check_settings(bands, value_range)
    ((usual, _),) = Counter(profile.type for profile in profiles.values()).most_common(1)
    example = next(name for name, profile in profiles.items() if profile.type == usual)
    if bands is None and not usual.is_picture:
        pages = " If they are frames, save each as a file. If they are bands:" if usual.is_stack else ""
        raise DfcError(f"{example} is {usual}.{pages} {_ASK_FOR_BANDS}")
    if bands is not None and max(bands) > usual.bands:
        raise DfcError(f"`bands` names band {max(bands)}, but {example} has {usual.bands}.")
    if usual.kind == "8-bit" and bands is None and value_range is None:
        _refuse_dark_minority(profiles, example)
        return None
    chosen = (None, None) if bands is None else (tuple(map(int, bands)), usual.bands)
    if value_range is None and usual.kind != "8-bit":
        unscaled = PixelMapping(usual.kind, 0, 1, *chosen)
        value_range = _usual_range([one for one in profiles.values() if not unscaled.misfit(one.type)], bands)
    black, white = (0, 255) if value_range is None else value_range
    return PixelMapping(usual.kind, float(black), float(white), *chosen)


def check_settings(bands: Any, value_range: Any) -> None:
    """Refuse a user's `bands` or `value_range` that no images could fit."""
    if bands is not None and not (_are_numbers(bands, "iu") and len(bands) in (1, 3) and min(bands) >= 1):
        raise DfcError(f"`bands` must be one or three band numbers, not {bands!r}. {_ASK_FOR_BANDS}")
    if value_range is None:
        return
    if not (_are_numbers(value_range, "iuf") and len(value_range) == 2 and 0 < np.diff(value_range)[0] < math.inf):
        raise DfcError(f"`value_range` must be two rising numbers, the values of black and white, not {value_range!r}.")


def _are_numbers(given: Any, kinds: str) -> bool:
    return isinstance(given, list | tuple | np.ndarray) and all(np.dtype(type(one)).kind in kinds for one in given)


def _usual_range(profiles: list[Profile], bands: Sequence[int] | None) -> tuple[float, float]:
    """What nearly all values lie in, widened to round binary numbers: 12-bit data that fills its range gives 4,095."""
    spans = []
    for found, ranges, _ in profiles:
        shown = np.array(ranges)[np.subtract(bands, 1) if bands is not None else slice(found.bands - found.has_alpha)]
        if np.isfinite(shown).any():
            spans.append((np.nanmin(shown), np.nanmax(shown)))
    lows, highs = np.transpose(spans or [(0, 0)])
    low, high = np.quantile(lows, _TAIL, method="higher"), np.quantile(highs, 1 - _TAIL, method="lower")
    unit = int(profiles[0].type.kind == "integer")
    # Zero stays black unless that wastes most grey levels, as on thermal images.
    if 0 <= low <= high / 2 or low >= high:
        low = min(low, 0)
    high = high + unit if high > low else low + 1 + unit
    step = max(unit, 2.0 ** math.floor(math.log2(high - low)) / 4)
    return math.floor(low / step) * step, math.ceil(high / step) * step - unit


def _refuse_dark_minority(profiles: dict[str, Profile], example: str) -> None:
    """A few deep images among 8-bit ones are read by their full range, unless that would leave them nearly black."""
    deep = {name: one for name, one in profiles.items() if one.type.kind == "integer" and not one.fault}
    if deep and (white := _usual_range(list(deep.values()), None)[1]) < 2**14:
        raise DfcError(
            f"Most images are 8-bit, such as {example}, but {len(deep):,} hold 16-bit values up to {white:.0f}, such "
            f"as {next(iter(deep))}. No single pixel mapping fits both: convert or remove one kind."
        )


def _scaled(values: np.ndarray, black: float, white: float) -> np.ndarray:
    exact: Any = np.float32 if values.itemsize <= 2 else np.float64
    levels = (values.astype(exact) - black) * (255 / (white - black))
    return np.rint(np.fmin(np.fmax(levels, 0), 255)).astype(np.uint8)  # fmax drops NaN
