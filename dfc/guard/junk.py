"""Junk among a source's images. It stays an alarm, and the rate pays for it, unless the user says otherwise."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, get_args

import numpy as np

from dfc.data.manifest import BLANK, FOREIGN, JUNK, NO_FLAG, Manifest, are_junk
from dfc.errors import DfcError
from dfc.guard.blank import BlankRule
from dfc.guard.inputs import Encoded, list_names

log = logging.getLogger(__name__)

JunkChoice = Literal["alarm", "drop", "genuine"]
REMEDY = (
    "If they belong to your source, as night frames or black and white scans may, add `--junk genuine`, and the guard "
    "accepts as many as its rate needs. If they do not, add `--junk drop`. In Python the argument is `junk`."
)
_MOST_NAMED = 5


def check_choice(junk: str) -> None:
    """Refuse a mistyped one before any network runs."""
    if junk not in get_args(JunkChoice):
        raise DfcError(f"`junk` is one of {', '.join(get_args(JunkChoice))}, not {junk!r}.")


def count_fixed_alarms(share: float, calibrating: int, seed: int) -> int:
    """How many calibration images stand for the `share` of a source that is always an alarm, beside the others.

    Counting them in the calibration part would miss most, since equal black frames are one scene. The number is
    rounded at random, so that it is right on average.
    """
    return math.floor(calibrating * share / (1 - share) + np.random.RandomState(seed).random_sample())


def can_pay_for(share: float, calibrating: int, rate: float, seed: int) -> bool:
    """Whether a threshold is left that catches anything, once the rate has paid for that share."""
    if share >= rate:
        return False
    fixed = count_fixed_alarms(share, calibrating, seed)
    return not fixed or (1 + fixed) / (1 + fixed + calibrating) <= rate


def junk_shares(labels: np.ndarray, is_junk: np.ndarray, classes: int) -> list[float]:
    """Of each class's images."""
    junk, sizes = (np.bincount(own, minlength=classes)[:classes] for own in (labels[is_junk], labels))
    return (junk / (1 + sizes)).tolist()


def settle_junk(
    images: Encoded, prepared: Callable[[Encoded], Encoded], choice: JunkChoice, rate: float, seed: int
) -> tuple[Encoded, BlankRule]:
    """The `prepared` images without the junk, or without its flags, as chosen; and the rule for blank frames."""

    def is_affordable(manifest: Manifest) -> bool:
        is_junk = are_junk(manifest.flags)
        calibrating = len(set(manifest.scenes[(manifest.parts == "calibration") & ~is_junk]))
        return can_pay_for(is_junk.mean(), calibrating, rate, seed)

    result, rule = prepared(images), BlankRule()
    while choice == "drop" and (is_junk := are_junk(result.manifest.flags)).any():
        images = images.without(is_junk, "are junk, and are dropped as you asked")
        result = prepared(images)  # junk hides other junk, and has shaped the split
        if is_affordable(result.manifest):
            break
    if choice == "genuine" and not is_affordable(as_genuine(result, rule).manifest):
        rule = BlankRule(levels=None)
    result = as_genuine(result, rule) if choice == "genuine" else result
    if not is_affordable(result.manifest):
        raise too_much_junk(result.found.images.names, result.manifest.flags, rate, REMEDY)
    return result, rule


def as_genuine(images: Encoded, rule: BlankRule) -> Encoded:
    """Without the flags of foreign images, nor those of blank frames if the `rule` lets them pass."""
    cleared = [FOREIGN, JUNK, *([BLANK] if rule.levels is None else [])]
    flags = np.where(np.isin(images.manifest.flags, cleared), NO_FLAG, images.manifest.flags)
    return replace(images, manifest=replace(images.manifest, flags=flags))


def too_much_junk(names: np.ndarray, flags: np.ndarray, rate: float, remedy: str) -> DfcError:
    """The refusal, which names the first files."""
    junk = names[are_junk(flags)]
    kinds = [words for flag, words in ((BLANK, "blank"), (JUNK, "plainly foreign to the others")) if flag in flags]
    more = f" and {len(junk) - _MOST_NAMED:,} more, which `dfc data audit` lists" if len(junk) > _MOST_NAMED else ""
    return DfcError(
        f"{len(junk):,} of {len(names):,} image(s) are {' or '.join(kinds)}: {', '.join(junk[:_MOST_NAMED])}{more}. "
        f"They would use up the alarms that a rate of {100 * rate:g}% allows for so many images, and the guard would "
        f"accept such junk.\n{remedy}"
    )


def log_flags(manifest: Manifest, flags: Sequence[str], consequence: str) -> None:
    """List the images that have one of these flags."""
    if len(names := manifest.collection.images.names[np.isin(manifest.flags, flags)]):
        finding = f"{len(names):,} of {len(manifest.flags):,} image(s) are blank, or foreign to the others"
        log.warning(list_names(f"{finding}, {consequence}", names))
