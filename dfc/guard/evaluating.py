"""Trying a guard on labelled images."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dfc.data.collection import describe_skipped
from dfc.data.readers.user_data import read_user_data
from dfc.errors import DfcError
from dfc.features.indexed import read_features
from dfc.features.sets import ImageSet
from dfc.guard.from_arrays import as_matrix, as_names
from dfc.guard.parts import NO_CLASS
from dfc.guard.state import GuardState
from dfc.guard.trial import RATES, Trial, joined
from dfc.ood.precision import full_precision
from dfc.ood.record import Features

log = logging.getLogger(__name__)

_ROWS = 1024  # judged at a time
_STRAY_SHARE = 0.005  # of the images, too few to move a figure


def usable_rates(guard: GuardState) -> list[float]:
    """The guard's own rate, and those of RATES that it has enough calibration images for."""
    return sorted({guard.false_alarm_rate, *(rate for rate in RATES if rate >= guard.judge.lowest_rate)})


def trial_of(guard: GuardState, given: Any = None, labels: Any = None, **reading: Any) -> Trial:
    """On labelled images, or on rows of features with their `labels`. With neither, the guard's own rehearsal."""
    if given is None:
        if guard.rehearsal is None:
            raise DfcError(
                "This guard holds no forecast, since it is older, was calibrated anew or had no labels to make one "
                "from. Give labelled images."
            )
        return guard.rehearsal
    if guard.encoders is None and not isinstance(given, str | Path):
        matrix = as_matrix(given, width=guard.gallery.features.shape[1])
        names = np.full(len(matrix), NO_CLASS) if labels is None else as_names(labels, "labels", len(matrix))
        return _try(guard, (Features.of({"domain": rows}) for rows in matrix.split(_ROWS)), names)
    guard.image_encoders()
    if labels is not None or not isinstance(given, str | Path):
        raise DfcError("Give one path to labelled images, such as a folder that holds a folder for each class.")
    found = read_user_data(given, flat_label=None if guard.classes else NO_CLASS, **reading)
    if found.skipped:
        log.warning(describe_skipped(found.skipped))
    return _try(guard, _in_batches(guard, ImageSet.of("the images", found.images)), found.labels)


def _in_batches(guard: GuardState, members: ImageSet) -> Iterator[Features]:
    for start in range(0, len(members), _ROWS):
        rows = np.arange(start, min(start + _ROWS, len(members)))
        yield read_features(guard.image_encoders(), members.take(rows), guard.device)


def _try(guard: GuardState, batches: Iterable[Features], labels: np.ndarray) -> Trial:
    known = guard.classes or [NO_CLASS]
    names = [*known, *_unknown_classes(known, set(labels))]
    places = {name: place for place, name in enumerate(names)}
    classes = torch.tensor([places[label] for label in labels])
    trials = []
    for batch, own in zip(batches, classes.split(_ROWS), strict=True):
        with full_precision(batch.features.device):
            finding = guard.judge.examine(batch)
            p, is_right = guard.judge.rank(finding), finding.logits.argmax(dim=1) == own
            new = ~guard.gallery.holds(batch.space("domain"))
        trials.append(Trial(names, own[new], own[new] < len(known), is_right[new], finding.is_foreign[new], p[new]))
    trial = joined(trials)
    if fitted_on := len(labels) - len(trial.classes):
        finding_text = f"{fitted_on:,} of these {len(labels):,} images are ones that the guard was fitted on"
        # A sample of the training images cannot tell which of the others are training images too.
        if fitted_on == len(labels) or (guard.gallery.is_sample and fitted_on > _STRAY_SHARE * len(labels)):
            raise DfcError(f"{finding_text}, which would flatter it. Give images that it has never seen.")
        log.warning(f"{finding_text}, and are left out. If the others calibrated it, their false alarms prove nothing.")
    return trial


def _unknown_classes(known: list[str], found: set[str]) -> list[str]:
    unknown = sorted(map(str, found - set(known)))
    if NO_CLASS in unknown:
        raise DfcError("A guard with classes is evaluated on labelled rows: give `labels`, with no empty name.")
    if not found & set(known):
        log.warning(f"The guard knows none of these classes, so all count as unknown: {', '.join(unknown[:5])}.")
    absent = set(known) - found - {NO_CLASS}
    for name in unknown:
        if twin := next((other for other in absent if other.casefold() == name.casefold().strip()), None):
            log.warning(f"{name!r} counts as an unknown class. If it is the guard's {twin!r}, rename it.")
    return unknown
