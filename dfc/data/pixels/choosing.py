"""Choosing a pixel mapping from the profiles of training images."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from dfc.data.pixels.mapping import ASK_FOR_BANDS, PixelMapping, check_settings
from dfc.data.pixels.profiles import Profile
from dfc.data.pixels.raster import RGB, PixelType, Tags
from dfc.errors import DfcError

_TAIL = 0.02  # of the images at each end, such as overexposed ones, which do not count towards the range
_FEWEST_LEVELS = 8  # of grey, in a typical image. With fewer than twice as many, a narrower range is tried
_CAMERA_BITS = (12, 14, 16)  # what a 16-bit file may hold
_ASK_FOR_RANGE = "`--value-range BLACK WHITE`, or `--data.value_range=[BLACK,WHITE]` in `lightning fit`"

Choice = TypeVar("Choice", bound=Hashable)


def choose_mapping(
    profiles: dict[str, Profile], bands: Sequence[int] | None = None, value_range: Sequence[float] | None = None
) -> PixelMapping | None:
    """The mapping for the commonest type among training images, which are given by name."""
    check_settings(bands, value_range)
    plain = {name: profile.type._replace(tags=Tags()) for name, profile in profiles.items()}
    usual = _commonest(plain.values())
    alike = {name: profile for name, profile in profiles.items() if plain[name] == usual}
    example, tags = next(iter(alike)), [profile.type.tags for profile in alike.values()]
    names = _commonest(one.band_names for one in tags)
    mapping = _with_bands(usual._replace(tags=Tags(band_names=names)), bands, example)
    if usual.kind == "8-bit" and mapping.bands is None and value_range is None:
        _refuse_dark_minority(profiles, example)
        return None
    mapping = replace(
        mapping,
        is_rescaled=any(one.is_rescaled for one in tags),
        is_inverted=_commonest(bool(one.is_inverted) for one in tags),
    )
    if usual.kind == "8-bit":
        return mapping if value_range is None else _with_range(mapping, value_range)
    mapping = _with_depth(mapping, alike)
    ranges = _ranges(mapping, profiles)
    if value_range is None:
        return _with_contrast(mapping, ranges)
    _refuse_flattening(value_range, ranges)
    return _with_range(mapping, value_range)


def _commonest(choices: Iterable[Choice]) -> Choice:
    return Counter(choices).most_common(1)[0][0]


def _with_range(mapping: PixelMapping, ends: Sequence[float]) -> PixelMapping:
    return replace(mapping, black=float(ends[0]), white=float(ends[1]))


def _with_bands(usual: PixelType, bands: Sequence[int] | None, example: str) -> PixelMapping:
    """A mapping of the bands that were asked for, or else of those that the files name as red, green and blue."""
    if bands is None and not usual.is_picture:
        bands = [position + 1 for position in usual.tags.positions(RGB)]
        if not bands:
            pages = " If they are frames, save each as a file. If they are bands:" if usual.is_stack else ""
            raise DfcError(f"{example} is {usual}.{pages} {ASK_FOR_BANDS}")
    if bands is not None and max(bands) > usual.bands:
        raise DfcError(f"`bands` names band {max(bands)}, but {example} has {usual.bands}.")
    chosen = (None, None) if bands is None else (tuple(map(int, bands)), usual.bands)
    mapping = PixelMapping(usual.kind, 0, 255, *chosen)
    names = tuple(usual.tags.band_names[at] for at in mapping.shown_bands(usual)) if usual.tags.band_names else ()
    return replace(mapping, band_names=names) if all(names) and usual.tags.positions(names) else mapping


def _with_depth(mapping: PixelMapping, profiles: dict[str, Profile]) -> PixelMapping:
    """Counted in the commonest depth, unless the values have a unit or a sign."""
    declared = _commonest(profile.type.tags.bits for profile in profiles.values())
    if mapping.kind != "integer" or (declared is None and mapping.is_rescaled):
        return mapping
    if declared not in (None, 16):
        return replace(mapping, bits=declared, file_bits=declared)
    ranges = _ranges(mapping, {name: one for name, one in profiles.items() if one.type.tags.bits == declared})
    low, high = _rounded_range(ranges[:, :2], unit=1)
    bits = next((bits for bits in _CAMERA_BITS if low >= 0 and high < 2**bits), None)
    return replace(mapping, bits=bits, file_bits=bits and 16)


def _ranges(mapping: PixelMapping, profiles: dict[str, Profile]) -> np.ndarray:
    """[N, 5] in the mapping's units: each fitting image's range, that of its content, and its contrast in one band."""
    rows = []
    for found, ranges, *_ in profiles.values():
        if not mapping.misfit(found):
            shown = mapping.in_own_units(np.array(ranges)[mapping.shown_bands(found)], found)
            if len(shown := shown[np.isfinite(shown).all(axis=1)]):
                whole, content = shown[:, :2], shown[:, 2:]
                rows.append((whole.min(), whole.max(), content.min(), content.max(), np.ptp(content, axis=1).max()))
    return np.array(rows or [(0.0,) * 5])


def _with_contrast(mapping: PixelMapping, ranges: np.ndarray) -> PixelMapping:
    """With the range of nearly all values, or that of the images' content if a typical image would be flat."""
    unit, contrasts = int(mapping.kind == "integer"), ranges[ranges[:, 4] > 0, 4]
    typical = np.median(contrasts) if len(contrasts) else math.inf
    for ends in (ranges[:, :2], ranges[:, 2:4]):
        black, white = _rounded_range(ends, unit)
        if (levels := 255 * typical / (white - black)) >= 2 * _FEWEST_LEVELS:
            break
    if levels < _FEWEST_LEVELS:
        low, high = np.median(ranges[:, 2:4], axis=0)
        raise DfcError(
            f"The training images' values run from {black:.6g} to {white:.6g}, but a typical image holds only "
            f"{low:.6g} to {high:.6g}, and would keep about {math.ceil(levels)} of 256 grey levels. Some images are "
            "far brighter or darker than the rest, or have a fill value for missing data. Give the value range that "
            f"matters, outside which values are clipped: {_ASK_FOR_RANGE}."
        )
    return _with_range(mapping, (black, white))


