"""A new guard, with no training and no OOD examples: from images, from rows of features, or from a run's parts."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from dfc.data.collection import Collection, describe_skipped
from dfc.data.manifest import BLANK, FOREIGN, JUNK, NO_FLAG, are_junk
from dfc.data.readers.user_data import read_user_data
from dfc.errors import DfcError
from dfc.features.encoder import Encoders
from dfc.features.sets import ImageSet, Listing
from dfc.guard import splitting
from dfc.guard.blank import BlankRule
from dfc.guard.build import fit_vote_weights, rebuild
from dfc.guard.gallery import Gallery
from dfc.guard.inputs import Encoded, describe_left_out
from dfc.guard.junk import JunkChoice, as_genuine, can_pay_for, count_fixed_alarms, junk_shares, log_flags, settle_junk
from dfc.guard.own_classifier import classes_by_output
from dfc.guard.rejects import REJECT
from dfc.guard.scorer import Scorer
from dfc.guard.screening import are_seen, without_single_images
from dfc.guard.state import NO_CLASS, Examples, GuardState
from dfc.guard.tolerance import fit_damping
from dfc.ood.conformal import check_enough, images_needed
from dfc.ood.detectors.fused import Fused, layered_terms
from dfc.ood.features import Features, required
from dfc.ood.precision import full_precision
from dfc.ood.scenes import one_of_each
from dfc.ood.suite import make_detector
from dfc.prepare.checks.labels import spelt_alike
from dfc.prepare.steps import prepare

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """What kind of guard to fit."""

    rate: float
    seed: int = 0
    per_class: bool = False
    groups_scenes: bool = True
    junk: JunkChoice = "alarm"
    tolerates: tuple[str, ...] = ()
    thumbnails: bool = False
    has_classifier: bool = False
    is_tuned: bool = False  # the network behind the frozen features was trained on the classes, and on `train`
    keeps_labels: bool = False  # the classifier is the user's own, whose answers the guard only watches over
    classes: Sequence[str] | None = None  # in the order of that classifier's outputs


class Part(NamedTuple):
    """One part of a manifest, or of a run's stored features, whose images may be gone."""

    listing: Listing
    features: Features

    @classmethod
    def of(cls, name: str, images: Encoded, classes: list[str]) -> "Part":
        """All of these images."""
        columns = {"labels": images.numbered(classes), "scenes": images.manifest.scenes, "flags": images.manifest.flags}
        listing = ImageSet.of(name, images.found.images, None, **columns)
        return cls(listing, replace(images.features, labels=listing.labels))  # type: ignore[arg-type]

    @property
    def scenes(self) -> np.ndarray:
        """[N]."""
        return np.arange(len(self.listing)) if self.listing.scenes is None else self.listing.scenes

    @property
    def flags(self) -> np.ndarray:
        """[N]."""
        return np.full(len(self.listing), NO_FLAG) if self.listing.flags is None else self.listing.flags

    def take(self, is_kept: np.ndarray) -> "Part":
        """Those images alone."""
        rows = np.flatnonzero(is_kept)
        return self if is_kept.all() else Part(self.listing.take(rows), self.features[rows])

    def learnable(self) -> "Part":
        """Without the flagged images."""
        return self.take(are_learnable(self.flags, self.listing.labels))


class Prepared(NamedTuple):
    """What a guard is fitted on."""

    images: Encoded
    unseen: Encoded | None  # if there are such images, the networks were trained on all of `images`
    blank_rule: BlankRule


