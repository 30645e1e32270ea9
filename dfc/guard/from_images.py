"""A guard from a user's images, with no training and no OOD examples, around their own classifier if they have one."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

from dfc.data.collection import Collection, describe_skipped
from dfc.data.readers.user_data import read_user_data
from dfc.data.splits.scenes import group_near_duplicates, near_duplicate_groups, thumbnails_of
from dfc.errors import DfcError
from dfc.features.encoder import Encoders
from dfc.features.indexed import read_features
from dfc.features.sets import ImageSet
from dfc.guard.fitting import Plan, check_promise, fit_guard
from dfc.guard.parts import NO_CLASS, as_sets, relabelled
from dfc.guard.state import GuardState
from dfc.ood import suspects
from dfc.ood.detectors.fused import frozen_space
from dfc.ood.precision import full_precision
from dfc.ood.record import Features, required

log = logging.getLogger(__name__)

_MOST_SUSPECTS = 3  # of each kind


def read_images(path: str | Path, *, grouped: bool, flat_label: str | None = NO_CLASS, **reading: Any) -> Collection:
    """Any given splits are pooled. With `grouped`, near-duplicates count as one group."""
    found = read_user_data(path, flat_label=flat_label, **reading)
    if found.skipped:
        log.warning(describe_skipped(found.skipped))
    pooled = Collection(found.images, found.labels, groups=found.groups)
    return group_near_duplicates(pooled) if grouped else pooled


def never_trained_on(unseen: Collection, trained: Collection, *, grouped: bool) -> Collection:
    """`unseen` without what shares its content or, if `grouped`, its scene with a training image."""
    is_seen = np.isin(unseen.images.digests.astype(str), trained.images.digests.astype(str))
    if grouped:
        scenes = near_duplicate_groups(np.concatenate([thumbnails_of(unseen.images), thumbnails_of(trained.images)]))
        is_seen |= np.isin(scenes[: len(is_seen)], scenes[len(is_seen) :])
    if is_seen.all():
        raise DfcError("Every unseen image is also among the training images; the guard needs some never trained on.")
    if is_seen.any():
        log.warning(
            f"{is_seen.sum():,} unseen images are copies or near-duplicates of training images, and are left out."
        )
    return unseen.take(np.flatnonzero(~is_seen))


def fit_on_images(
    parts: dict[str, Collection], encoders: Encoders, named: Sequence[str] | None, plan: Plan, device: torch.device
) -> GuardState:
    """`named` are the classes in the order that the user gave, if any; `plan.classes` is filled in here."""
    classes = [str(name) for name in named] if named is not None and len(named) else parts["train"].classes
    head = encoders.head
    _check_classes(parts, classes, None if head is None else len(head.weight))
    sets = as_sets(parts, classes)
    plan = replace(plan, classes=[] if classes == [NO_CLASS] else classes)
    check_promise(sets, plan)
    features = {name: read_features(encoders, members, device) for name, members in sets.items()}

    if head is not None and (order := _order_of_outputs(features["train"], classes)) is not None:
        fitting = [classes[position] for position in np.argsort(order)]
        finding = f"On the training images, the classifier's outputs fit the class order {fitting}, not {classes}."
        if named is not None:
            log.warning(f"{finding} The order that you gave is used.")
        else:
            log.warning(f"{finding} The first is used; give `classes` to choose.")
            sets = {name: relabelled(members, order) for name, members in sets.items()}
            plan = replace(plan, classes=fitting)
    _name_suspects(sets, features, plan.classes)
    contents = fit_guard(sets, lambda members: replace(features[members.name], labels=members.labels), plan)  # type: ignore[arg-type]
    return replace(contents, encoders=encoders.to(device), device=device)


def _name_suspects(sets: dict[str, ImageSet], features: dict[str, Features], classes: list[str]) -> None:
    """One dead frame among the training images is enough to make a guard accept a dead camera."""
    labelled = [members for members in sets.values() if members.labels is not None]
    names = np.concatenate([members.samples for members in labelled])
    labels = torch.cat([torch.as_tensor(members.labels) for members in labelled])
    digests = np.concatenate([members.digests for members in labelled]).astype(str)
    copies = torch.from_numpy(np.unique(digests, return_inverse=True)[1])
    if len(copies.unique()) < suspects.FEWEST_IMAGES:
        return
    spaces = (frozen_space(features["train"].offers), "domain")
    richest, last = (torch.cat([features[one.name].space(space) for one in labelled]) for space in spaces)
    with full_precision(labels.device):
        found = suspects.find_suspects(richest, last, labels, copies)
    lines = [f"  {names[row]} is unlike the other images" for row in found.foreign[:_MOST_SUSPECTS]]
    for row in found.mislabelled[:_MOST_SUSPECTS]:
        lines.append(f"  {names[row]} looks like {classes[found.likelier[row]]}, not {classes[labels[row]]}")
    if lines:
        heading = "The guard will accept the like of every image that it is given. The most doubtful are:"
        log.warning("\n".join([heading, *lines, "`dfc data audit` takes a closer look."]))


def _order_of_outputs(train: Features, classes: list[str]) -> np.ndarray | None:
    """Each class's output, if most images of some classes clearly get another output than their own."""
    labels, predicted = required(train.labels, "labels").numpy(), train.space("logits").argmax(dim=1).numpy()
    confusion = np.zeros((len(classes), len(classes)))
    np.add.at(confusion, (labels, predicted), 1)
    confusion /= confusion.sum(axis=1, keepdims=True)
    order = linear_sum_assignment(confusion, maximize=True)[1]
    moved = np.flatnonzero(order != np.arange(len(classes)))
    if len(moved) and (confusion[moved, order[moved]] > 0.5).all():
        return order
    if (accuracy := (labels == predicted).mean()) < 0.5:
        log.warning(
            f"The classifier labels only {accuracy:.0%} of its training images rightly, with the class order "
            f"{classes}. Check `classes`, `image_size`, `mean` and `std`."
        )
    return None


def _check_classes(parts: dict[str, Collection], classes: list[str], outputs: int | None) -> None:
    trained, held_back = {*parts["train"].classes}, {*parts["val"].classes, *parts["calibration"].classes}
    if trained == {NO_CLASS} and (outputs is not None or held_back | {*classes} != trained):
        raise DfcError("The training images have no labels. Put them in a folder for each class.")
    if outputs is not None:  # labels only set the temperature of the nearest class mean, which logits replace
        held_back -= {NO_CLASS}
    if NO_CLASS in held_back - trained:
        raise DfcError("Without a classifier, the unseen images need labels. Put them in a folder for each class.")
    if strange := sorted((trained ^ {*classes}) | (held_back - trained)):
        raise DfcError(f"The classes {strange} are not both among the class names and among the training images.")
    if len(classes) != len(trained):
        raise DfcError(f"The class names {classes} hold one twice.")
    if outputs not in (None, len(classes)):
        raise DfcError(f"The classifier has {outputs} outputs, but the images have the classes {classes}.")