def _rounded_range(ends: np.ndarray, unit: int) -> tuple[float, float]:
    """What nearly all lie in, widened to round binary numbers: 12-bit data that fills its range gives 4,095."""
    low, high = np.quantile(ends[:, 0], _TAIL, method="higher"), np.quantile(ends[:, 1], 1 - _TAIL, method="lower")
    # Zero stays black unless that wastes most grey levels, as on thermal images.
    if 0 <= low <= high / 2 or low >= high:
        low = min(low, 0)
    high = high + unit if high > low else low + 1 + unit
    step = max(unit, 2.0 ** math.floor(math.log2(high - low)) / 4)
    return math.floor(low / step) * step, math.ceil(high / step) * step - unit


def _refuse_flattening(value_range: Sequence[float], ranges: np.ndarray) -> None:
    """A range that shows nothing of any image was most likely given in another unit."""
    (black, white), ends = value_range, ranges[:, :2]
    if np.ptp(ends, axis=1).any() and 255 * np.ptp(ends.clip(black, white), axis=1).max() < white - black:
        raise DfcError(
            f"A `value_range` of {black:.6g} to {white:.6g} would leave every image blank: their values run from "
            f"{ends.min():.6g} to {ends.max():.6g}, after any scale and offset that the files declare."
        )


def _refuse_dark_minority(profiles: dict[str, Profile], example: str) -> None:
    """A few deep images among 8-bit ones are read by their full range, unless that would leave them nearly black."""
    deep = {name: one for name, one in profiles.items() if one.type.kind == "integer" and not one.fault}
    ranges = _ranges(PixelMapping("integer", 0, 65535, bits=16, file_bits=16), deep)
    if deep and (white := _rounded_range(ranges[:, :2], unit=1)[1]) < 2**14:
        raise DfcError(
            f"Most images are 8-bit, such as {example}, but {len(deep):,} hold 16-bit values up to {white:.0f}, such "
            f"as {next(iter(deep))}. No single pixel mapping fits both: convert or remove one kind."
        )
