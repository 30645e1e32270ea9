"""A guard on a network that is first tuned on its classes. It has the frozen guard's calibration images."""

import importlib
import logging
import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from dfc.data.splits.stratified import split_collection
from dfc.errors import DfcError
from dfc.features.encoder import DomainEncoder, Encoders
from dfc.features.indexed import read_features
from dfc.features.sets import ImageSet
from dfc.guard.build import rebuild
from dfc.guard.fit import FitOptions, Prepared, are_learnable, fit_prepared
from dfc.guard.inputs import Encoded
from dfc.guard.speeds import Speed, at_speed
from dfc.guard.state import GuardState
from dfc.ood.detectors.layered import Layered
from dfc.ood.precision import full_precision

log = logging.getLogger(__name__)

LARGEST_TUNED_SIZE = 168  # by default: it detects clearly more than 112 px, at about half the cost of 224
_SHARES = {"train": 0.85, "val": 0.15}  # of the images that do not calibrate


class Untuned(NamedTuple):
    """The network that tuning starts from."""

    exact: DomainEncoder
    weights: str | None  # the file that it was built from, unless it has the published weights
    encoders: Encoders  # the same at the guard's speed


def check_tunable(exact: DomainEncoder, classes: list[str]) -> None:
    """Refuse now what would fail after the frozen network has read every image."""
    if len(classes) < 2:
        raise DfcError("Tuning learns to tell classes apart, so it needs two or more. Leave out --tune.")
    if "layers" not in exact.offers:
        raise DfcError(
            f"Tuning needs a timm ViT, which {exact.network.name} is not. Leave out --tune. For a larger DINOv2, give "
            "timm's name for it, such as vit_base_patch14_dinov2."
        )


def fit_tuned(
    prepared: Prepared, options: FitOptions, untuned: Untuned, speed: Speed, device: torch.device
) -> GuardState:
    """The tuned guard, or the frozen one if validation shows harm."""
    exact, frozen = untuned.exact, fit_prepared(prepared, options)  # for its forecast, and its limit of the domain
    check_tunable(exact, frozen.classes)
    manifest = prepared.images.manifest
    pool = manifest.indices("train")
    pool = pool[are_learnable(manifest.flags[pool], manifest.collection.labels[pool])]
    splits = split_collection(replace(manifest.collection.take(pool), given_splits=None), options.seed, shares=_SHARES)
    splits.require(list(_SHARES))
    parts = manifest.parts.copy()
    parts[pool] = splits.parts
    before = replace(prepared.images, manifest=replace(manifest, parts=parts))

    # Imported by name and only here, since nothing else in a guard may need Lightning.
    training = importlib.import_module("dfc.training.tuning")
    start = before.frozen[pool[splits.indices("train")]]
    network = training.tune_backbone(exact, untuned.weights, speed.depth, splits, start, options.seed, device)
    encoders = Encoders(domain=at_speed(DomainEncoder(network, exact.preprocessing), speed, is_alone=True))
    images = ImageSet.of("the images", manifest.collection.images)
    after = replace(before, features=read_features(encoders, images, device))

    was_right, is_right = _validate(before.take(pool)), _validate(after.take(pool))
    gained, lost = int((is_right & ~was_right).sum()), int((was_right & ~is_right).sum())
    counts = f"{is_right.sum()} of {len(is_right)} validation images correctly, and the frozen one {was_right.sum()}"
    if lost - gained > math.sqrt(lost + gained):  # a standard error, in McNemar's test
        log.warning(f"Tuning did harm, so the frozen network is kept. The tuned one classifies {counts}.")
        return fit_prepared(prepared, options, untuned.encoders, device)
    log.info(f"The tuned network classifies {counts}.")
    state = fit_prepared(prepared._replace(images=after), replace(options, is_tuned=True), encoders, device)
    state.scorer.foreign_remoteness = frozen.scorer.foreign_remoteness
    return rebuild(replace(state, forecast=frozen.forecast), "calibration")


@full_precision(torch.device("cpu"))
def _validate(images: Encoded) -> Tensor:
    """[N] whether a guard that learnt the training images classifies each validation image correctly."""
    labels, detector = torch.from_numpy(images.manifest.labels), Layered()
    train, val = (images.manifest.indices(name) for name in _SHARES)
    detector.learn(images.frozen[train], labels[train])
    return detector.outputs(images.frozen[val]).argmax(dim=1) == labels[val]
