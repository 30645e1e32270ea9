"""The one way in which a guard is fitted, whether its features come from a run, from images or from arrays."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch

from dfc.errors import DfcError
from dfc.features.sets import Listing
from dfc.guard.gallery import Gallery
from dfc.guard.layered_judge import LayeredJudge
from dfc.guard.memory import Examples, Memory
from dfc.guard.parts import NO_CLASS
from dfc.guard.rehearsal import leave_classes_out, rehearse
from dfc.guard.report_card import cautions
from dfc.guard.state import GuardState
from dfc.ood.conformal import check_enough, images_needed
from dfc.ood.detectors.fused import Fused, layered_terms
from dfc.ood.kernel import MOST_LANDMARKS
from dfc.ood.precision import full_precision
from dfc.ood.record import Features, required
from dfc.ood.suite import make_detector

log = logging.getLogger(__name__)

Members = TypeVar("Members", bound=Listing)

PARTS = ("train", "val", "calibration")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What kind of guard to fit."""

    classes: list[str]  # empty for a domain filter alone
    rate: float
    has_classifier: bool
    thumbnails: bool = False
    keeps_labels: bool = False  # the classifier is the user's own, whose answers the guard only watches over
    per_class: bool = False  # the rate is to hold for each class that has enough images
    dealt: tuple[str, ...] = PARTS  # the parts that were dealt from one pool, whose mix of classes is the promised one


def check_promise(parts: Mapping[str, Listing], plan: Plan) -> None:
    """Refuse parts on which the rate would not hold. It needs no features, so it comes before any network."""
    calibration = parts.get("calibration")
    check_enough(0 if calibration is None else len(one_of_each_scene(calibration)), plan.rate)
    assert calibration is not None
    if plan.per_class:
        _check_per_class(calibration.take(one_of_each_scene(calibration)), plan)
    names, share = _uncovered(parts, plan)
    if names:
        finding = (
            f"{len(names):,} class(es), with {share:.1%} of the images, are too small to give a calibration image "
            f"({', '.join(names[:5])}{', ...' if len(names) > 5 else ''}), so false alarms could reach "
            f"{plan.rate + share:.1%} rather than {100 * plan.rate:g}%. Add images to them, or merge or drop them."
        )
        if share > plan.rate:
            raise DfcError(finding)
        log.warning(finding)


def _uncovered(parts: Mapping[str, Listing], plan: Plan) -> tuple[list[str], float]:
    """The classes that gave no calibration image, and their share of the images."""
    if (covered := parts["calibration"].labels) is None:
        return [], 0.0
    pooled = np.concatenate([column for name in plan.dealt if (column := parts[name].labels) is not None])
    uncovered = pooled[~np.isin(pooled, covered)]
    return [plan.classes[label] for label in np.unique(uncovered)], len(uncovered) / len(pooled)


def _scenes_by_class(members: Listing, classes: int) -> list[int]:
    assert members.labels is not None
    scenes = np.arange(len(members)) if members.scenes is None else members.scenes
    pairs = np.unique(np.column_stack([members.labels, scenes]), axis=0)
    return np.bincount(pairs[:, 0], minlength=classes).tolist()


def _check_per_class(calibration: Listing, plan: Plan) -> None:
    if not plan.classes or calibration.labels is None:
        raise DfcError("A rate for each class needs calibration images with labels.")
    if (most := np.bincount(calibration.labels).max()) < images_needed(plan.rate):
        raise DfcError(
            f"A rate of {plan.rate:g} for each class needs {images_needed(plan.rate):,} calibration images of a class, "
            f"and the largest has {most:,}. Add images, raise the rate, or keep it over all classes."
        )


def fit_guard(
    parts: Mapping[str, Members], read: Callable[[Members], Features], plan: Plan, fitted: Fused | None = None
) -> GuardState:
    """A guard with no encoders yet, from parts that passed `check_promise`.

    `fitted` spares the work of fitting `layered_fused` where an evaluation has done so on the same parts.
    """
    train, val, calibration = (read(parts[name]) for name in PARTS)
    calibration = calibration[one_of_each_scene(parts["calibration"])]
    if len(required(train.labels, "labels").unique()) != max(1, len(plan.classes)):
        raise DfcError("A guard needs training images of every class.")
    if train.logits is not None and train.logits.shape[1] != len(plan.classes):
        raise DfcError(f"The classifier has {train.logits.shape[1]} outputs, but the classes are {plan.classes}.")
    terms = layered_terms(train.offers, has_classifier=plan.has_classifier)
    judge = LayeredJudge(fitted or Fused(terms, make_detector))

    def gallery_of(name: str, record: Features) -> Gallery:
        return Gallery.of(parts[name], record.space("domain"), plan.classes, thumbnails=plan.thumbnails)

    gallery, rehearsal = gallery_of("train", train), None
    with full_precision(val.features.device):
        if fitted is None:
            judge.fused.fit(train, val)
        judge.settle_votes(val, keeps_labels=plan.keeps_labels)
        learnt = _examples(parts["train"], train, judge.space)
        # Having set the scales, `val` is worth more as further examples, unless the landmarks are full without it.
        if not plan.has_classifier and "train" in plan.dealt and len(train) < MOST_LANDMARKS:
            more = _examples(parts["val"], val, judge.space)
            learnt = learnt.followed_by(more._replace(scenes=more.scenes + learnt.scenes.max() + 1))
            judge.layered.learn(learnt.features, learnt.labels)
            gallery = gallery.followed_by(gallery_of("val", val))
        judge.calibrate(calibration, plan.rate if plan.per_class else None)
        left_out = leave_classes_out(judge, train, val, calibration)
        judge.settle_kinds(None if left_out is None else left_out.remoteness, has_classes=bool(plan.classes))
        if calibration.labels is not None:
            rehearsal = rehearse(judge, calibration, left_out, plan.classes or [NO_CLASS])
            sizes = _scenes_by_class(parts["train"], len(plan.classes))
            rehearsal = replace(rehearsal, learnt_from=sizes, uncovered=_uncovered(parts, plan)[1])
    memory = Memory.of(judge, learnt, calibration, plan.rate)
    guard = GuardState(None, judge, plan.classes, gallery, plan.rate, rehearsal=rehearsal, memory=memory)
    for caution in cautions(guard):
        log.warning(caution)
    return guard


def _examples(members: Listing, record: Features, space: str) -> Examples:
    scenes = np.arange(len(members)) if members.scenes is None else members.scenes
    return Examples(record.space(space), required(record.labels, "labels"), torch.as_tensor(scenes))


def one_of_each_scene(members: Listing) -> np.ndarray:
    """Sorted rows. Frames of one scene are one draw, not many; the lowest digest picks one as if at random."""
    if members.scenes is None:
        return np.arange(len(members))
    by_digest = np.argsort(members.digests, kind="stable")
    return np.sort(by_digest[np.unique(members.scenes[by_digest], return_index=True)[1]])
