"""From plain scores to a scorer's final decision: its allowances, its calibration and its classes' own ranks.

The guard and the trials behind its forecast share this, so that the forecast is of the same decision.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dfc.guard.allowances import Allowances, Scored
from dfc.guard.scorer import Scorer
from dfc.guard.state import GuardState
from dfc.ood.conformal import images_needed
from dfc.ood.remoteness import FARTHEST_CLASS
from dfc.ood.surprise import TAIL_SHARE

_ROOM = 1.5  # times a class's high remoteness, since a tenth of its images lie beyond that


class Labelled(NamedTuple):
    """Images of known classes, scored with no allowance by a detector that has not learnt them."""

    scored: Scored
    labels: Tensor


def set_thresholds(scorer: Scorer, state: GuardState, held_out: Labelled, calibration: Labelled) -> None:
    """`held_out` are learnt images of the classes that need an allowance or ranks."""
    scorer.allowances, classes = Allowances(), calibration.scored.logits.shape[1]
    if len(held_out.labels):
        scorer.allowances.factors = torch.ones(classes, dtype=torch.float64)
        scorer.allowances.limits = torch.stack([_limit(held_out, label) for label in range(classes)])
    held_out, own = (part._replace(scored=scorer.allowances(part.scored)) for part in (held_out, calibration))

    pools, for_any_label = {}, set()
    for label in range(len(state.classes)):
        is_taught = label >= state.fitted_classes
        if state.per_class and (pool := _calibrated_pool(own, label, state)) is not None:
            pools[label] = pool
            for_any_label.add(label)
        elif is_taught and (pool := _taught_pool([held_out, own], label, state.false_alarm_rate)) is not None:
            pools[label] = pool
        elif len(scores := held_out.scored.scores[_are_sheltered(held_out, label)]) > 1:
            scorer.allowances.factors[label] = (scorer.high_score / _high(scores)).clamp(max=1)
    scorer.class_ranks.fit(pools, for_any_label)
    scorer.calibration = with_fixed_alarms(scorer.allowances(calibration.scored).scores, state.fixed_alarms)


def with_fixed_alarms(scores: Tensor, count: int) -> Tensor:
    """Images that are alarms whatever the threshold have an infinite score, so the rate pays for them."""
    return torch.cat([scores, scores.new_full((count,), torch.inf)])


def _high(values: Tensor) -> Tensor:
    """What a tenth of them pass. Of two or more, it is never the highest."""
    return values.quantile(1 - TAIL_SHARE, interpolation="lower")


def _limit(held_out: Labelled, label: int) -> Tensor:
    own = held_out.scored.remoteness[(held_out.labels == label) & (held_out.scored.labels == label)]
    return (_ROOM * _high(own)).clamp(max=FARTHEST_CLASS) if len(own) > 1 else own.new_zeros(())


def _are_sheltered(images: Labelled, label: int) -> Tensor:
    """[N] which are of that class, and within reach of its allowance. No others may widen it."""
    return (images.labels == label) & (images.scored.labels == label) & ~images.scored.is_foreign


def _calibrated_pool(calibration: Labelled, label: int, state: GuardState) -> Tensor | None:
    """The class's calibration scores, if they can promise the rate. Junk and foreign images may always be alarms."""
    own = calibration.scored.take(calibration.labels == label)
    share = state.junk_shares[label] if label < len(state.junk_shares) else 0
    scores = own.as_each_class()[:, label].where(~own.is_foreign, torch.inf)
    pool = with_fixed_alarms(scores, round(len(scores) * share / (1 - share)))
    return pool if (1 + int(pool.isposinf().sum())) / (1 + len(pool)) <= state.false_alarm_rate else None


def _taught_pool(parts: list[Labelled], label: int, rate: float) -> Tensor | None:
    """The promise is for the images that get the class's label and are in the domain, so the others rank lowest."""
    scores = [part.scored.scores.where(_are_sheltered(part, label), -torch.inf)[part.labels == label] for part in parts]
    pool = torch.cat(scores)
    return pool if len(pool) >= images_needed(rate) else None
