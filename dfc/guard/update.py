"""Changing a guard's examples: more to learn from, or others to calibrate on. It needs none of its old images."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dfc.data.collection import fixed_sample
from dfc.data.images import texts
from dfc.data.manifest import BLANK, JUNK, NO_FLAG, are_junk
from dfc.errors import DfcError
from dfc.features.sets import ImageSet
from dfc.guard.blank import BlankRule, GridRule
from dfc.guard.build import rebuild
from dfc.guard.gallery import Gallery
from dfc.guard.inputs import Encoded
from dfc.guard.junk import JunkChoice, count_fixed_alarms, log_flags, settle_junk
from dfc.guard.screening import are_copies, are_seen, without_learnt, without_single_images
from dfc.guard.state import NO_CLASS, Examples, GuardState
from dfc.ood import kernel
from dfc.ood.conformal import check_enough
from dfc.ood.features import Features
from dfc.ood.precision import full_precision
from dfc.ood.remoteness import OTHER_DOMAIN, Foreign, find_foreign
from dfc.ood.scenes import find_scenes, one_of_each
from dfc.prepare.checks.blank import flag_blanks
from dfc.prepare.checks.foreign import flag_foreign

log = logging.getLogger(__name__)

_MANY_ALARMS = 0.25
_ORDINARY = 0.25  # this quantile of a batch stands for its ordinary images, even if most of it is junk


@full_precision(torch.device("cpu"))
def update(state: GuardState, batch: Encoded, junk: JunkChoice) -> GuardState:
    """A copy that has also learnt these labelled images."""
    batch = _fit_to_learn(state, batch, junk)
    classes = [*state.classes, *sorted(set(batch.found.labels) - {*state.classes, NO_CLASS})]
    members = ImageSet.of("the new images", batch.found.images, labels=batch.numbered(classes))
    old, features = state.learnt, state.scorer.frozen(batch.features)
    new_scenes = torch.from_numpy(batch.manifest.scenes) + old.scenes.max() + 1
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
    state = state if state.accepts_blanks else with_todays_blank_rule(state)

    share = _share_of_alarms(state, batch.features)
    if share > max(_MANY_ALARMS, 2 * state.false_alarm_rate):
        cause = " Its trained network still finds them strange: train again with them, or teach them as a new class."
        log.warning(f"{share:.0%} of these very images are still alarms.{cause if state.scorer.has_classifier else ''}")
    return state


@full_precision(torch.device("cpu"))
def calibrate(state: GuardState, batch: Encoded, rate: float, junk: JunkChoice) -> GuardState:
    """A copy that ranks its scores among those of these images, which are of known classes but have no labels."""
    check_enough(len(batch), rate)
    batch = without_learnt(state, batch).grouped(state.groups_scenes)
    _check_scenes(batch, rate)
    if junk != "genuine":
        _check_is_same_domain(state, batch)
    batch, rule = settle_junk(batch, partial(_flagged_for_calibration, state), junk, rate, seed=0)
    is_junk = are_junk(batch.manifest.flags)
    log_flags(batch.manifest, (BLANK, JUNK), "and count as alarms")
    ordinary = batch.take(np.flatnonzero(~is_junk))
    calibration = ordinary.features[one_of_each(ordinary.manifest.scenes)]
    fixed_alarms = count_fixed_alarms(is_junk.mean(), len(calibration), seed=0)
    if (share := _share_of_alarms(state, calibration)) > max(_MANY_ALARMS, 5 * state.false_alarm_rate):
        log.warning(
            f"{share:.0%} of these images are alarms to the present guard, and the new one will accept images like "
            "them, so make sure that they are of known classes. After so large a change, it may catch few unknown "
            "classes: check it with `dfc guard evaluate`, or fit a new guard on such images."
        )
    state = replace(state, calibration=calibration, fixed_alarms=fixed_alarms, false_alarm_rate=rate)
    state = replace(state, uncovered=0.0, junk_shares=[])
    return rebuild(state if state.accepts_blanks else replace(state, blank_rule=rule), "calibration")


def with_todays_blank_rule(state: GuardState) -> GuardState:
    """The rule that a new guard has."""
    if isinstance(state.blank_rule, GridRule):
        log.info("This guard's rule for masks and dim frames is replaced: only nearly constant frames count as blank.")
    return replace(state, blank_rule=BlankRule())


def _check_scenes(batch: Encoded, rate: float) -> None:
    try:
        check_enough(len(set(batch.manifest.scenes)), rate)
    except DfcError as error:
        if not batch.manifest.has_related:
            raise
        raise DfcError(f"{error} If each image shows another subject, add --no-group-near-duplicates.") from None


def _flagged_for_calibration(state: GuardState, batch: Encoded) -> Encoded:
    """A new camera may move every image, so junk is what is remote beside the batch's own images."""
    manifest = replace(batch.manifest, parts=texts(["calibration"] * len(batch)))
    rows = np.flatnonzero(manifest.flags == NO_FLAG)
    if len(rows):
        remoteness = state.scorer.examine(batch.features[rows]).remoteness
        manifest = flag_foreign(manifest, rows, Foreign.of(remoteness / remoteness.quantile(_ORDINARY).clamp(min=1)))
    return replace(batch, manifest=manifest)


