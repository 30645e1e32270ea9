"""The one way in which a guard is fitted, whether its features come from a run, from images or from arrays."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from dfc.errors import DfcError
from dfc.features.sets import Listing
from dfc.guard.contents import Contents
from dfc.guard.gallery import Gallery
from dfc.guard.judge import Judge
from dfc.ood.conformal import check_enough
from dfc.ood.detectors.fused import Fused, fused_terms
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
    dealt: tuple[str, ...] = PARTS  # the parts that were dealt from one pool, whose mix of classes is the promised one


def check_promise(parts: Mapping[str, Listing], plan: Plan) -> None:
    """Refuse parts on which the rate would not hold. It needs no features, so it comes before any network."""
    calibration = parts.get("calibration")
    check_enough(0 if calibration is None else len(one_of_each_scene(calibration)), plan.rate)
    assert calibration is not None
    labels = [column for name in plan.dealt if (column := parts[name].labels) is not None]
    if calibration.labels is None:
        return
    pooled = np.concatenate(labels)
    uncovered = pooled[~np.isin(pooled, calibration.labels)]
    if len(uncovered):
        names = [plan.classes[label] for label in np.unique(uncovered)]
        share = len(uncovered) / len(pooled)
        finding = (
            f"{len(names):,} class(es), with {share:.1%} of the images, are too small to give a calibration image "
            f"({', '.join(names[:5])}{', ...' if len(names) > 5 else ''}), so false alarms could reach "
            f"{plan.rate + share:.1%} rather than {100 * plan.rate:g}%. Add images to them, or merge or drop them."
        )
        if share > plan.rate:
            raise DfcError(finding)
        log.warning(finding)


def fit_guard(
    parts: Mapping[str, Members], read: Callable[[Members], Features], plan: Plan, fitted: Fused | None = None
) -> Contents:
    """A guard with no encoders yet, from parts that passed `check_promise`.

    `fitted` spares the work of fitting the fused score where an evaluation has done so on the same parts.
    """
    train, val, calibration = (read(parts[name]) for name in PARTS)
    if train.logits is None and len(required(train.labels, "labels").unique()) != max(1, len(plan.classes)):
        raise DfcError("Without a class head, a guard needs training images of every class.")
    if train.logits is not None and train.logits.shape[1] != len(plan.classes):
        raise DfcError(f"The classifier has {train.logits.shape[1]} outputs, but the classes are {plan.classes}.")
    terms = fused_terms(has_classifier=plan.has_classifier, has_logits=train.logits is not None)
    judge = Judge(fitted or Fused(terms, make_detector))
    with full_precision(val.features.device):
        if fitted is None:
            judge.fused.fit(train, val)
        judge.settle(val, calibration[one_of_each_scene(parts["calibration"])], has_classes=bool(plan.classes))
    gallery = Gallery.of(parts["train"], train.space("domain"), plan.classes, thumbnails=plan.thumbnails)
    return Contents(None, judge, plan.classes, gallery, plan.rate)


def one_of_each_scene(members: Listing) -> np.ndarray:
    """Sorted rows. Frames of one scene are one draw, not many; the lowest digest picks one as if at random."""
    if members.scenes is None:
        return np.arange(len(members))
    by_digest = np.argsort(members.digests, kind="stable")
    return np.sort(by_digest[np.unique(members.scenes[by_digest], return_index=True)[1]])
