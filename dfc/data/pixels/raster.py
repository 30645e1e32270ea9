"""An image's values as they are stored, at any depth and in any number of bands, and the limits on its size."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dfc.errors import DfcError

MAX_PIXELS = 80_000_000
MAX_BYTES = 1_000_000_000  # of all bands together
TOO_LARGE = f"past the limit of {MAX_PIXELS:,} pixels or {MAX_BYTES:,} bytes; cut it into tiles or scale it down"
_TAIL = 0.001  # of a band's pixels at each end, such as hot ones, which do not count towards its range
_FEW_BANDS = 32  # an array's first axis is taken for its channels only below this length
_SAMPLED_SIDE = 256
_LOW_FILL, _HIGH_FILL = -999, 65535  # an extreme value beyond these marks missing data, as -9999 does


class UnreadableImage(DfcError):
    """The message gives the reason alone; the caller knows which image it was."""


class PixelType(NamedTuple):
    """What decides whether an image fits a mapping."""

    kind: str = "8-bit"  # or "integer", for every other whole-number type, or "float"
    bands: int = 3  # with any transparency
    has_alpha: bool = False
    is_stack: bool = False  # its bands are pages, which may as well be moments or depths

    @property
    def is_picture(self) -> bool:
        """Whether it is plainly grey or RGB."""
        return self.bands - self.has_alpha in (1, 3) and not self.is_stack

    def __str__(self) -> str:
        if self.is_stack:
            return f"a multi-band or multi-page stack ({self.bands} planes, {self.kind})"
        if self.is_picture:
            return f"{'a float' if self.kind == 'float' else 'an ' + self.kind} image"
        return f"a multi-band image ({self.bands} bands, {self.kind})"


@dataclass(frozen=True)
class Raster:
    """Upright values, with what their file says of them."""

    values: np.ndarray  # [H, W, bands]
    white: int | None = None  # the top of the full range, where the format gives one
    is_tagged_alpha: bool | None = None  # whether its file calls the last band transparency; an array says nothing
    is_stack: bool = False
    no_data: float | None = None

    @property
    def opaque(self) -> int:
        """The value of a transparency band where it hides nothing."""
        return np.iinfo(self.values.dtype).max if self.values.dtype in (np.uint8, np.uint16) else self.white or 1

    @property
    def type(self) -> PixelType:
        dtype, count = self.values.dtype, self.values.shape[2]
        kind = "8-bit" if dtype == np.uint8 else "float" if dtype.kind == "f" else "integer"
        has_alpha = count == 4 if self.is_tagged_alpha is None else self.is_tagged_alpha and count in (2, 4)
        if has_alpha:  # writers tag any fourth band so, even near infrared; a real one is mostly opaque or clear
            last = self.values[..., -1]
            has_alpha = 2 * (last == self.opaque).sum() >= max((last != 0).sum(), not self.is_tagged_alpha)
        return PixelType(kind, count, bool(has_alpha), self.is_stack)

    def ranges(self) -> list[list[float]]:
        """Each band's lowest and highest ordinary value, or NaN if it has none."""
        rows, columns = (max(1, side // _SAMPLED_SIDE) for side in self.values.shape[:2])
        ranges = []
        for band in np.moveaxis(self.values[::rows, ::columns], 2, 0):
            values = band[np.isfinite(band) & (band != self.no_data)].astype(float)
            values = values[(values > values.min(initial=_LOW_FILL)) & (values < values.max(initial=_HIGH_FILL))]
            ranges.append(np.quantile(values if values.size else np.nan, [_TAIL, 1 - _TAIL], method="nearest").tolist())
        return ranges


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
