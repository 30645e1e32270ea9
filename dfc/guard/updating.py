"""Teaching a guard more classes or examples, from what it remembers of its old images."""

import copy
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dfc.data.collection import Collection, fixed_sample
from dfc.data.readers.class_names import warn_of_odd_classes
from dfc.data.splits.scenes import scene_numbers
from dfc.errors import DfcError
from dfc.features.indexed import read_features
from dfc.features.sets import ImageSet
from dfc.guard.from_arrays import as_collection, as_matrix
from dfc.guard.from_images import read_images
from dfc.guard.gallery import Gallery
from dfc.guard.known import Known
from dfc.guard.memory import Examples
from dfc.guard.parts import NO_CLASS
from dfc.guard.relearning import relearn
from dfc.guard.state import GuardState
from dfc.ood import kernel
from dfc.ood.precision import full_precision
from dfc.ood.record import Features, required

log = logging.getLogger(__name__)

_STILL_ALARMS = 0.25
_SAME = 1e-5  # a squared distance, over the squared length, that only float16's rounding explains


def updated(guard: GuardState, given: Any, labels: Any, groups: Any, **reading: Any) -> GuardState:
    """A copy that has also learnt labelled images, or rows of features with their `labels`."""
    memory = guard.remembered()
    found, features = _read(guard, given, labels, groups, reading)
    known = Known(guard)
    with full_precision(features.features.device):
        fresh = _not_calibrating(known, features)
        found, features = found.take(fresh), features[fresh]
        classes = [*guard.classes, *sorted(set(found.labels) - set(guard.classes))] if guard.classes else []
        warn_of_odd_classes(classes)
        places = {name: place for place, name in enumerate(classes)}
        members = ImageSet.of("new", found.images, labels=np.array([places.get(name, 0) for name in found.labels]))
        features = replace(features, labels=members.labels)  # type: ignore[arg-type]

        old = memory.examples(guard.layered_judge())
        scenes = torch.from_numpy(scene_numbers(found)) + _unused_scene(guard, old)
        new = Examples(features.space(known.space), required(features.labels, "labels"), scenes)
        is_replaced = _are_among(known, old.features, new.features)
        if is_replaced.any():
            log.info(
                f"It had learnt {int(is_replaced.sum()):,} of these images already; they take the labels given now."
            )
        examples = old.take(~is_replaced).followed_by(new)
        if emptied := sorted(set(range(len(classes))) - set(examples.labels.tolist())):
            raise DfcError(
                f"These labels leave no image of {[classes[place] for place in emptied]}. To rename a taught class, "
                "update the guard from before it was taught; for any other, fit a new guard."
            )
        grown = replace(guard, judge=copy.deepcopy(guard.judge), classes=classes)
        grown = relearn(grown, examples, *_taught(known, features, scenes))
        _check_accepted(grown, features)
    added = Gallery.of(members, features.space("domain"), classes, thumbnails=guard.gallery.thumbnails is not None)
    return replace(grown, gallery=guard.gallery.updated_by(added))


def _read(
    guard: GuardState, given: Any, labels: Any, groups: Any, reading: dict[str, Any]
) -> tuple[Collection, Features]:
    if guard.encoders is None and not isinstance(given, str | Path):
        matrix = as_matrix(given, width=guard.gallery.features.shape[1])
        if guard.classes and labels is None:
            raise DfcError("A guard with classes learns from labelled rows: give `labels`.")
        found, features = as_collection(matrix, labels, groups), Features.of({"domain": matrix})
    else:
        encoders = guard.image_encoders()
        if labels is not None or groups is not None or not isinstance(given, str | Path):
            raise DfcError("Give one path to labelled images, such as a folder that holds a folder for each class.")
        found = read_images(given, grouped=True, flat_label=None if guard.classes else NO_CLASS, **reading)
        features = read_features(encoders, ImageSet.of("the new images", found.images), guard.device)
    if not guard.classes and found.classes != [NO_CLASS]:
        log.warning(
            "This guard is a domain filter, with no classes. It learns to accept these images, not their labels."
        )
    return found, features


def _check_accepted(guard: GuardState, learnt: Features) -> None:
    sample = learnt[fixed_sample(len(learnt), kernel.CHUNK)]
    share = (guard.judge(sample, guard.false_alarm_rate).kinds > 0).double().mean().item()
    if share > max(_STILL_ALARMS, 2 * guard.false_alarm_rate):
        cause = " Its trained network still finds them strange: train again with them, or teach them as a new class."
        log.warning(f"{share:.0%} of these very images are still alarms.{cause if len(guard.judge.terms) > 1 else ''}")


def _not_calibrating(known: Known, features: Features) -> np.ndarray:
    """Rows. A calibration image that was learnt would score too low, and the rate would no longer hold."""
    assert known.calibration is not None
    repeats = known.bursts().repeat(known.points(features.space(known.space)), known.points(known.calibration))
    if repeats.all():
        raise DfcError(
            "The guard's rate rests on these very images, so it cannot learn them. Give others, or fit anew."
        )
    if repeats.any():
        log.warning(
            f"{int(repeats.sum()):,} of these images calibrate the guard, or repeat one that does, and are left out."
        )
    return np.flatnonzero(~repeats.numpy())


def _are_among(known: Known, features: Tensor, others: Tensor) -> Tensor:
    points, is_among = known.points(features), torch.zeros(len(features), dtype=torch.bool)
    for chunk in others.split(kernel.CHUNK):
        nearest = kernel.distances_between(points, known.points(chunk)).amin(dim=1)
        is_among |= nearest <= _SAME * points.square().sum(dim=1)
    return is_among


def _unused_scene(guard: GuardState, old: Examples) -> int:
    taught = guard.remembered().taught
    return 1 + int(torch.cat([old.scenes, *([] if taught is None else [taught[1]])]).max())


def _taught(known: Known, features: Features, scenes: Tensor) -> tuple[Features, Tensor]:
    """The images of classes that the guard was not fitted with, from earlier updates too, and their scenes."""
    memory = known.guard.remembered()
    is_taught = required(features.labels, "labels") >= memory.fitted_classes
    if memory.taught is None:
        return features[is_taught], scenes[is_taught]
    earlier, earlier_scenes = memory.taught
    kept = ~_are_among(known, earlier.space(known.space), features.space(known.space))
    parts = earlier[kept], features[is_taught]
    spaces = {name: torch.cat([part.space(name) for part in parts]) for name in earlier.spaces}
    labels = torch.cat([required(part.labels, "labels") for part in parts])
    return Features.of(spaces, labels=labels), torch.cat([earlier_scenes[kept], scenes[is_taught]])
