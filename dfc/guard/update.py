"""Giving a guard more examples, of its classes or of what it should reject. It needs none of its old images."""

import copy
import logging
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dfc.data.collection import fixed_sample
from dfc.data.manifest import BLANK, NO_FLAG
from dfc.errors import DfcError
from dfc.features.sets import ImageSet
from dfc.guard.blank import BlankRule, GridRule
from dfc.guard.build import rebuild
from dfc.guard.gallery import Gallery
from dfc.guard.inputs import Encoded, list_names
from dfc.guard.junk import JunkChoice
from dfc.guard.rejects import REJECT, Rejects
from dfc.guard.screening import are_copies, are_seen, without_single_images
from dfc.guard.state import NO_CLASS, Examples, GuardState
from dfc.ood import kernel
from dfc.ood.features import Features
from dfc.ood.precision import full_precision
from dfc.ood.remoteness import find_foreign
from dfc.ood.scenes import find_scenes
from dfc.prepare.checks.blank import flag_blanks

log = logging.getLogger(__name__)

MANY_ALARMS = 0.25
_MOST_REJECTS = 1024  # the latest are kept


@full_precision(torch.device("cpu"))
def update(state: GuardState, labelled: Encoded | None, rejected: Encoded | None, junk: JunkChoice) -> GuardState:
    """A copy that has also learnt the labelled images, and catches more like the rejected ones."""
    rejects = [] if rejected is None else [rejected]
    if labelled is not None and (is_marked := labelled.found.labels == REJECT).any():
        rejects.append(labelled.take(np.flatnonzero(is_marked)))
        labelled = None if is_marked.all() else labelled.take(np.flatnonzero(~is_marked))
    if labelled is not None:
        labelled = _fit_to_learn(state, labelled, junk)
        state = with_examples(state, labelled)
    for batch in rejects:
        state = _with_rejects(state, batch)
    if emptied := sorted(set(range(max(1, len(state.classes)))) - set(state.learnt.labels.tolist())):
        raise DfcError(
            f"These labels leave no image of {[(state.classes or ['its domain'])[label] for label in emptied]}. To "
            "rename a taught class, update the guard from before it was taught; for any other, fit a new guard."
        )
    state = rebuild(state, "learning")
    state = state if state.accepts_blanks else with_todays_blank_rule(state)

    share = 0 if labelled is None else share_of_alarms(state, labelled.features)
    if share > max(MANY_ALARMS, 2 * state.false_alarm_rate):
        cause = " Its trained network still finds them strange: train again with them, or teach them as a new class."
        log.warning(f"{share:.0%} of these very images are still alarms.{cause if state.scorer.has_classifier else ''}")
    for batch in rejects:
        is_accepted = (state.scorer(batch.features, state.false_alarm_rate).kinds == 0).numpy()
        if len(names := batch.found.images.names[is_accepted & (batch.manifest.flags != BLANK)]):
            finding = "rejected image(s) are still accepted, since the network cannot tell them from known ones"
            log.warning(list_names(f"{len(names):,} {finding}", names))
    return state


def with_examples(state: GuardState, batch: Encoded) -> GuardState:
    """With these images among the learnt ones, in the place of any that they repeat. It must then be rebuilt."""
    classes = [*state.classes, *sorted(set(batch.found.labels) - {*state.classes, NO_CLASS})]
    members = ImageSet.of("the new images", batch.found.images, labels=batch.numbered(classes))
    old, features = state.learnt, state.scorer.frozen(batch.features)
    new_scenes = torch.from_numpy(batch.manifest.scenes) + old.scenes.max() + 1
    is_tuned_on = are_copies(features, old.features[old.is_tuned_on])
    new = Examples(features, torch.as_tensor(members.labels), new_scenes, torch.from_numpy(is_tuned_on))
    if (is_replaced := are_copies(old.features, features)).any():
        log.info(f"It had learnt {is_replaced.sum():,} of these images already; they take the labels given now.")
    learnt = old.take(~is_replaced).joined(new)
    if state.groups_scenes:  # a new image may show the subject of an old one
        scenes = find_scenes(learnt.features, learnt.labels.numpy(), learnt.scenes.numpy())
        learnt = learnt._replace(scenes=torch.from_numpy(scenes))
    has_thumbnails = state.gallery.thumbnails is not None
    added = Gallery.of(members, batch.features.space("domain"), classes, thumbnails=has_thumbnails)
    if batch.files is not None:
        added = replace(added, given_paths=[batch.files.get(digest, "") for digest in added.digests])
    gallery, rejects = state.gallery.with_digests().updated_by(added), state.scorer.rejects.examples
    if (is_forgiven := are_copies(rejects, features)).any():
        log.info(f"{is_forgiven.sum():,} of these images had been rejected; they take the labels given now.")
        state = _rejecting(state, rejects[~is_forgiven])
    return replace(state, classes=classes, learnt=learnt, gallery=gallery)


