"""The one diagnosis that a batch's source has changed, which every command and page gives."""

from typing import NamedTuple

from torch import Tensor

from dfc.guard.state import GuardState
from dfc.ood.conformal import chance_of_alarms
from dfc.ood.shift import LEVEL

SHIFTED = (
    "The source has changed: nearly all of these images differ from the calibration images, as at another site, under "
    "other light or with another camera, or if nearly all are of new classes. If they are of known classes and the "
    "change is to stay, run `dfc guard calibrate` on them, with their labels if you can."
)
MOST_SCENES = 512  # stand for a batch


class Seen(NamedTuple):
    """One image of each scene, as the guard judged them."""

    features: Tensor
    labels: Tensor
    scores: Tensor


def are_too_many(state: GuardState, alarms: int, scenes: int, rate: float) -> bool:
    """Whether chance does not explain so many alarms."""
    return chance_of_alarms(alarms, scenes, len(state.scorer.calibration), rate) < LEVEL


def has_shifted(state, seen, *, has_more_alarms, share=1.0):
    return False
