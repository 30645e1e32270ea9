"""Moving a guard to the source of some images: it learns one part of them, and calibrates on the rest."""

import logging
import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from dfc.data.images import texts
from dfc.data.manifest import BLANK, JUNK, NO_FLAG, are_junk
from dfc.errors import DfcError
from dfc.guard.build import rebuild
from dfc.guard.diagnosis import Change, Seen, are_too_many, diagnose
from dfc.guard.inputs import Encoded
from dfc.guard.junk import JunkChoice, can_pay_for, count_fixed_alarms, junk_shares, log_flags, settle_junk
from dfc.guard.screening import without_learnt
from dfc.guard.state import GIVEN_LABELS, NO_CLASS, OWN_LABELS, GuardState
from dfc.guard.update import MANY_ALARMS, share_of_alarms, with_examples
from dfc.guard.vetting import ORDINARY, check_is_same_domain, find_strangers, too_many_strangers
from dfc.ood import kernel
from dfc.ood.conformal import check_enough, images_for_ranks, images_needed
from dfc.ood.features import Features
from dfc.ood.precision import full_precision
from dfc.ood.remoteness import FEWEST_OF_A_CLASS, Foreign
from dfc.ood.scenes import find_scenes, one_of_each
from dfc.ood.shift import LEVEL
from dfc.prepare.checks.foreign import flag_foreign

log = logging.getLogger(__name__)

_CALIBRATING_SHARE = 0.4  # of the scenes, at most, unless the rate needs more
_FEWEST_LEARNT = 10  # scenes
_UNSURE_SHARE = 0.2  # of a batch that the guard labels itself, which is not learnt


@full_precision(torch.device("cpu"))
def calibrate(state: GuardState, batch: Encoded, rate: float, junk: JunkChoice) -> GuardState:
    """A copy for the source of these images, which are of known classes. They may have labels."""
    check_enough(len(batch), rate)
    batch = without_learnt(state, _of_known_classes(state, batch)).grouped(state.groups_scenes)
    _check_scenes(batch, rate)
    if junk != "genuine" and _labels_of(state, batch) is None:
        check_is_same_domain(state, batch)
    batch, rule = settle_junk(batch, partial(_flagged, state), junk, rate, seed=0)
    is_junk = are_junk(batch.manifest.flags)
    log_flags(batch.manifest, (BLANK, JUNK), "and count as alarms")
    ordinary = batch.take(np.flatnonzero(~is_junk))

    change = _change_in(state, ordinary)
    if _labels_of(state, batch) is None and len(strangers := find_strangers(state, ordinary, change, rate)):
        if junk != "genuine":
            raise too_many_strangers(ordinary, strangers)
        change = Change.SHIFT  # of a part, which is better learnt than let in by a higher threshold
    is_changed, is_learnt = change is Change.SHIFT, np.zeros(len(ordinary), dtype=bool)
    if is_changed and state.scorer.can_learn:
        is_learnt = _scenes_to_learn(state, ordinary, rate, is_junk.mean())
    moves = bool(is_learnt.any())
    _log_plan(state, ordinary, is_changed=is_changed, moves=moves)
    if moves:
        state = _with_site(state, ordinary.take(np.flatnonzero(is_learnt & (ordinary.manifest.flags == NO_FLAG))))
    calibration = _one_of_each(state, ordinary.take(np.flatnonzero(~is_learnt)))
    labels = _labels_of(state, batch)
    state = replace(
        state,
        calibration=calibration,
        fixed_alarms=count_fixed_alarms(is_junk.mean(), len(calibration), seed=0),
        junk_shares=[] if labels is None else junk_shares(labels.numpy(), is_junk, len(state.classes)),
        false_alarm_rate=rate,
        uncovered=0.0,
        blank_rule=state.blank_rule if state.accepts_blanks else rule,
    )
    return rebuild(state, "learning" if moves else "calibration")


