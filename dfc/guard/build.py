"""The one way from a guard's examples to its scorer, its promise and its forecast.

The rate holds over all classes together, which says nothing of a class that is rare among the calibration images. So
small and taught classes get ranks of their own, as all classes do on request. Where a class has too few calibration
images for that, its learnt images are scored by cross-validation.
"""

import copy
import logging
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from dfc.data.collection import fixed_sample
from dfc.guard.forecast import forecast, leave_classes_out, validation_split
from dfc.guard.scorer import Scored, Scorer, weighted_votes
from dfc.guard.state import Examples, GuardState
from dfc.ood import kernel
from dfc.ood.conformal import check_enough, images_needed
from dfc.ood.features import Features, required
from dfc.ood.precision import full_precision
from dfc.ood.suspects import OTHER_DOMAIN
from dfc.progress import progress_bar

log = logging.getLogger(__name__)

_FOLDS = 5
_SMALL_SHARE, _ENOUGH_SCENES = 0.5, 100  # a class is small if it is below both, the first being of the largest class
_FAVOUR, _MOST_SHORTFALL = 0.25, 8  # for 30 images beside 150, half as much again, which costs the others little
_MOST_SPARED = 0.15  # of a class's images
_MOST_KEPT = 1000  # calibration images, unless the rate needs more
# Only very distinct classes raise the remoteness at which an alarm is `out_of_domain`, and no further than this.
_MOST_FOREIGN_REMOTENESS, _OF_LEFT_OUT_IMAGES = 8.0, 0.9
_FROZEN_WEIGHTS = torch.logspace(0, 1.5, 16)
_LOGIT_WEIGHTS = torch.cat([torch.zeros(1), torch.logspace(-1, 0.3, 8)])
_DISTANCE_WEIGHTS = torch.cat([torch.zeros(1), torch.logspace(-3, 0, 10)])  # far too sharp to be logits as they are


def rebuild(state: GuardState, start: Literal["learning", "cross-validation", "calibration"]) -> GuardState:
    """A guard whose scorer follows from the examples in `state`. What comes before `start` is up to date already."""
    calibration, rate = state.calibration_features(), state.false_alarm_rate
    check_enough(len(calibration), rate)
    state = replace(state, scorer=copy.deepcopy(state.scorer))
    with full_precision(torch.device("cpu")):
        if start == "learning":
            _fit_scales(state.scorer, state.learnt)
            _learn(state.scorer, state.learnt, _small_or_taught(state))
        if start != "calibration":
            _cross_validate(state)
            landmarks = kernel.choose_landmarks(state.learnt.labels, state.scorer.layered.most_landmarks)
            state = replace(state, learnt=state.learnt.take(landmarks))
        _calibrate(state)
        left_out = leave_classes_out(state)
        if start != "calibration" and not (state.is_tuned and state.classes):
            usual = 0 if left_out is None else left_out.remoteness.quantile(_OF_LEFT_OUT_IMAGES).item()
            level = min(max(usual, OTHER_DOMAIN), _MOST_FOREIGN_REMOTENESS) if state.classes else -1.0
            state.scorer.foreign_remoteness = torch.tensor(level)
        result = None if calibration.labels is None else forecast(state, left_out)
    # Twice what each class needs, since the sample must take no notice of classes.
    needed = images_needed(rate) * (2 * len(state.classes) if state.per_class else 1)
    return replace(
        state, calibration=calibration[fixed_sample(len(calibration), max(_MOST_KEPT, needed))], forecast=result
    )


def fit_vote_weights(scorer: Scorer, val: Features) -> None:
    """Weigh the frozen network's vote and any classifier's by their loss on `val`."""
    votes, labels = scorer.votes(val), required(val.labels, "labels")
    own_weights = _DISTANCE_WEIGHTS if val.logits is None else _LOGIT_WEIGHTS
    pairs = torch.cartesian_prod(_FROZEN_WEIGHTS, own_weights if "classifier" in votes else torch.zeros(1))
    doubt = 1 / (len(labels) + 2)  # Laplace's rule: no mistake among n images does not mean certainty
    losses = [functional.cross_entropy(weighted_votes(votes, pair), labels, label_smoothing=doubt) for pair in pairs]
    scorer.vote_weights = pairs[torch.stack(losses).argmin()].clone()


def _fit_scales(scorer: Scorer, learnt: Examples) -> None:
    """The frozen term's tail probabilities, on a part of the examples. A classifier's terms stay as they are."""
    train, val = validation_split(learnt, kernel.MOST_LANDMARKS)
    scorer.layered.fit(train, val)
    scorer.fused.surprises[0].fit(scorer.layered(val))  # type: ignore[operator]
    if not scorer.has_classifier:
        fit_vote_weights(scorer, Features.of({"domain": val.features, scorer.space: val.features}, labels=val.labels))


