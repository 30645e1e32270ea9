"""The one way from a guard's examples to its scorer, its promise and its forecast."""

import copy
import logging
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from dfc.common.progress import progress_bar
from dfc.data.collection import fixed_sample
from dfc.guard.allowances import Scored
from dfc.guard.forecast import Trial, fit_detectors, forecast, leave_classes_out, validation_split
from dfc.guard.scorer import Scorer, weighted_votes
from dfc.guard.state import ENOUGH_SCENES, Examples, GuardState
from dfc.guard.thresholds import Labelled, set_thresholds
from dfc.ood import kernel
from dfc.ood.conformal import check_enough, images_needed
from dfc.ood.features import Features, required
from dfc.ood.precision import full_precision
from dfc.ood.remoteness import FARTHEST_CLASS, OTHER_DOMAIN

log = logging.getLogger(__name__)

_FOLDS = 5
_FAVOUR, _MOST_SHORTFALL = 0.25, 8  # for 30 images beside 150, half as much again, which costs the others little
_MOST_KEPT = 1000  # calibration images, unless the rate needs more
_OF_LEFT_OUT_IMAGES = 0.9  # very distinct classes raise the limit of the domain, so that this share lies within it
_FROZEN_WEIGHTS = torch.logspace(0, 1.5, 16)
_LOGIT_WEIGHTS = torch.cat([torch.zeros(1), torch.logspace(-1, 0.3, 8)])
_DISTANCE_WEIGHTS = torch.cat([torch.zeros(1), torch.logspace(-3, 0, 10)])  # far too sharp to be logits as they are


@full_precision(torch.device("cpu"))
def rebuild(state: GuardState, start: Literal["learning", "domain", "calibration"]) -> GuardState:
    """A guard whose scorer follows from the examples in `state`. What comes before `start` is up to date already."""
    calibration, rate = state.calibration_features(), state.false_alarm_rate
    check_enough(len(calibration) + state.fixed_alarms, rate)
    state = replace(state, scorer=copy.deepcopy(state.scorer))
    scorer = state.scorer
    if start == "learning":
        _fit_scales(scorer, state.learnt)
        _learn(scorer, state.learnt, state.is_rare)
    trials = leave_classes_out(state) if start != "calibration" or calibration.labels is not None else []
    if start != "calibration" and not (state.is_tuned and state.classes):
        scorer.foreign_remoteness = torch.tensor(_domain_limit(trials) if state.classes else -1.0)

    scored = scorer.examine_plainly(calibration)
    held_out = _cross_validate(state, like=scored)
    if start == "learning":
        _log_taught(state, held_out)
    # Images with no labels count for the class that the guard gives them.
    labels = scored.labels if calibration.labels is None else calibration.labels
    set_thresholds(scorer, state, held_out, Labelled(scored, labels))
    result = None if calibration.labels is None else forecast(state, trials, held_out)
    return _within_bounds(replace(state, forecast=result))


@full_precision(torch.device("cpu"))
def fit_vote_weights(scorer: Scorer, votes: dict[str, Tensor], val: Features) -> None:
    """Weigh the frozen network's vote on `val`, and any classifier's, by their loss."""
    labels = required(val.labels, "labels")
    own_weights = _DISTANCE_WEIGHTS if val.logits is None else _LOGIT_WEIGHTS
    pairs = torch.cartesian_prod(_FROZEN_WEIGHTS, own_weights if "classifier" in votes else torch.zeros(1))
    doubt = 1 / (len(labels) + 2)  # Laplace's rule: no mistake among n images does not mean certainty
    losses = [functional.cross_entropy(weighted_votes(votes, pair), labels, label_smoothing=doubt) for pair in pairs]
    scorer.vote_weights = pairs[torch.stack(losses).argmin()].clone()


def _fit_scales(scorer: Scorer, learnt: Examples) -> None:
    """The frozen term's tail probabilities, on a part of the examples. A classifier's terms stay as they are."""
    train, val = validation_split(learnt, kernel.MOST_LANDMARKS)
    scores = fit_detectors(scorer.layered, scorer.rejects, train, val)
    scorer.fused.surprises[0].fit(scores)  # type: ignore[operator]
    if not scorer.has_classifier:
        fit_vote_weights(scorer, {"frozen": scorer.layered.outputs(val.features)}, val)