def _check_is_same_domain(state: GuardState, batch: Encoded) -> None:
    """Refuse a batch that is foreign as a whole, even once the images of each label are moved onto that class."""
    scored, learnt = state.scorer.examine(batch.features), state.learnt
    if scored.remoteness.quantile(_ORDINARY) <= OTHER_DOMAIN or are_junk(batch.manifest.flags).mean() > 0.5:
        return
    features = state.scorer.frozen(batch.features).clone()
    for label in scored.labels.unique():
        own = scored.labels == label
        features[own] += learnt.features[learnt.labels == label].mean(dim=0) - features[own].mean(dim=0)
    moved = Features.of(batch.features.spaces | {state.scorer.space: features})
    if state.scorer.examine(moved).remoteness.median() > OTHER_DOMAIN:
        raise DfcError(
            "These images are unlike those that the guard knows, and no shift of the whole batch explains it. "
            "Calibrating on them would make it accept foreign images. If they are what you mean to guard, fit anew."
        )


def _fit_to_learn(state: GuardState, batch: Encoded, junk: JunkChoice) -> Encoded:
    calibration, manifest = state.calibration_features(), batch.manifest
    if not state.classes and batch.found.classes != [NO_CLASS]:
        log.warning("This guard is a domain filter. It learns to accept these images, and not their labels.")
        manifest = replace(manifest, collection=replace(batch.found, labels=texts([NO_CLASS] * len(batch))))
    batch = replace(batch, manifest=manifest if state.accepts_blanks else flag_blanks(manifest))
    batch = batch.without(batch.manifest.flags != NO_FLAG, "are blank, and a guard never learns those")
    # A calibration image that was learnt would score too low, and the rate would no longer hold.
    features, calibrating = state.scorer.frozen(batch.features), state.scorer.frozen(calibration)
    is_seen = are_seen(features, calibrating, calibration.labels, groups_scenes=state.groups_scenes)
    batch = batch.without(is_seen, "calibrate the guard, or show the same scenes, so that its rate rests on them")
    known = [*state.classes, NO_CLASS]
    batch = without_single_images(batch, known).grouped(state.groups_scenes)
    if junk != "genuine":
        reason = "are foreign to the others. To have the guard accept their like, add `--junk genuine`"
        batch = batch.without(_are_foreign(batch, state.learnt).numpy(), reason)
    return without_single_images(batch, known)


def _are_foreign(batch: Encoded, learnt: Examples) -> Tensor:
    """The batch's classes count as further ones, since it may teach a class quite a new look."""
    classes, numbers = np.unique(batch.found.labels.astype(str), return_inverse=True)
    labels = torch.cat([torch.from_numpy(numbers), learnt.labels + len(classes)])
    scenes = torch.cat([torch.from_numpy(batch.manifest.scenes), learnt.scenes + len(batch)])
    features = torch.cat([batch.frozen, learnt.features])
    return find_foreign(features, labels, scenes, torch.arange(len(labels))).is_foreign[: len(batch)]


def _share_of_alarms(state: GuardState, features: Features) -> float:
    sample = features[fixed_sample(len(features), kernel.CHUNK)]
    return (state.scorer(sample, state.false_alarm_rate).kinds > 0).double().mean().item()