def _of_known_classes(state: GuardState, batch: Encoded) -> Encoded:
    """A guard with one class or none has no use for labels. For any other, they tell what must not be accepted."""
    is_known = np.isin(batch.found.labels, state.classes)
    if not is_known.any() and (len(state.classes) < 2 or batch.found.classes == [NO_CLASS]):
        return batch.labelled([NO_CLASS] * len(batch))
    batch = batch.without(~is_known, "have no label of a known class. `dfc guard update` teaches new classes")
    log.info(f"These images have labels, of {len(batch.found.classes):,} known class(es), which are used.")
    return batch


def _labels_of(state: GuardState, batch: Encoded) -> Tensor | None:
    labels = batch.numbered(state.classes) if state.classes else None
    return None if labels is None else torch.from_numpy(labels)


def _one_of_each(state: GuardState, batch: Encoded) -> Features:
    return replace(batch.features, labels=_labels_of(state, batch))[one_of_each(batch.manifest.scenes)]


def _check_scenes(batch: Encoded, rate: float) -> None:
    try:
        check_enough(len(set(batch.manifest.scenes)), rate)
    except DfcError as error:
        if not batch.manifest.has_related:
            raise
        raise DfcError(f"{error} If each image shows another subject, add --no-group-near-duplicates.") from None


def _flagged(state: GuardState, batch: Encoded) -> Encoded:
    """A new camera may move every image, so junk is what is remote beside the batch's own images."""
    manifest = replace(batch.manifest, parts=texts(["calibration"] * len(batch)))
    rows = np.flatnonzero(manifest.flags == NO_FLAG)
    if len(rows):
        remoteness = state.scorer.examine(batch.features[rows]).remoteness
        ordinary = remoteness.quantile(ORDINARY).clamp(min=1).repeat(len(rows))
        if (labels := _labels_of(state, batch)) is not None:  # it may move one class much farther than another
            for label in torch.nonzero(labels[rows].bincount() >= FEWEST_OF_A_CLASS)[:, 0]:
                own = labels[rows] == label
                ordinary[own] = ordinary[own].maximum(remoteness[own].quantile(ORDINARY))
        manifest = flag_foreign(manifest, rows, Foreign.of(remoteness / ordinary))
    return replace(batch, manifest=manifest)


def _scenes_to_learn(state: GuardState, batch: Encoded, rate: float, junk_share: float) -> np.ndarray:
    """[N] all false if too few would be. Scenes are drawn blindly, so those that calibrate are a fair sample."""
    scenes, random = batch.manifest.scenes, np.random.RandomState(0)
    # A class that was seen on one visit passes for many scenes beside its own images, but not beside the others.
    visits = find_scenes(batch.frozen, np.zeros(len(batch)), scenes) if batch.manifest.has_related else scenes
    firsts = random.permutation(one_of_each(scenes))
    firsts = firsts[random.permutation(len(batch))[visits[firsts]].argsort(kind="stable")]
    # So many give a whole number of alarming ranks, which leaves none of the rate unused.
    ranks = max(1, math.floor(rate * (_CALIBRATING_SHARE * len(firsts) + 1)))
    count = max(images_needed(rate), images_for_ranks(ranks, rate))
    while count < len(firsts) and not can_pay_for(junk_share, count, rate, seed=0):
        count += 1
    if state.per_class:  # each class that could have a rate of its own keeps enough for that
        labels = _labels_of(state, batch)
        labels = (state.scorer.examine(batch.features).labels if labels is None else labels)[firsts]
        for label in torch.nonzero(labels.bincount() >= images_needed(rate))[:, 0]:
            count = max(count, 1 + int(torch.nonzero(labels == label)[images_needed(rate) - 1]))
    is_learnt = ~np.isin(visits, visits[firsts[:count]])
    return is_learnt & (len(set(scenes[is_learnt])) >= _FEWEST_LEARNT)


