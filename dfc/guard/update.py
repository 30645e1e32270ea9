"""Changing a guard's examples: more to learn from, or others to calibrate on. It needs none of its old images."""

import logging
from dataclasses import replace

import numpy as np
import torch

from dfc.data.collection import fixed_sample
from dfc.errors import DfcError
from dfc.features.sets import ImageSet
from dfc.guard.build import rebuild
from dfc.guard.gallery import Gallery
from dfc.guard.inputs import Batch
from dfc.guard.labels import spelt_alike
from dfc.guard.screening import (
    are_copies,
    are_seen,
    without_foreign,
    without_junk,
    without_learnt,
    without_single_images,
)
from dfc.guard.state import NO_CLASS, Examples, GuardState
from dfc.ood import kernel
from dfc.ood.conformal import check_enough
from dfc.ood.features import Features
from dfc.ood.precision import full_precision
from dfc.ood.scenes import find_scenes, one_of_each

log = logging.getLogger(__name__)

_MANY_ALARMS = 0.25


@full_precision(torch.device("cpu"))
def update(state: GuardState, batch: Batch) -> GuardState:
    """A copy that has also learnt these labelled images."""
    batch = _fit_to_learn(state, batch)
    classes = [*state.classes, *sorted(set(batch.found.labels) - {*state.classes, NO_CLASS})]
    members = ImageSet.of("the new images", batch.found.images, labels=batch.numbered(classes))
    old, features = state.learnt, state.scorer.frozen(batch.features)
    new_scenes = torch.from_numpy(batch.scenes) + old.scenes.max() + 1
    is_tuned_on = np.zeros(len(batch), dtype=bool)
    if old.is_tuned_on.any():
        is_tuned_on = are_copies(features, old.features[old.is_tuned_on])
    new = Examples(features, torch.as_tensor(members.labels), new_scenes, torch.from_numpy(is_tuned_on))
    if (is_replaced := are_copies(old.features, features)).any():
        log.info(f"It had learnt {is_replaced.sum():,} of these images already; they take the labels given now.")
    learnt = old.take(~is_replaced).joined(new)
    if emptied := sorted(set(range(len(classes))) - set(learnt.labels.tolist())):
        raise DfcError(
            f"These labels leave no image of {[classes[label] for label in emptied]}. To rename a taught class, "
            "update the guard from before it was taught; for any other, fit a new guard."
        )
    if state.groups_scenes:  # a new image may show the subject of an old one
        scenes = find_scenes(learnt.features, learnt.labels.numpy(), learnt.scenes.numpy())
        learnt = learnt._replace(scenes=torch.from_numpy(scenes))
    has_thumbnails = state.gallery.thumbnails is not None
    added = Gallery.of(members, batch.features.space("domain"), classes, thumbnails=has_thumbnails)
    gallery = state.gallery.with_digests().updated_by(added)
    state = rebuild(replace(state, classes=classes, learnt=learnt, gallery=gallery), "learning")

    share = _share_of_alarms(state, batch.features)
    if share > max(_MANY_ALARMS, 2 * state.false_alarm_rate):
        cause = " Its trained network still finds them strange: train again with them, or teach them as a new class."
        log.warning(f"{share:.0%} of these very images are still alarms.{cause if state.scorer.has_classifier else ''}")
    return state


@full_precision(torch.device("cpu"))
def calibrate(state: GuardState, batch: Batch, rate: float) -> GuardState:
    """A copy that ranks its scores among those of these images, which are of known classes but have no labels."""
    check_enough(len(batch), rate)
    batch = without_junk(state, without_learnt(state, batch.without_blanks(state.blank_rule)))
    calibration = batch.features[one_of_each(batch.grouped(state.groups_scenes).scenes)]
    check_enough(len(calibration), rate)
    if (share := _share_of_alarms(state, calibration)) > max(_MANY_ALARMS, 5 * state.false_alarm_rate):
        log.warning(
            f"{share:.0%} of these images are alarms to the present guard, and the new one will accept images like "
            "them, so make sure that they are of known classes. After so large a change, it may catch few unknown "
            "classes: check it with `dfc guard evaluate`, or fit a new guard on such images."
        )
    return rebuild(replace(state, calibration=calibration, false_alarm_rate=rate, uncovered=0.0), "calibration")


def _fit_to_learn(state: GuardState, batch: Batch) -> Batch:
    calibration = state.calibration_features()
    if not state.classes and batch.found.classes != [NO_CLASS]:
        log.warning("This guard is a domain filter. It learns to accept these images, and not their labels.")
        batch = batch.relabelled(np.full(len(batch), NO_CLASS, dtype=object))
    batch = batch.relabelled(spelt_alike(batch.found.labels, state.classes)).without_blanks(state.blank_rule)
    # A calibration image that was learnt would score too low, and the rate would no longer hold.
    features, calibrating = state.scorer.frozen(batch.features), state.scorer.frozen(calibration)
    is_seen = are_seen(features, calibrating, calibration.labels, groups_scenes=state.groups_scenes)
    batch = batch.without(is_seen, "calibrate the guard, or show the same scenes, so that its rate rests on them")
    batch = without_foreign(batch.grouped(state.groups_scenes), state.learnt)
    return without_single_images(batch, [*state.classes, NO_CLASS])


def _share_of_alarms(state: GuardState, features: Features) -> float:
    sample = features[fixed_sample(len(features), kernel.CHUNK)]
    return (state.scorer(sample, state.false_alarm_rate).kinds > 0).double().mean().item()
