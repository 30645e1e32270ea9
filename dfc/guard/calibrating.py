"""Renewing a guard's promise on other images."""

import logging
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dfc.data.splits.scenes import THUMBNAIL, near_duplicate_groups
from dfc.errors import DfcError
from dfc.guard.scoring import Judged, judge_inputs
from dfc.guard.state import GuardState
from dfc.ood.conformal import check_enough, images_needed
from dfc.ood.record import Features

log = logging.getLogger(__name__)

_ROWS = 256  # compared with the gallery at a time
_FEWEST_OF_A_CLASS = 5
_MOSTLY_ALARMS = 0.25  # and at least five times the rate


def calibrated(contents: GuardState, inputs: Any, rate: float) -> GuardState:
    """A copy that ranks its scores among those of `inputs`: one image of each scene, and none that it was fitted on."""
    images_needed(rate)
    judged = list(judge_inputs(contents, inputs, contents.false_alarm_rate, THUMBNAIL))
    readable = [one for one in judged if one.verdict.score is not None]
    if len(readable) < len(judged):
        log.warning(f"{len(judged) - len(readable):,} unreadable image(s) are left out.")
    check_enough(len(readable), rate)
    chosen = _one_of_each_scene(_without_training_images(readable, contents, rate))
    check_enough(len(chosen), rate)

    share = np.mean([one.verdict.is_alarm for one in chosen])
    if share > max(_MOSTLY_ALARMS, 5 * contents.false_alarm_rate):
        log.warning(
            f"{share:.0%} of these images are alarms to the present guard, and the new one will accept their like. "
            "That is right for a new site's images of known classes, and wrong for junk or unknown classes."
        )
    if contents.judge.promised_classes:
        log.warning("These images have no labels, so the new guard's rate holds over all classes, and not for each.")
    labels = Counter(one.verdict.label for one in chosen)
    if rare := [name for name in contents.taught if labels[name] < _FEWEST_OF_A_CLASS]:
        log.warning(f"Hardly any of these images look like the taught {', '.join(rare[:5])}, whose alarms will rise.")
    judge = contents.judge.calibrated_on(torch.tensor([one.verdict.score for one in chosen], dtype=torch.float64))
    memory = contents.memory
    if memory is not None:
        spaces = {name: torch.stack([one.spaces[name] for one in chosen]) for name in chosen[0].spaces}
        memory = memory.calibrated_on(replace(contents, judge=judge).layered_judge(), Features.of(spaces), rate)
    return replace(contents, judge=judge, false_alarm_rate=rate, rehearsal=None, memory=memory)


def _without_training_images(judged: list[Judged], contents: GuardState, rate: float) -> list[Judged]:
    """They score lower than new images do, which would then raise too many alarms."""
    features = torch.stack([one.spaces["domain"] for one in judged])
    is_own = torch.cat([contents.gallery.holds(rows) for rows in features.split(_ROWS)]).tolist()
    fresh = [one for one, own in zip(judged, is_own, strict=True) if not own]
    if any(is_own):
        finding = f"{sum(is_own):,} of these {len(judged):,} images are ones that the guard was fitted on"
        # A sample of the training images cannot tell which of the others are training images too.
        if len(fresh) < images_needed(rate) or (contents.gallery.is_sample and sum(is_own) > rate * len(judged) / 10):
            raise DfcError(f"{finding}, on which its rate cannot be set. Calibrate on images that it has never seen.")
        log.warning(f"{finding}, and are left out.")
    return fresh


def _one_of_each_scene(judged: list[Judged]) -> list[Judged]:
    if judged[0].thumbnail is None:  # rows of features, of which only equal ones are known to be one scene
        scenes = np.stack([np.asarray(one.spaces["domain"]) for one in judged])
    else:
        scenes = near_duplicate_groups(np.stack([one.thumbnail for one in judged if one.thumbnail is not None]))
    first_rows = np.sort(np.unique(scenes, axis=0, return_index=True)[1])
    if len(first_rows) < len(judged):
        log.info(f"The {len(judged):,} images show {len(first_rows):,} distinct scenes, and each counts once.")
    return [judged[row] for row in first_rows]