def are_learnable(flags: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
    """[N] the images with no flag. If that is none of a class, the class is hard, and all but its junk is learnt."""
    is_plain = flags == NO_FLAG
    return is_plain if labels is None else is_plain | (~np.isin(labels, labels[is_plain]) & ~are_junk(flags))


def read_images(path: str | Path, reading: Mapping[str, Any], known: Sequence[str] = ()) -> Collection:
    """Given splits are pooled. A class that has no training images, such as a defect under test/, is not learnt."""
    found = spelt_alike(read_user_data(path, flat_label=NO_CLASS, **reading), known)
    if (is_rejected := found.labels == REJECT).any():
        reason = "are marked as rejected. `dfc guard update` learns from those"
        log.warning(describe_left_out(found.images.names[is_rejected], len(found.images), reason))
        found = found.take(np.flatnonzero(~is_rejected))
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
    plan = splitting.UNSEEN if len(sets) > 1 else splitting.LEARNING
    splitting.check_size(len(set(sets[-1].images.digests)), plan, rate)


@full_precision(_CPU)
def prepare_for_fit(images: Encoded, unseen: Encoded | None, options: FitOptions) -> Prepared:
    """Give the images their scenes, parts and flags. The `unseen` ones calibrate, if there are any."""
    if not options.has_classifier:
        images = without_single_images(images)
    pool, plan = images, splitting.AROUND_A_CLASSIFIER if options.has_classifier else splitting.LEARNING
    if unseen is not None:
        is_seen = are_seen(unseen.frozen, images.frozen, None, groups_scenes=options.groups_scenes)
        reason = "are not unseen: they are training images, or show the same scenes"
        pool, plan = unseen.without(is_seen, reason), splitting.UNSEEN
    pool, rule = settle_junk(pool, partial(_split, plan, options), options.junk, options.rate, options.seed)
    log_flags(pool.manifest, (BLANK, JUNK, FOREIGN), "and are not learnt")
    if unseen is None:  # dropping junk may have left a class with one image
        return Prepared(pool if options.has_classifier else without_single_images(pool), None, rule)
    images = replace(images, manifest=prepare(images.found, images.frozen, groups_scenes=options.groups_scenes))
    images = as_genuine(images, rule) if options.junk == "genuine" else images
    log_flags(images.manifest, (BLANK, JUNK, FOREIGN), "and are not learnt")
    return Prepared(images, pool, rule)


def fit_prepared(
    prepared: Prepared, options: FitOptions, encoders: Encoders | None = None, device: torch.device = _CPU
) -> GuardState:
    """`encoders` gave the images their features. Rows of features have none."""
    source = (prepared.unseen or prepared.images).by_part()
    by_part = prepared.images.by_part() | source
    classes = classes_by_output(by_part, options.classes)
    parts = {name: Part.of(name, images, classes) for name, images in by_part.items()}
    junk_share = are_junk((prepared.unseen or prepared.images).manifest.flags).mean()
    state = fit_parts(parts, classes, options, junk_share, list(source), encoders, device)
    return replace(state, blank_rule=prepared.blank_rule, encoders=encoders and encoders.to(device), device=device)


def fit_parts(
    parts: Mapping[str, Part],
    classes: list[str],
    options: FitOptions,
    junk_share: float,
    pooled: Sequence[str],
    encoders: Encoders | None,
    device: torch.device,
) -> GuardState:
    """A guard with no encoders yet: from `train`, `calibration`, and `val` if a network was trained on `train`.

    Args:
        parts: By name.
        classes: By label; empty for a domain filter.
        options: What kind of guard to fit.
        junk_share: Of the source's images. The rate pays for those.
        pooled: The parts that were split from one pool, whose mix of classes is the promised one.
        encoders: For varied copies of the images. Without them, or the images, nothing is tolerated.
        device: Where those run.
    """
    calibration, fixed_alarms = _calibration(parts, pooled, classes, junk_share, options)
    learning = {name: part.learnable() for name, part in parts.items() if name != "calibration"}
    train, val = learning["train"], learning.get("val")
    _check_classes(train.features, classes)

    terms = layered_terms(train.features.offers, has_classifier=options.has_classifier)
    scorer, tolerates = Scorer(Fused(terms, make_detector)), []
    if options.tolerates and encoders is not None and isinstance(train.listing, ImageSet):
        tolerates = list(options.tolerates)
        scorer.damping = fit_damping(encoders.roles["domain"], train.listing, train.features, tolerates, device)
    learnt = _examples(scorer, train, is_tuned_on=options.is_tuned and val is not None)
    gallery = _gallery(train, classes, options)
    if options.is_tuned and val is not None and val.features.labels is not None:
        # These are the only learnt images that show how the network sees new ones.
        more = _examples(scorer, val, is_tuned_on=False)
        learnt = learnt.joined(more._replace(scenes=more.scenes + learnt.scenes.max() + 1))
        gallery = gallery.updated_by(_gallery(val, classes, options))
    if val is not None:
        _fit_with_validation(scorer, train.features, val.features, options)
    state = GuardState(
        classes=classes,
        fitted_classes=max(1, len(classes)),
        false_alarm_rate=options.rate,
        per_class=options.per_class,
        groups_scenes=options.groups_scenes,
        is_tuned=options.is_tuned,
        tolerates=tolerates,
        learnt=learnt,
        calibration=calibration,
        fixed_alarms=fixed_alarms,
        junk_shares=_junk_shares([parts[name] for name in pooled], len(classes)),
        gallery=gallery,
        scorer=scorer,
    )
    return rebuild(state, "domain" if val is not None and not options.is_tuned else "learning")


def _split(plan: splitting.Plan, options: FitOptions, pool: Encoded) -> Encoded:
    split = partial(splitting.split_for_rate, plan=plan, rate=options.rate, seed=options.seed)
    try:
        return replace(pool, manifest=prepare(pool.found, pool.frozen, split, groups_scenes=options.groups_scenes))
    except splitting.TooFewScenes as error:
        given_scenes = len(set(pool.manifest.scenes))
        raise splitting.explain_too_few(error.manifest, pool.frozen, given_scenes, plan, options.rate) from None


def _calibration(
    parts: Mapping[str, Part], pooled: Sequence[str], classes: list[str], junk_share: float, options: FitOptions
) -> tuple[Features, int]:
    """One image of each scene, flagged or not, and the number that stand for what is always an alarm.

    That is junk and, for all that can be known, the classes that give no calibration image.
    """
    part = parts["calibration"]
    ordinary = part.take(~are_junk(part.flags))
    calibration = ordinary.features[one_of_each(ordinary.scenes)]
    uncovered, share = [], junk_share
    if part.listing.labels is not None:
        labels = np.concatenate([np.asarray(parts[name].listing.labels) for name in pooled])
        is_uncovered = ~np.isin(labels, part.listing.labels)
        uncovered, share = [classes[label] for label in np.unique(labels[is_uncovered])], share + is_uncovered.mean()
    if not can_pay_for(share, len(calibration), options.rate, options.seed):
        raise DfcError(
            f"{share:.1%} of the images are junk, or of classes with too few scenes to give a calibration image "
            f"({', '.join(uncovered[:5])}{', ...' if len(uncovered) > 5 else ''}). They would use up a false-alarm "
            f"rate of {100 * options.rate:g}%. Add subjects to those classes, merge or drop them, or raise the rate."
        )
    fixed_alarms = count_fixed_alarms(share, len(calibration), options.seed)
    check_enough(len(calibration) + fixed_alarms, options.rate)
    if options.per_class:
        _check_per_class(calibration, classes, options.rate)
    return calibration, fixed_alarms


def _junk_shares(pooled: list[Part], classes: int) -> list[float]:
    if any(part.listing.labels is None for part in pooled):
        return []
    labels = np.concatenate([np.asarray(part.listing.labels) for part in pooled])
    return junk_shares(labels, are_junk(np.concatenate([part.flags for part in pooled])), classes)


def _check_classes(train: Features, classes: list[str]) -> None:
    learnt = set(required(train.labels, "labels").tolist())
    if missing := [name for label, name in enumerate(classes) if label not in learnt]:
        raise DfcError(
            f"The classes {missing} have no training image that is not blank. Add some, or drop such frames with "
            "`--junk drop`, which leaves them alarms."
        )
    if train.logits is not None and train.logits.shape[1] != len(classes):
        raise DfcError(f"The classifier has {train.logits.shape[1]} outputs, but the classes are {classes}.")


def _examples(scorer: Scorer, part: Part, *, is_tuned_on: bool) -> Examples:
    labels = required(part.features.labels, "labels")
    was_tuned = torch.full_like(labels, is_tuned_on, dtype=torch.bool)
    with full_precision(_CPU):
        features = scorer.frozen(part.features)
    return Examples(features, labels, torch.as_tensor(part.scenes), was_tuned)


def _gallery(part: Part, classes: list[str], options: FitOptions) -> Gallery:
    return Gallery.of(part.listing, part.features.space("domain"), classes, thumbnails=options.thumbnails)


@full_precision(_CPU)
def _fit_with_validation(scorer: Scorer, train: Features, val: Features, options: FitOptions) -> None:
    scorer.fused.fit(scorer.damped(train), scorer.damped(val))
    if options.keeps_labels and val.logits is not None:
        scorer.vote_weights = torch.tensor([0.0, 1.0])
    else:
        fit_vote_weights(scorer, scorer.votes(val), val)


def _check_per_class(calibration: Features, classes: list[str], rate: float) -> None:
    if not classes or calibration.labels is None:
        raise DfcError("A rate for each class needs calibration images with labels.")
    if (most := int(calibration.labels.bincount().max())) < images_needed(rate):
        raise DfcError(
            f"A rate of {rate:g} for each class needs {images_needed(rate):,} calibration images of a class, "
            f"and the largest has {most:,}. Add images, raise the rate, or keep it over all classes."
        )
