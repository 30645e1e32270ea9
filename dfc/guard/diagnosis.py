"""The one diagnosis that a batch's source has changed, which every command and page gives."""

from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from dfc.data.collection import fixed_sample
from dfc.guard.state import GuardState
from dfc.ood.conformal import chance_of_alarms
from dfc.ood.discovery import batch_scores
from dfc.ood.kernel import choose_landmarks
from dfc.ood.precision import full_precision
from dfc.ood.shift import FEWEST_IMAGES, LEVEL, MOST_OF_A_BATCH, Sample, measure_shift, shift_along

SHIFTED = (
    "The source has changed: most of these images differ from the calibration images, as at another site, under "
    "other light or with another camera, or if most are of new classes. If they are of known classes and the "
    "change is to stay, run `dfc guard calibrate` on them, with their labels if you can."
)
MOST_SCENES = 512  # stand for a batch
_NEARLY_ALL = 0.75  # with fewer moved, the others show that the source is as it was, and the moved ones are new


class Change(Enum):
    """How a batch differs from the calibration images as a whole."""

    NONE = auto()
    SLIGHT = auto()  # the features show it, but the guard tolerates it
    SHIFT = auto()


class Seen(NamedTuple):
    """One image of each scene, as the guard judged them."""

    features: Tensor
    labels: Tensor
    scores: Tensor


def are_too_many(state: GuardState, alarms: int, scenes: int, rate: float) -> bool:
    """Whether chance does not explain so many alarms."""
    return chance_of_alarms(alarms, scenes, len(state.scorer.calibration), rate) < LEVEL


@full_precision(torch.device("cpu"))
def diagnose(state: GuardState, seen: Seen, *, has_more_alarms: bool, share: float = 1.0) -> Change:
    """`seen` are this `share` of the batch, and the rest is known not to have moved."""
    if state.calibration is None or len(seen.labels) < FEWEST_IMAGES:
        return Change.NONE
    rows = fixed_sample(len(seen.labels), MOST_SCENES)
    seen, scorer, usual = Seen(*(part[rows] for part in seen)), state.scorer, calibration_sample(state)
    batch, known = sample_of(state, seen), state.learnt.take(state.learnt.one_of_each_scene())
    known = known.take(choose_landmarks(known.labels, 2 * MOST_SCENES))
    pool, alone = torch.cat([scorer.frozen(state.calibration), seen.features]), torch.cat([usual.scores, seen.scores])
    # One direction shows the faintest common change. The kernel also shows one in which each class goes its own way.
    witness = batch_scores(scorer.geometry, known.features, known.labels, pool, alone)
    shifts = [measure_shift(usual, batch), shift_along(usual, batch, witness)]
    moved = max((share * shift.share for shift in shifts if shift.chance <= LEVEL / len(shifts)), default=0)
    if has_more_alarms or shifts[0].is_felt:
        return Change.SHIFT if moved >= _NEARLY_ALL else Change.NONE
    return Change.SLIGHT if moved >= MOST_OF_A_BATCH else Change.NONE


def sample_of(state: GuardState, seen: Seen) -> Sample:
    """As the tests for a shift take them."""
    return Sample(state.scorer.geometry.directions(seen.features), seen.labels, seen.scores)


def calibration_sample(state: GuardState) -> Sample:
    """What a batch is compared with."""
    scored = state.scored_calibration
    return sample_of(state, Seen(state.scorer.frozen(state.calibration_features()), scored.labels, scored.scores))