def _with_rejects(state: GuardState, batch: Encoded) -> GuardState:
    """The user's word removes these images from the learnt ones, and from those that calibrate."""
    features, earlier = state.scorer.frozen(batch.features), state.scorer.rejects.examples
    calibration = state.calibration_features()
    is_learnt = are_copies(state.learnt.features, features)
    is_calibrating = are_copies(state.scorer.frozen(calibration), features)
    if count := is_learnt.sum() + is_calibrating.sum():
        log.info(f"{count:,} of the rejected images were among the guard's known ones, and no longer are.")
    examples = torch.cat([earlier[~are_copies(earlier, features)], features]) if len(earlier) else features
    gallery = state.gallery.with_digests().without(batch.found.images.digests)
    state = replace(
        state, learnt=state.learnt.take(~is_learnt), calibration=calibration[~is_calibrating], gallery=gallery
    )
    return _rejecting(state, examples[-_MOST_REJECTS:])


def _rejecting(state: GuardState, examples: Tensor) -> GuardState:
    scorer = copy.deepcopy(state.scorer)
    scorer.rejects = Rejects.of(examples)
    return replace(state, scorer=scorer)


def with_todays_blank_rule(state: GuardState) -> GuardState:
    """The rule that a new guard has."""
    if isinstance(state.blank_rule, GridRule):
        log.info("This guard's rule for masks and dim frames is replaced: only nearly constant frames count as blank.")
    return replace(state, blank_rule=BlankRule())


def _fit_to_learn(state: GuardState, batch: Encoded, junk: JunkChoice) -> Encoded:
    calibration = state.calibration_features()
    if not state.classes and batch.found.classes != [NO_CLASS]:
        log.warning("This guard is a domain filter. It learns to accept these images, and not their labels.")
        batch = batch.labelled([NO_CLASS] * len(batch))
    batch = replace(batch, manifest=batch.manifest if state.accepts_blanks else flag_blanks(batch.manifest))
    batch = batch.without(batch.manifest.flags != NO_FLAG, "are blank, and a guard never learns those")
    # A calibration image that was learnt would score too low, and the rate would no longer hold.
    features, calibrating = state.scorer.frozen(batch.features), state.scorer.frozen(calibration)
    is_seen = are_seen(features, calibrating, calibration.labels, groups_scenes=state.groups_scenes)
    batch = batch.without(is_seen, "calibrate the guard, or show the same scenes, so that its rate rests on them")
    known = [*state.classes, NO_CLASS]
    batch = without_single_images(batch, known).grouped(state.groups_scenes)
    if junk != "genuine":
        reason = "are foreign to the others. To have the guard accept their like, add `--junk genuine`"
        batch = batch.without(_are_foreign(batch, state.scorer.frozen(batch.features), state.learnt).numpy(), reason)
    return without_single_images(batch, known)


def _are_foreign(batch: Encoded, features: Tensor, learnt: Examples) -> Tensor:
    """The batch's classes count as further ones, since it may teach a class quite a new look."""
    classes, numbers = np.unique(batch.found.labels.astype(str), return_inverse=True)
    labels = torch.cat([torch.from_numpy(numbers), learnt.labels + len(classes)])
    scenes = torch.cat([torch.from_numpy(batch.manifest.scenes), learnt.scenes + len(batch)])
    features = torch.cat([features, learnt.features])
    witnesses = torch.arange(len(labels))
    found = find_foreign(features, labels, scenes, witnesses)
    if found.is_foreign[: len(batch)].any():  # in a tiny class, one stray makes the others seem foreign too
        worst = found.remoteness[: len(batch)].argmax()
        found = find_foreign(features, labels, scenes, witnesses[witnesses != worst])
    return found.is_foreign[: len(batch)]


def share_of_alarms(state: GuardState, features: Features) -> float:
    """Among a sample of these images."""
    sample = features[fixed_sample(len(features), kernel.CHUNK)]
    return (state.scorer(sample, state.false_alarm_rate).kinds > 0).double().mean().item()
