"""A new guard, with no training and no OOD examples: from images, from rows of features, or from a run's parts."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from dfc.data.collection import Collection, describe_skipped
from dfc.data.readers.user_data import read_user_data
from dfc.data.splits.scenes import scene_numbers
from dfc.data.splits.stratified import split_collection
from dfc.errors import DfcError
from dfc.features.sets import ImageSet, Listing
from dfc.guard.blank import BlankRule
from dfc.guard.build import fit_vote_weights, rebuild
from dfc.guard.gallery import Gallery
from dfc.guard.inputs import Batch, describe_left_out
from dfc.guard.labels import spelt_alike
from dfc.guard.own_classifier import classes_by_output
from dfc.guard.scorer import Scorer
from dfc.guard.screening import are_seen, without_foreign, without_single_images
from dfc.guard.state import NO_CLASS, Examples, GuardState
from dfc.ood.conformal import check_enough, images_needed
from dfc.ood.detectors.fused import Fused, layered_terms
from dfc.ood.features import Features, required
from dfc.ood.precision import full_precision
from dfc.ood.scenes import one_of_each
from dfc.ood.suite import make_detector

log = logging.getLogger(__name__)

_CALIBRATION_SHARES: tuple[float, ...] = (0.2, 0.3, 0.4)  # the later ones only where related images leave few scenes
_UNSEEN_SHARE = 0.5


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """What kind of guard to fit."""

    rate: float
    seed: int = 0
    per_class: bool = False
    groups_scenes: bool = True
    thumbnails: bool = False
    has_classifier: bool = False
    is_tuned: bool = False  # the network behind the frozen features was trained on the classes, and on `train`
    keeps_labels: bool = False  # the classifier is the user's own, whose answers the guard only watches over
    classes: Sequence[str] | None = None  # in the order of that classifier's outputs


class Part(NamedTuple):
    """Images with their features."""

    listing: Listing
    features: Features

    @classmethod
    def of(cls, name: str, batch: Batch, classes: list[str]) -> "Part":
        images = ImageSet.of(name, batch.found.images, labels=batch.numbered(classes), scenes=batch.scenes)
        return cls(images, replace(batch.features, labels=images.labels))  # type: ignore[arg-type]

    @property
    def scenes(self) -> np.ndarray:
        return np.arange(len(self.listing)) if self.listing.scenes is None else self.listing.scenes


class Split(NamedTuple):
    """The images that passed screening, by part: `train`, `calibration`, and `val` if a network was trained."""

    batches: dict[str, Batch]
    classes: list[str]
    blank_rule: BlankRule
    pooled: list[str]  # the parts that were split from one pool


def read_images(path: str | Path, reading: Mapping[str, Any], known: Sequence[str] = ()) -> Collection:
    """Given splits are pooled. A class that has no training images, such as a defect under test/, is not learnt."""
    found = read_user_data(path, flat_label=NO_CLASS, **reading)
    found = replace(found, labels=spelt_alike(found.labels, known))
    if found.given_splits is None or "train" not in found.given_splits:
        return found
    is_tested_only = ~np.isin(found.labels, [*found.labels[found.given_splits == "train"], *known])
    if is_tested_only.any():
        classes = ", ".join(sorted(set(found.labels[is_tested_only])))
        reason = f"are of classes that are only under test or val, and not in train ({classes}), so they stay unknown"
        log.warning(describe_left_out(found.images.names[is_tested_only], len(found.images), reason))
    return found.take(np.flatnonzero(~is_tested_only))


def check_size(sets: Sequence[Collection], rate: float) -> None:
    """Refuse too few images, before any network runs. `sets` are the images, and then any unseen ones."""
    for found in sets:
        if found.skipped:
            log.warning(describe_skipped(found.skipped))
    share, scenes = _UNSEEN_SHARE if len(sets) > 1 else _CALIBRATION_SHARES[0], len(set(scene_numbers(sets[-1])))
    if round(share * scenes) < images_needed(rate):
        raise _too_few(rate, share, scenes, round(share * scenes))


@full_precision(torch.device("cpu"))
def screen_and_split(batch: Batch, unseen: Batch | None, options: FitOptions) -> Split:
    """With `unseen`, the networks were trained on `batch`, which cannot calibrate."""
    rule = BlankRule() if batch.measures is None else BlankRule.fit(batch.measures, batch.found.labels)
    batch = without_foreign(batch.without_blanks(rule).grouped(options.groups_scenes))
    if not options.has_classifier:
        batch = without_single_images(batch)
    if unseen is not None:
        is_seen = are_seen(unseen.frozen, batch.frozen, None, groups_scenes=options.groups_scenes)
        unseen = unseen.without(is_seen, "are not unseen: they are training images, or show the same scenes")
        unseen = without_foreign(unseen.without_blanks(rule).grouped(options.groups_scenes))
    batches = _split(batch, unseen, options)
    pooled = list(batches) if unseen is None else ["val", "calibration"]
    return Split(batches, classes_by_output(batches, options.classes), rule, pooled)


def fit_split(split: Split, options: FitOptions) -> GuardState:
    """A guard with no encoders yet."""
    parts = {name: Part.of(name, batch, split.classes) for name, batch in split.batches.items()}
    return fit_parts(parts, split.classes, options, split.blank_rule, split.pooled)


def fit_parts(
    parts: Mapping[str, Part],
    classes: list[str],
    options: FitOptions,
    blank_rule: BlankRule,
    pooled: Sequence[str],
    fitted: Fused | None = None,
) -> GuardState:
    """From `train` and `calibration`, and `val` if a network may have been trained on `train`.

    Args:
        parts: By name.
        classes: By label; empty for a domain filter.
        options: What kind of guard to fit.
        blank_rule: For these images.
        pooled: The parts that were split from one pool, whose mix of classes is the promised one.
        fitted: `layered_fused`, if an evaluation has fitted it on these parts already.
    """
    train, calibration = parts["train"].features, parts["calibration"]
    calibrating = calibration.features[one_of_each(calibration.scenes)]
    check_enough(len(calibrating), options.rate)
    if options.per_class:
        _check_per_class(calibrating, classes, options.rate)
    labels = required(train.labels, "labels")
    if len(labels.unique()) != max(1, len(classes)):
        raise DfcError("A guard needs training images of every class. Give each class more scenes or groups.")
    if train.logits is not None and train.logits.shape[1] != len(classes):
        raise DfcError(f"The classifier has {train.logits.shape[1]} outputs, but the classes are {classes}.")

    scorer = Scorer(fitted or Fused(layered_terms(train.offers, has_classifier=options.has_classifier), make_detector))
    is_tuned_on = torch.full_like(labels, options.is_tuned and "val" in parts, dtype=torch.bool)
    learnt = Examples(scorer.frozen(train), labels, torch.as_tensor(parts["train"].scenes), is_tuned_on)
    gallery = Gallery.of(parts["train"].listing, train.space("domain"), classes, thumbnails=options.thumbnails)
    if options.is_tuned and "val" in parts and (val := parts["val"].features).labels is not None:
        # These are the only learnt images that show how the network sees new ones.
        scenes = torch.as_tensor(parts["val"].scenes) + learnt.scenes.max() + 1
        learnt = learnt.joined(
            Examples(scorer.frozen(val), val.labels, scenes, torch.zeros(len(val), dtype=torch.bool))
        )
        more = Gallery.of(parts["val"].listing, val.space("domain"), classes, thumbnails=options.thumbnails)
        gallery = gallery.updated_by(more)
    state = GuardState(
        classes=classes,
        fitted_classes=max(1, len(classes)),
        false_alarm_rate=options.rate,
        per_class=options.per_class,
        groups_scenes=options.groups_scenes,
        blank_rule=blank_rule,
        uncovered=_uncovered([parts[name].features for name in pooled], calibration.features, classes, options.rate),
        is_tuned=options.is_tuned,
        learnt=learnt,
        calibration=calibrating,
        gallery=gallery,
        scorer=scorer,
    )
    if "val" in parts:
        _fit_with_validation(scorer, train, parts["val"].features, options, is_fitted=fitted is not None)
    return rebuild(state, "cross-validation" if "val" in parts and not options.is_tuned else "learning")


def _fit_with_validation(scorer: Scorer, train: Features, val: Features, options: FitOptions, is_fitted: bool) -> None:
    with full_precision(torch.device("cpu")):
        if not is_fitted:
            scorer.fused.fit(train, val)
        if options.keeps_labels and val.logits is not None:
            scorer.vote_weights = torch.tensor([0.0, 1.0])
        else:
            fit_vote_weights(scorer, val)


def _split(batch: Batch, unseen: Batch | None, options: FitOptions) -> dict[str, Batch]:
    """Scenes stay whole. A classifier has its scales set on `val`, which it has not been trained on either."""
    pool, others, tried = batch, {"train": 1.0}, _CALIBRATION_SHARES
    if unseen is not None:
        pool, others, tried = unseen, {"val": 1.0}, (_UNSEEN_SHARE,)
    elif options.has_classifier:
        others = {"train": 0.75, "val": 0.25}
    scenes = pool.scenes
    for share in tried:
        shares = {name: own * (1 - share) for name, own in others.items()} | {"calibration": share}
        splits = split_collection(replace(pool.found, given_splits=None), options.seed, shares=shares)
        calibrating = len(set(scenes[splits.indices("calibration")]))
        if calibrating >= images_needed(options.rate):
            return {"train": batch} | {name: pool.take(splits.indices(name)) for name in shares}
        if not calibrating:
            break  # the classes are too small, and a larger share would leave nothing of them to learn from
    raise _too_few(options.rate, tried[0], len(set(scenes)), calibrating)


def _too_few(rate: float, share: float, scenes: int, calibrating: int) -> DfcError:
    return DfcError(
        f"A false-alarm rate of {rate:g} needs at least {images_needed(rate):,} calibration images, so about "
        f"{math.ceil(images_needed(rate) / share):,} distinct images, scenes or groups, in classes of five or more; "
        f"these {scenes:,} give {calibrating:,}. Add images of other subjects, or raise the rate."
    )


def _uncovered(pooled: list[Features], calibration: Features, classes: list[str], rate: float) -> float:
    """The share of the images whose classes gave no calibration image. More than the rate is refused."""
    if calibration.labels is None:
        return 0.0
    labels = torch.cat([part.labels for part in pooled if part.labels is not None])
    uncovered = labels[~torch.isin(labels, calibration.labels)]
    names, share = [classes[label] for label in uncovered.unique()], len(uncovered) / len(labels)
    if share > rate:
        raise DfcError(
            f"{len(names):,} class(es), with {share:.1%} of the images, are too small to give a calibration image "
            f"({', '.join(names[:5])}{', ...' if len(names) > 5 else ''}), so false alarms could reach "
            f"{rate + share:.1%} rather than {100 * rate:g}%. Add images to them, or merge or drop them."
        )
    return share


def _check_per_class(calibration: Features, classes: list[str], rate: float) -> None:
    if not classes or calibration.labels is None:
        raise DfcError("A rate for each class needs calibration images with labels.")
    if (most := int(calibration.labels.bincount().max())) < images_needed(rate):
        raise DfcError(
            f"A rate of {rate:g} for each class needs {images_needed(rate):,} calibration images of a class, "
            f"and the largest has {most:,}. Add images, raise the rate, or keep it over all classes."
        )