def _learn(scorer: Scorer, learnt: Examples, is_favoured: Tensor) -> None:
    """A kernel's outputs for a small class are small too, so those of the favoured ones are raised."""
    scorer.layered.learn(learnt.features, learnt.labels)
    scorer.rejects.learn(learnt.features, learnt.labels)
    if is_favoured.any() and not is_favoured.all():
        sizes = learnt.class_sizes()
        shortfalls = (sizes[~is_favoured].median() / sizes).clamp(1, _MOST_SHORTFALL)
        scorer.layered.weights *= (shortfalls**_FAVOUR).where(is_favoured, 1)


def _domain_limit(trials: list[Trial]) -> float:
    """The remoteness past which an alarm is `out_of_domain`."""
    if not trials:
        return OTHER_DOMAIN
    left_out = torch.cat([trial.unknown.scored.remoteness for trial in trials])
    return left_out.quantile(_OF_LEFT_OUT_IMAGES).clamp(OTHER_DOMAIN, FARTHEST_CLASS).item()


def _cross_validate(state: GuardState, like: Scored) -> Labelled:
    """Score images of the classes that need an allowance or ranks, each by a detector that has not learnt its scene."""
    learnt, is_favoured = state.learnt, state.is_rare
    rows = _rows_to_try(state, (is_favoured | state.per_class) & (learnt.class_sizes() > 1) & bool(state.classes))
    folds = [learnt.take(rows[fold::_FOLDS]) for fold in range(min(_FOLDS, len(rows)))]
    trial, results = copy.deepcopy(state.scorer) if folds else state.scorer, [like.take(rows[:0])]
    with progress_bar("Cross-validating", len(folds), "folds") as bar:
        for own in folds:
            is_kept = ~torch.isin(learnt.scenes, own.scenes)
            _learn(trial, learnt.take(is_kept | ~torch.isin(learnt.labels, learnt.labels[is_kept])), is_favoured)
            results.append(trial.examine_frozen(own.features))
            bar.update()
    labels = torch.cat([learnt.labels[:0], *(own.labels for own in folds)])
    return Labelled(Scored(*map(torch.cat, zip(*results, strict=True))), labels)


def _rows_to_try(state: GuardState, is_tried: Tensor) -> Tensor:
    """One image of each scene of those classes, class by class, so that every fold gets its share of each."""
    learnt, most = state.learnt, max(ENOUGH_SCENES, images_needed(state.false_alarm_rate))
    firsts = learnt.one_of_each_scene()
    firsts = firsts[~learnt.is_tuned_on[firsts]]
    of_each = (firsts[learnt.labels[firsts] == label] for label in torch.nonzero(is_tried)[:, 0])
    return torch.cat([firsts[:0], *(own[fixed_sample(len(own), most)] for own in of_each)])


def _log_taught(state: GuardState, held_out: Labelled) -> None:
    for label, name in enumerate(state.taught, start=state.fitted_classes):
        if len(given := held_out.scored.labels[held_out.labels == label]):
            log.info(
                f"{name}: {int((given == label).sum())} of {len(given)} images are classified correctly when held out."
            )


def _within_bounds(state: GuardState) -> GuardState:
    """With no more examples than a guard keeps."""
    calibration = state.calibration_features()
    # Twice what each class needs, since the sample must take no notice of classes.
    needed = images_needed(state.false_alarm_rate) * (2 * len(state.classes) if state.per_class else 1)
    kept = fixed_sample(len(calibration), max(_MOST_KEPT, needed * (1 + state.fixed_alarms)))
    landmarks = kernel.choose_landmarks(state.learnt.labels, state.scorer.layered.most_landmarks)
    fixed_alarms = round(state.fixed_alarms * len(kept) / len(calibration))
    return replace(state, learnt=state.learnt.take(landmarks), calibration=calibration[kept], fixed_alarms=fixed_alarms)
