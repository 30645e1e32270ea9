"""Dealing a user's images or rows into the parts that a guard is fitted on."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dfc.data.collection import Collection
from dfc.data.splits.scenes import scene_numbers
from dfc.data.splits.stratified import split_collection
from dfc.errors import DfcError
from dfc.features.sets import ImageSet
from dfc.ood.conformal import images_needed

NO_CLASS = ""
_SHARES = {"train": 0.6, "val": 0.2, "calibration": 0.2}
_UNSEEN_SHARES = {"val": 0.5, "calibration": 0.5}


def deal(whole: Collection, unseen: Collection | None, rate: float, seed: int) -> dict[str, Collection]:
    """`train`, `val` and `calibration`; the last two come from `unseen` if it is given."""
    shares, pool = (_SHARES, whole) if unseen is None else (_UNSEEN_SHARES, unseen)
    splits = split_collection(pool, seed, shares=shares)
    parts = {"train": whole} | {part: pool.take(splits.indices(part)) for part in shares}
    scenes = scene_numbers(pool)
    calibrating = len(set(scenes[splits.indices("calibration")]))
    if calibrating < images_needed(rate) or len(parts["val"].images) < 2:
        raise DfcError(
            f"A false-alarm rate of {rate:g} needs at least {images_needed(rate):,} calibration images, so about "
            f"{math.ceil(images_needed(rate) / shares['calibration']):,} distinct images, scenes or groups, in classes "
            f"of five or more; these {len(set(scenes)):,} give {calibrating:,}. Add images or raise the rate."
        )
    return parts


def as_sets(parts: dict[str, Collection], classes: Sequence[str]) -> dict[str, ImageSet]:
    """The parts, with labels as positions in `classes` wherever all are among them."""
    numbers = {name: number for number, name in enumerate(classes)}
    sets = {}
    for name, part in parts.items():
        labels = np.array([numbers[label] for label in part.labels]) if set(part.labels) <= numbers.keys() else None
        sets[name] = ImageSet.of(name, part.images, labels=labels, scenes=scene_numbers(part))
    return sets


def relabelled(members: ImageSet, order: np.ndarray) -> ImageSet:
    """With class c at position `order[c]`."""
    return members if members.labels is None else replace(members, labels=order[members.labels])
