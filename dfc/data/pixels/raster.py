"""An image's values at any depth and in any number of bands, what its file says of them, and the size limits."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dfc.errors import DfcError

MAX_PIXELS = 80_000_000
MAX_BYTES = 1_000_000_000  # of all bands together
TOO_LARGE = f"past the limit of {MAX_PIXELS:,} pixels or {MAX_BYTES:,} bytes; cut it into tiles or scale it down"
RGB = ("red", "green", "blue")
_FEW_BANDS = 32  # an array's first axis is taken for its channels only below this length


class UnreadableImage(DfcError):
    """The message gives the reason alone; the caller knows which image it was."""


class Tags(NamedTuple):
    """What a file says that its values mean. An array says nothing, and is taken to be like the training images."""

    bits: int | None = None  # the depth whose whole range runs from black to white; values with a unit have none
    is_rescaled: bool = False  # its scale and offset have been applied, even if they changed nothing
    is_inverted: bool | None = None  # its low values are white
    band_names: Sequence[str] = ()  # in lower case

    def positions(self, names: Sequence[str]) -> list[int]:
        """Of the bands with those names, if it has one of each."""
        has_each = all(self.band_names.count(name) == 1 for name in names)
        return [self.band_names.index(name) for name in names] if has_each else []


class ColourCodes(NamedTuple):
    """A colour space by its numbers in ITU-T H.273, as video, HEIC, AVIF and PNG give it."""

    primaries: int
    transfer: int


ColourSpace = bytes | ColourCodes | None  # bytes are an ICC profile


class PixelType(NamedTuple):
    """What decides whether an image fits a mapping."""

    kind: str = "8-bit"  # or "integer", for every other whole-number type, or "float"
    bands: int = 3  # with any transparency
    has_alpha: bool = False
    is_stack: bool = False  # its bands are pages, which may as well be moments or depths
    tags: Tags = Tags()

    @property
    def is_picture(self) -> bool:
        """Whether it is plainly grey or RGB."""
        return self.bands - self.has_alpha in (1, 3) and not self.is_stack

    def __str__(self) -> str:
        if self.is_stack:
            return f"a multi-band or multi-page stack ({self.bands} planes, {self.kind})"
        rescaled = " with a declared scale and offset" if self.tags.is_rescaled else ""
        if self.is_picture:
            return f"{'a float' if self.kind == 'float' else 'an ' + self.kind} image{rescaled}"
        return f"a multi-band image ({self.bands} bands, {self.kind}){rescaled}"


@dataclass(frozen=True)
class Raster:
    """Upright values, with what their file says of them."""

    values: np.ndarray  # [H, W, bands]
    white: int | None = None  # the top of the full range, where the format gives one
    is_tagged_alpha: bool | None = None  # whether its file calls the last band transparency; an array says nothing
    is_stack: bool = False
    tags: Tags = field(default_factory=Tags)
    missing: np.ndarray | None = None  # [H, W, bands] where its file says that there is no data
    colour_space: ColourSpace = None
    depends_on_tags: bool = False  # without them, it may be read otherwise

    @property
    def opaque(self) -> int:
        """The value of a transparency band where it hides nothing."""
        return np.iinfo(self.values.dtype).max if self.values.dtype in (np.uint8, np.uint16) else self.white or 1

    @property
    def type(self) -> PixelType:
        count = self.values.shape[2]
        has_alpha = count == 4 if self.is_tagged_alpha is None else self.is_tagged_alpha and count in (2, 4)
        if has_alpha:  # writers tag any fourth band so, even near infrared; a real one is mostly opaque or clear
            last = self.values[..., -1]
            has_alpha = 2 * (last == self.opaque).sum() >= max((last != 0).sum(), not self.is_tagged_alpha)
        return PixelType(kind_of(self.values.dtype), count, bool(has_alpha), self.is_stack, self.tags)


def kind_of(dtype: np.dtype) -> str:
    """A PixelType's `kind`."""
    return "8-bit" if dtype == np.uint8 else "float" if dtype.kind == "f" else "integer"


def rescaled(values: np.ndarray, scales: Sequence[float], offsets: Sequence[float]) -> np.ndarray:
    """[H, W, bands] in their own units. Whole numbers stay whole, so that arrays of Hounsfield units fit as well."""
    is_narrow = values.dtype.kind != "f" and values.itemsize <= 2 and max(map(abs, scales)) < 2**14
    are_whole = is_narrow and all(float(number).is_integer() for number in (*scales, *offsets))
    result = np.empty(values.shape, np.int32 if are_whole else np.promote_types(values.dtype, np.float32))
    with np.errstate(over="ignore"):  # a mark of missing data may be the type's lowest value
        for band, (scale, offset) in enumerate(zip(scales, offsets, strict=True)):
            result[..., band] = values[..., band] * np.float64(scale) + offset
    return result


def negative(values: np.ndarray) -> np.ndarray:
    """Black for white, within the type's full range."""
    return 1 - values if values.dtype.kind == "f" else ~values


def check_size(width: int, height: int, bytes_per_pixel: int = 1) -> None:
    """Refuse an image that is too large or empty."""
    if width * height > MAX_PIXELS or width * height * bytes_per_pixel > MAX_BYTES:
        raise UnreadableImage(TOO_LARGE)
    if width * height * bytes_per_pixel == 0:
        raise UnreadableImage("it has no pixels")


def bands_last(array: np.ndarray) -> np.ndarray:
    """A user's array as [H, W, bands] in this machine's byte order, if it is an image."""
    if array.dtype.kind not in "biuf":
        raise UnreadableImage(f"{array.dtype} values are not pixels; convert them to integers or floats")
    values = np.asarray(array[..., None] if array.ndim == 2 else array)
    if values.ndim != 3 or (values.shape[2] > 4 and len(values) < min(*values.shape[1:], _FEW_BANDS)):
        fault = "has its channels first" if values.ndim == 3 else "is not an image"
        raise UnreadableImage(f"shape {array.shape} {fault}; give height × width, with any channels last")
    check_size(values.shape[1], len(values), values.shape[2] * values.itemsize)
    return values * np.uint8(255) if values.dtype == bool else values.astype(values.dtype.newbyteorder("="), copy=False)