def _change_in(state: GuardState, batch: Encoded) -> Change:
    """The diagnosis. Labels also show a shift that only some classes feel, or only the accuracy."""
    if state.calibration is None:
        return Change.NONE
    images = _one_of_each(state, batch)
    scored = state.scorer.examine(images)
    alarms = int((state.scorer.rank(scored) <= state.false_alarm_rate).sum())
    has_more_alarms = are_too_many(state, alarms, len(images), state.false_alarm_rate)
    seen = Seen(state.scorer.frozen(images), scored.labels, scored.scores)
    change = diagnose(state, seen, has_more_alarms=has_more_alarms)
    if images.labels is None:
        return change
    is_less_accurate = False
    if state.calibration.labels is not None:
        before, now = state.scored_calibration.labels == state.calibration.labels, scored.labels == images.labels
        table = [[int(is_right.sum()), int((~is_right).sum())] for is_right in (before, now)]
        is_less_accurate = stats.fisher_exact(table, alternative="greater").pvalue < LEVEL
    return Change.SHIFT if has_more_alarms or is_less_accurate else change


def _log_plan(state: GuardState, batch: Encoded, *, is_changed: bool, moves: bool) -> None:
    if moves:
        log.info("The source has changed. The guard learns a part of these images, and calibrates on the others.")
    elif is_changed:
        cause = (
            "there are too few scenes to learn from as well" if state.scorer.can_learn else "this guard cannot learn"
        )
        log.warning(f"The source has changed, but {cause}, so only the threshold moves. It may then catch little.")
    else:
        log.info("No change of source is common to these images, so only the threshold moves.")
    if _labels_of(state, batch) is not None:
        return
    share = share_of_alarms(state, batch.features)
    if share > max(MANY_ALARMS, 5 * state.false_alarm_rate):
        log.warning(
            f"{share:.0%} of these images are alarms to the present guard, and the new one will accept images like "
            "them, so make sure that they are of known classes."
        )
    elif is_changed:
        log.info("Without labels, a new class cannot be told from that change, so all count as known.")


def _with_site(state: GuardState, batch: Encoded) -> GuardState:
    """With these images learnt too. The old ones make room for them if the guard is full."""
    site = GIVEN_LABELS
    if _labels_of(state, batch) is None:
        batch, site = _self_labelled(state, batch), OWN_LABELS
    room = max(kernel.MOST_LANDMARKS - len(batch), kernel.MOST_LANDMARKS // 2)
    state = replace(state, learnt=state.learnt.take(kernel.choose_landmarks(state.learnt.labels, room)), site=site)
    return with_examples(state, batch)


def _self_labelled(state: GuardState, batch: Encoded) -> Encoded:
    """The images that the guard is surest of, labelled once the step that they have in common is taken back."""
    features, learnt, scorer = state.scorer.frozen(batch.features), state.learnt, state.scorer
    is_kept = torch.ones(len(batch), dtype=torch.bool)
    if len(scorer.rejects.examples):
        is_kept = scorer.rejects.leads(features) <= 0
    if len(state.classes) < 2:
        return batch.labelled([(state.classes or [NO_CLASS])[0]] * len(batch)).take(np.flatnonzero(is_kept))
    means = learnt.class_means()
    # The first guess at the step takes the classes to be equally common. The guard's labels would be a worse start,
    # since a large change gives most images the same one.
    guessed = scorer.layered.outputs(features - features.mean(dim=0) + means.mean(dim=0)).argmax(dim=1)
    step = (features - means[guessed]).mean(dim=0)
    as_given, taken_back = scorer.layered.outputs(features), scorer.layered.outputs(features - step)
    # In a batch of mostly one class that guess is wrong, so an image keeps the label that it is surer of.
    outputs = torch.where((_margins(as_given) > _margins(taken_back))[:, None], as_given, taken_back)
    is_kept &= _margins(outputs) >= _margins(outputs).quantile(_UNSURE_SHARE)
    return batch.labelled(texts(state.classes)[outputs.argmax(dim=1).numpy()]).take(np.flatnonzero(is_kept))


def _margins(outputs: Tensor) -> Tensor:
    best, second = outputs.topk(2).values.T
    return best - second