def _small_or_taught(state: GuardState) -> Tensor:
    """[classes]."""
    sizes = state.learnt.class_sizes()
    is_small = sizes < min(_ENOUGH_SCENES, _SMALL_SHARE * sizes.max().item())
    return is_small | (torch.arange(len(sizes)) >= state.fitted_classes)


def _learn(scorer: Scorer, learnt: Examples, is_favoured: Tensor) -> None:
    """A kernel's outputs for a small class are small too, so those of the favoured ones are raised."""
    scorer.layered.learn(learnt.features, learnt.labels)
    if is_favoured.any() and not is_favoured.all():
        sizes = learnt.class_sizes()
        shortfalls = (sizes[~is_favoured].median() / sizes).clamp(1, _MOST_SHORTFALL)
        scorer.layered.weights *= (shortfalls**_FAVOUR).where(is_favoured, 1)


def _cross_validate(state: GuardState) -> None:
    """Score images of the classes that get ranks of their own, each by a detector that has not learnt its scene."""
    scorer, learnt, is_favoured = state.scorer, state.learnt, _small_or_taught(state)
    # A class of one scene can only be tried image by image, and its rate is not promised.
    is_one_scene = (learnt.class_sizes() < 2)[learnt.labels]
    learnt = learnt._replace(scenes=learnt.scenes.where(~is_one_scene, -1 - torch.arange(len(is_one_scene))))
    firsts, most = learnt.one_of_each_scene(), max(_ENOUGH_SCENES, images_needed(state.false_alarm_rate))
    ranked = torch.nonzero((is_favoured | state.per_class) & (learnt.class_sizes() > 1))[:, 0]
    firsts = firsts[~learnt.is_tuned_on[firsts]]
    of_each = (firsts[learnt.labels[firsts] == label] for label in ranked)
    rows = torch.cat([firsts[:0], *(own[fixed_sample(len(own), most)] for own in of_each)])
    trial, scores = copy.deepcopy(scorer) if len(rows) else scorer, torch.empty(len(rows), dtype=torch.float64)
    is_right, folds = torch.empty(len(rows), dtype=torch.bool), torch.arange(len(rows)) % _FOLDS
    with progress_bar("Cross-validating", len(folds.unique()), "folds") as bar:
        for fold in folds.unique():
            own = learnt.take(rows[folds == fold])
            is_kept = ~torch.isin(learnt.scenes, own.scenes)
            _learn(trial, learnt.take(is_kept | ~torch.isin(learnt.labels, learnt.labels[is_kept])), is_favoured)
            scored = trial.examine_frozen(own.features)
            scores[folds == fold], is_right[folds == fold] = (
                _as_own_class(scored, own.labels),
                scored.labels == own.labels,
            )
            bar.update()
    labels = learnt.labels[rows]
    for label in ranked.tolist():
        own_rows = labels == label
        scores[own_rows] = _sparing_mislabelled(scores[own_rows], is_right[own_rows])
        if label >= state.fitted_classes:
            counts = f"{int(is_right[own_rows].sum())} of {int(own_rows.sum())}"
            log.info(f"{state.classes[label]}: {counts} images are classified correctly when held out.")
    scorer.held_out_scores, scorer.held_out_labels = scores, labels


def _as_own_class(scored: Scored, labels: Tensor) -> Tensor:
    return scored.as_each_class().gather(1, labels[:, None])[:, 0]


def _sparing_mislabelled(scores: Tensor, is_right: Tensor) -> Tensor:
    """An allowance wide enough for the worst of the images that get another label would let unknown classes pass."""
    worst = scores.argsort(descending=True)[: round(_MOST_SPARED * len(scores))]
    return scores.index_fill(0, worst[~is_right[worst]], -torch.inf)


def _calibrate(state: GuardState) -> None:
    """Images with no labels count for the class that the guard gives them."""
    scorer, scored, given = state.scorer, state.scored_calibration, state.calibration_features().labels
    scorer.calibration = scored.scores
    labels, needed = scored.labels if given is None else given, images_needed(state.false_alarm_rate)
    own, sizes = _as_own_class(scored, labels), state.learnt.class_sizes()
    pools, promised = {}, []
    for label in range(len(state.classes)):
        held_out, is_taught = scorer.held_out_scores[scorer.held_out_labels == label], label >= state.fitted_classes
        if (state.per_class or is_taught) and (labels == label).sum() >= needed:
            pools[label] = own[labels == label]
            promised.append(label)
        elif len(held_out):
            pools[label] = torch.cat([held_out, own[(labels == label) & (scored.labels == label)]])
            promised += [label] if is_taught and min(len(held_out), int(sizes[label])) >= needed else []
    of_pools = [labels.new_full((len(pool),), label) for label, pool in pools.items()]
    scorer.class_ranks.fit(
        torch.cat([own[:0], *pools.values()]), torch.cat([labels[:0], *of_pools]), labels.new_tensor(promised)
    )
