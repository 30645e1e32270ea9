"""How a guard will do, from the images that it has: known classes take turns at being the unknown ones."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dfc.guard.results import EvaluationResult
from dfc.guard.scorer import ClassRanks, Scored
from dfc.guard.state import NO_CLASS, Examples, GuardState
from dfc.ood.conformal import p_values
from dfc.ood.detectors.layered import Layered
from dfc.ood.features import Features, required
from dfc.ood.kernel import choose_landmarks

_FOLDS = 4
_MOST_TRAINED_ON, _MOST_JUDGED = 2000, 1000  # in a fold, so that the cost does not grow with the dataset


class LeftOut(NamedTuple):
    """Learnt images, each judged by a detector that never saw its class."""

    labels: Tensor
    p_values: Tensor
    remoteness: Tensor


def validation_split(examples: Examples, most: int) -> tuple[Features, Features]:
    """At `most` so many images to fit on, and one image each from a quarter of every class's scenes.

    If the network was tuned on some scenes, all the others are held back instead.
    """
    firsts = examples.one_of_each_scene()
    by_class = firsts[examples.labels[firsts].argsort(stable=True)]
    is_train = ~torch.isin(examples.scenes, examples.scenes[by_class[::_FOLDS]])
    if examples.is_tuned_on.any() and not examples.is_tuned_on.all():
        was_tuned = torch.isin(examples.labels, examples.labels[examples.is_tuned_on])
        is_train = examples.is_tuned_on.where(was_tuned, is_train)
    is_train |= ~torch.isin(examples.labels, examples.labels[is_train])
    held_back = firsts[~is_train[firsts]]
    parts = examples.take(is_train), examples.take(held_back if len(held_back) > 1 else firsts)
    train, val = (part.take(choose_landmarks(part.labels, most)) for part in parts)
    return Features(train.features, labels=train.labels), Features(val.features, labels=val.labels)


def leave_classes_out(state: GuardState) -> LeftOut | None:
    """By the frozen network alone, since a trained one has seen every class. None if there is nothing to leave out."""
    calibration = state.calibration_features()
    if len(state.classes) < 2 or calibration.labels is None:
        return None
    if state.is_tuned:  # left out now, a class that the network was tuned on would be far too easy to catch
        return None if state.forecast is None else _left_out_before(state.forecast)
    train, val = validation_split(state.learnt, _MOST_TRAINED_ON)
    # Ranks within a class need all of its calibration images.
    rows = choose_landmarks(calibration.labels, len(calibration) if state.per_class else _MOST_JUDGED)
    judged = Features(state.scorer.frozen(calibration)[rows], labels=calibration.labels[rows])
    # Shuffled, since classes that are neighbours in the alphabet are often alike.
    order = torch.from_numpy(np.random.RandomState(0).permutation(len(state.classes)))
    folds = [_without(order[fold::_FOLDS], state, train, val, judged) for fold in range(min(_FOLDS, len(order)))]
    done = [fold for fold in folds if fold is not None]
    return LeftOut(*map(torch.cat, zip(*done, strict=True))) if done else None


def forecast(state: GuardState, left_out: LeftOut | None) -> EvaluationResult:
    """No p-value depends on this, so the calibration images may be looked at. They must have labels."""
    scorer, calibration, scored = state.scorer, state.calibration_features(), state.scored_calibration
    labels, count = required(calibration.labels, "labels"), len(calibration)
    p = ((count + 1) * p_values(scored.scores, scored.scores) - 1) / count  # each ranked among the others
    votes = scorer.votes(calibration)
    is_known = torch.ones(count, dtype=torch.bool)
    columns = [labels, is_known, scored.labels == labels, scored.is_foreign, scorer.class_ranks(scored, p)]
    if left_out is not None:
        never = torch.zeros_like(left_out.labels, dtype=torch.bool)
        more = [left_out.labels, never, never, left_out.remoteness > scorer.foreign_remoteness, left_out.p_values]
        columns = list(map(torch.cat, zip(columns, more, strict=True)))
    alone = {name: (vote.argmax(dim=1) == labels).double().mean().item() for name, vote in votes.items()}
    return EvaluationResult(state.classes or [NO_CLASS], *columns, alone=alone)  # type: ignore[misc, arg-type]


def _left_out_before(earlier: EvaluationResult) -> LeftOut:
    rows = ~earlier.is_known
    return LeftOut(earlier.classes[rows], earlier.p_values[rows], torch.where(earlier.is_foreign[rows], torch.inf, 0))


def _without(classes: Tensor, state: GuardState, train: Features, val: Features, judged: Features) -> LeftOut | None:
    def among(part: Features, wanted: Tensor, *, invert: bool = False) -> Features:
        return part[torch.isin(required(part.labels, "labels"), wanted, invert=invert)]

    def examine(features: Tensor) -> Scored:
        scores, outputs, remoteness = detector.evidence(features)
        return Scored(scores, state.scorer.vote_weights[0] * outputs, remoteness, remoteness > 0)

    known, unknown = [among(part, classes, invert=True) for part in (train, val, judged)], among(train, classes)
    if min(map(len, known)) < 2 or not len(unknown):
        return None
    detector = Layered()
    detector.fit(known[0], known[1])
    usual = Features(torch.cat([part.features for part in known[1:]]), labels=torch.cat([p.labels for p in known[1:]]))  # type: ignore[misc]
    usual_scores, scored = detector(usual), examine(unknown.features)
    p = p_values(usual_scores, scored.scores)
    # A fold has fewer known images than the guard, so its top rank would otherwise miss the guard's lowest rates.
    p[scored.scores > usual_scores.max()] = min(p.min().item(), 1 / (len(judged) + 1))

    learnt = required(known[0].labels, "labels").unique()
    if len(ranked := among(usual, learnt[torch.isin(learnt, state.scorer.class_ranks.classes)])):
        ranks, places = ClassRanks(), torch.searchsorted(learnt, required(ranked.labels, "labels"))
        ranks.fit(examine(ranked.features).as_each_class().gather(1, places[:, None])[:, 0], places, places[:0])
        p = ranks(scored, p)
    return LeftOut(required(unknown.labels, "labels"), p, scored.remoteness)
