"""Split-conformal p-values, and how many alarms chance alone explains."""

import math

import torch
from torch import Tensor

from dfc.errors import DfcError

_LOWEST_RATE = 1e-7  # ten million calibration images


def p_values(calibration: Tensor, scores: Tensor) -> Tensor:
    """(1 + #{calibration ≥ score}) / (n + 1)."""
    if torch.compiler.is_exporting():  # ONNX has no sorted search
        as_high = (calibration >= scores[:, None]).sum(dim=1)
    else:
        as_high = len(calibration) - torch.searchsorted(calibration.sort().values, scores.contiguous())
    return (1 + as_high).double() / (calibration.shape[0] + 1)


def discoveries(p: Tensor, calibration_images: int, rate: float) -> Tensor:
    """[N] which to report so that, on average, at most `rate` of the reported ones are false.

    Benjamini-Hochberg with Storey's estimate of the share of true nulls, which holds for conformal p-values (Bates et
    al., arXiv 2104.08279).
    """
    middle = (calibration_images + 1) // 2 / (calibration_images + 1)  # the proof needs a value that p can take
    nulls = (1 + (p >= middle).sum().item()) / (1 - middle)
    ordered = p.sort().values
    passed = ordered[(ordered <= rate * torch.arange(1, len(p) + 1, dtype=p.dtype) / nulls) & (ordered < middle)]
    return p <= (passed.max() if len(passed) else 0)


def images_needed(rate: float) -> int:
    """Below this many calibration images, no p-value can be as small as `rate`."""
    if not 0 < rate < 1:
        raise DfcError(f"The false-alarm rate is a share between 0 and 1, such as 0.05, not {rate}.")
    if rate < _LOWEST_RATE:
        raise DfcError(f"A false-alarm rate of {rate:g} is below the lowest that can be calibrated, {_LOWEST_RATE:g}.")
    count = max(1, math.floor(1 / rate) - 2)
    while 1 / (count + 1) > rate:
        count += 1
    return count


def images_for_ranks(ranks: int, rate: float) -> int:
    """The fewest calibration images with which so many ranks raise an alarm. They waste the least of the rate."""
    return math.ceil(round(ranks / rate, 6)) - 1


def check_enough(calibration_images: int, rate: float) -> None:
    """Refuse a rate that so few calibration images cannot promise."""
    if calibration_images < images_needed(rate):
        raise DfcError(
            f"A false-alarm rate of {rate:g} needs at least {images_needed(rate):,} calibration images, and there "
            f"are {calibration_images:,}, counting each scene or group once. Add images of other subjects, or raise "
            "the rate."
        )


def chance_of_alarms(alarms: int, images: int, calibration_images: int, rate: float) -> float:
    """The probability of this many alarms or more on images from the calibrated source.

    One calibration set's true alarm rate is Beta(r, n + 1 − r), where r of the n + 1 ranks raise an alarm, so the
    count is beta-binomial. A binomial test ignores that spread and fires far too often on large batches.
    """
    from scipy import stats

    shape = _alarming_and_quiet_ranks(calibration_images, rate)
    return float(stats.betabinom.pmf(range(alarms, images + 1), images, *shape).sum().clip(0, 1))


def rate_margin(calibration_images: int, rate: float) -> tuple[float, float]:
    """Where the true alarm rate lies for 95% of calibration sets."""
    from scipy import stats

    low, high = stats.beta.interval(0.95, *_alarming_and_quiet_ranks(calibration_images, rate))
    return float(low), float(high)


def _alarming_and_quiet_ranks(calibration_images: int, rate: float) -> tuple[int, int]:
    ranks = calibration_images + 1
    alarming = sum(rank / ranks <= rate for rank in range(1, ranks))
    return alarming, ranks - alarming
