"""How a guard will do, from the images that it has: known classes take turns at being the unknown ones."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dfc.data.collection import fixed_sample
from dfc.guard.allowances import Scored
from dfc.guard.rejects import Rejects
from dfc.guard.results import EvaluationResult
from dfc.guard.scorer import Scorer
from dfc.guard.state import NO_CLASS, Examples, GuardState
from dfc.guard.thresholds import Labelled, set_thresholds, with_fixed_alarms
from dfc.ood.conformal import p_values
from dfc.ood.detectors.layered import Layered
from dfc.ood.features import Features, required
from dfc.ood.kernel import choose_landmarks
from dfc.ood.surprise import Surprise

_FOLDS = 4
_MOST_TRAINED_ON, _MOST_JUDGED = 2000, 1000  # in a trial, so that the cost does not grow with the dataset


class Trial(NamedTuple):
    """What a detector that never saw some of the classes says, on the scale of the guard's scores."""

    classes: Tensor  # those that were left out
    unknown: Labelled  # their learnt images
    calibration: Labelled | None  # the other classes' calibration images, if those have labels
    tested: Labelled  # their images from the source that the guard now serves


class _LeftOut(NamedTuple):
    """The final decision on the images of the classes that were left out."""

    labels: Tensor
    is_foreign: Tensor
    p_values: Tensor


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


def fit_detectors(detector: Layered, rejects: Rejects, train: Features, val: Features) -> Tensor:
    """Fit both, and return the score that they give each `val` image together."""
    detector.fit(train, val)
    rejects.learn(train.features, required(train.labels, "labels"))
    rejects.fit_scales(val.features, scores := detector(val))
    return rejects(val.features, scores)[0]


def leave_classes_out(state: GuardState) -> list[Trial]:
    """By the frozen network alone, since a trained one has seen every class."""
    if len(state.classes) < 2 or state.is_tuned:  # a class that the network was tuned on would be too easy to catch
        return []
    train, val = validation_split(state.learnt, _MOST_TRAINED_ON)
    calibration, judged = state.calibration_features(), None
    if calibration.labels is not None:
        # Ranks within a class need all of its calibration images.
        rows = fixed_sample(len(calibration), None if state.per_class else _MOST_JUDGED)
        judged = Features(state.scorer.frozen(calibration)[rows], labels=calibration.labels[rows])
    # Shuffled, since classes that are neighbours in the alphabet are often alike.
    order = torch.from_numpy(np.random.RandomState(0).permutation(len(state.classes)))
    trials = [_without(order[fold::_FOLDS], state, train, val, judged) for fold in range(min(_FOLDS, len(order)))]
    return [trial for trial in trials if trial is not None]


def forecast(state: GuardState, trials: list[Trial], held_out: Labelled) -> EvaluationResult:
    """No p-value depends on this, so the calibration images may be looked at. They must have labels."""
    scorer, calibration, scored = state.scorer, state.calibration_features(), state.scored_calibration
    labels, count = required(calibration.labels, "labels"), len(scorer.calibration)
    p = ((count + 1) * p_values(scorer.calibration, scored.scores) - 1) / count  # each ranked among the others
    is_known = torch.ones(len(labels), dtype=torch.bool)
    columns = [labels, is_known, scored.labels == labels, scored.is_foreign, scorer.class_ranks(scored, p)]
    decided = [_decide(trial, state, held_out) for trial in trials if trial.calibration is not None]
    if state.is_tuned and state.forecast is not None:
        decided = [_left_out_before(state.forecast)]
    for left_out in decided:
        never = torch.zeros_like(left_out.is_foreign)
        more = [left_out.labels, never, never, left_out.is_foreign, left_out.p_values]
        columns = list(map(torch.cat, zip(columns, more, strict=True)))
    votes = scorer.votes(calibration)
    alone = {name: (vote.argmax(dim=1) == labels).double().mean().item() for name, vote in votes.items()}
    return EvaluationResult(state.classes or [NO_CLASS], *columns, alone=alone)  # type: ignore[misc, arg-type]


def _left_out_before(earlier: EvaluationResult) -> _LeftOut:
    rows = ~earlier.is_known
    return _LeftOut(earlier.classes[rows], earlier.is_foreign[rows], earlier.p_values[rows])


def _without(
    classes: Tensor, state: GuardState, train: Features, val: Features, judged: Features | None
) -> Trial | None:
    def own(part: Features) -> Features:
        return part[torch.isin(required(part.labels, "labels"), classes)]

    def others(part: Features) -> Features:
        return part[~torch.isin(required(part.labels, "labels"), classes)]

    unknown, train, val = own(train), others(train), others(val)
    if min(len(train), len(val)) < 2 or not len(unknown):
        return None
    detector, rejects, surprise = Layered(), Rejects.of(state.scorer.rejects.examples), Surprise()
    surprise.fit(fit_detectors(detector, rejects, train, val))
    # What the guard's other terms add for an ordinary image, as in cross-validation.
    offset = state.scorer.high_score - surprise(surprise.high_score[None])[0]

    def examine(images: Features) -> Labelled:
        scores, outputs, remoteness = detector.evidence(images.features)
        logits = outputs.new_full((len(images), len(state.classes)), -torch.inf)
        logits[:, required(train.labels, "labels").unique()] = state.scorer.vote_weights[0].clamp(min=1) * outputs
        scored = Scored(surprise(rejects(images.features, scores)[0]) + offset, logits, remoteness, remoteness > 0)
        return Labelled(scored, required(images.labels, "labels"))

    has_calibration = judged is not None and len(others(judged)) > 1
    of_learnt = examine(unknown)
    if judged is None or not has_calibration:
        return Trial(classes, of_learnt, None, of_learnt)
    # A guard that has moved has also learnt an earlier site, whose images would be caught more or less easily.
    tested = examine(own(judged)) if state.site else of_learnt
    return Trial(classes, of_learnt, examine(others(judged)), tested)


def _decide(trial: Trial, state: GuardState, held_out: Labelled) -> _LeftOut:
    """With the guard's own allowances, ranks and junk."""

    def within_limit(images: Labelled) -> Labelled:
        is_foreign = images.scored.remoteness > state.scorer.foreign_remoteness
        return images._replace(scored=images.scored._replace(is_foreign=is_foreign))

    assert trial.calibration is not None
    scorer, is_kept = Scorer(state.scorer.fused), ~torch.isin(held_out.labels, trial.classes)
    kept = Labelled(held_out.scored.take(is_kept), held_out.labels[is_kept])
    set_thresholds(scorer, state, kept, within_limit(trial.calibration))
    # A trial has fewer calibration images, so their scores are stretched to the guard's number, and to its ranks.
    scores = scorer.calibration[scorer.calibration.isfinite()].sort().values
    places = torch.linspace(0, len(scores) - 1, len(state.calibration_features())).round().long()
    scorer.calibration = with_fixed_alarms(scores[places], state.fixed_alarms)
    scored = scorer.allowances(within_limit(trial.tested).scored)
    return _LeftOut(trial.tested.labels, scored.is_foreign, scorer.rank(scored))
