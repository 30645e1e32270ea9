"""Fitting a guard on images alone, with no training and no OOD examples."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from dfc.data.collection import Collection, describe_skipped
from dfc.data.pixels.preprocessing import Preprocessing
from dfc.data.pixels.store import Pixels
from dfc.data.readers.user_data import read_user_data
from dfc.data.splits.stratified import split_collection
from dfc.errors import DfcError
from dfc.features.domain_encoder import DomainEncoder
from dfc.features.extraction import encode
from dfc.features.precision import full_precision
from dfc.guard.contents import Contents
from dfc.guard.gallery import Gallery
from dfc.guard.judge import Judge
from dfc.guard.networks import Networks
from dfc.networks.classifier import Classifier
from dfc.ood.conformal import images_needed
from dfc.ood.detectors.fused import Fused, fused_terms
from dfc.ood.record import Features
from dfc.ood.suite import make_detector

log = logging.getLogger(__name__)

_SHARES = {"train": 0.6, "val": 0.2, "calibration": 0.2}
_UNSEEN_SHARES = {"val": 0.5, "calibration": 0.5}
_NO_CLASS = ""


def read_parts(
    images: str | Path, unseen: str | Path | None, rate: float, seed: int, **reading: str | Path | None
) -> dict[str, Collection]:
    """`train`, `val` and `calibration`; the last two come from `unseen` if it is given."""
    whole = _read(images, **reading)
    shares = _SHARES if unseen is None else _UNSEEN_SHARES
    pool = whole if unseen is None else _read(unseen, **reading)
    if unseen is not None:
        trained_on = set(whole.images.digests)
        pool = pool.take(np.flatnonzero([digest not in trained_on for digest in pool.images.digests]))
        if not len(pool.images):
            raise DfcError(f"Every image in {unseen} is also in {images}; the guard needs images never trained on.")
    splits = split_collection(pool, seed, shares=shares)
    parts = {"train": whole} | {part: pool.take(splits.indices(part)) for part in shares}
    if len(parts["calibration"].images) < images_needed(rate) or len(parts["val"].images) < 2:
        raise DfcError(
            f"A false-alarm rate of {rate:g} needs at least {images_needed(rate):,} calibration images, so about "
            f"{math.ceil(images_needed(rate) / shares['calibration']):,} distinct images in {unseen or images}; its "
            f"{len(pool.images):,} give {len(parts['calibration'].images):,}. Add images or raise the rate."
        )
    return parts


def fit_contents(
    parts: dict[str, Collection],
    encoder: DomainEncoder,
    own: tuple[Classifier, Preprocessing] | None,
    classes: Sequence[str] | None,
    *,
    rate: float,
    thumbnails: bool,
    device: torch.device,
) -> Contents:
    train = parts["train"]
    classes = list(classes or train.classes)
    classifier, views = (own[0], [encoder.preprocessing, own[1]]) if own else (None, [encoder.preprocessing])
    head = None if classifier is None else classifier.linear_head()
    _check_classes(parts, classes, None if head is None else head.out_features)
    networks = Networks(encoder.network, classifier, views).to(device)

    def record(name: str) -> Features:
        images = parts[name].images
        is_labelled = {*parts[name].classes} <= {*classes}
        labels = torch.tensor([classes.index(label) for label in parts[name].labels]) if is_labelled else None
        domain_features = encoder(images, device, name)
        if classifier is None:
            return Features(domain_features, None, domain_features, labels)
        encoding = encode(classifier, Pixels(images, views[1]), np.arange(len(images)), device, name)
        return Features(encoding.features, encoding.logits, domain_features, labels)

    fitted_on, val, calibration = (record(name) for name in _SHARES)
    judge = Judge(Fused(fused_terms(has_classifier=own is not None, has_logits=head is not None), make_detector))
    has_classes = classes != [_NO_CLASS]
    with full_precision(val.features.device):
        judge.fused.fit(fitted_on, val)
        judge.settle(val, calibration, has_classes=has_classes)
    gallery = Gallery.of(train.images, train.labels, fitted_on.reading("domain").features, thumbnails=thumbnails)
    return Contents(networks, judge, classes if has_classes else [], gallery, rate)


def _check_classes(parts: dict[str, Collection], classes: list[str], outputs: int | None) -> None:
    trained, held_back = {*parts["train"].classes}, {*parts["val"].classes, *parts["calibration"].classes}
    if trained == {_NO_CLASS} and (outputs is not None or held_back | {*classes} != trained):
        raise DfcError("The training images have no labels. Put them in a folder for each class.")
    if outputs is not None:  # labels only set the temperature of the nearest class mean, which logits replace
        held_back -= {_NO_CLASS}
    if _NO_CLASS in held_back - trained:
        raise DfcError("Without a classifier, the unseen images need labels. Put them in a folder for each class.")
    if strange := sorted((trained ^ {*classes}) | (held_back - trained)):
        raise DfcError(f"The classes {strange} are not both among the class names and among the training images.")
    if outputs not in (None, len(classes)):
        raise DfcError(f"The classifier has {outputs} outputs, but the images have the classes {classes}.")


def _read(path: str | Path, **reading: str | Path | None) -> Collection:
    collection = read_user_data(path, flat_label=_NO_CLASS, **reading)  # type: ignore[arg-type]
    if collection.skipped:
        log.warning(describe_skipped(collection.skipped))
    return Collection(collection.images, collection.labels, groups=collection.groups)  # given splits are pooled
