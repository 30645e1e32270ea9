"""A guard on a network that is first tuned on its classes. It has the frozen guard's calibration images."""

import importlib
import logging
import math
from dataclasses import replace

import torch
from torch import Tensor

from dfc.data.splits.stratified import split_collection
from dfc.errors import DfcError
from dfc.features.encoder import DomainEncoder, Encoders
from dfc.features.indexed import read_features
from dfc.features.sets import ImageSet
from dfc.guard.build import rebuild
from dfc.guard.fit import FitOptions, Part, Split, fit_split
from dfc.guard.speeds import Speed, at_speed
from dfc.guard.state import GuardState
from dfc.ood.detectors.layered import Layered
from dfc.ood.features import required
from dfc.ood.precision import full_precision

log = logging.getLogger(__name__)

LARGEST_TUNED_SIZE = 168  # by default: it detects clearly more than 112 px, at about half the cost of 224
_SHARES = {"train": 0.85, "val": 0.15}  # of the images that do not calibrate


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
    frozen: GuardState, split: Split, options: FitOptions, exact: DomainEncoder, weights: str | None, speed: Speed
) -> GuardState:
    """The tuned guard, or the `frozen` one if validation shows harm. `exact` was built from those `weights`."""
    check_tunable(exact, split.classes)
    pool = split.batches["train"]
    splits = split_collection(replace(pool.found, given_splits=None), options.seed, shares=_SHARES)
    splits.require(list(_SHARES))
    batches = split.batches | {name: pool.take(splits.indices(name)) for name in _SHARES}
    before = split._replace(batches=batches, pooled=list(batches))

    # Imported by name and only here, since nothing else in a guard may need Lightning.
    training = importlib.import_module("dfc.training.tuning")
    start = batches["train"].frozen
    network = training.tune_backbone(exact, weights, speed.depth, splits, start, options.seed, frozen.device)
    encoders = Encoders(domain=at_speed(DomainEncoder(network, exact.preprocessing), speed, is_alone=True))
    tuned_batches = {}
    for name, batch in batches.items():
        images = ImageSet.of(f"the {name} images", batch.found.images)
        tuned_batches[name] = replace(batch, features=read_features(encoders, images, frozen.device))
    after = before._replace(batches=tuned_batches)

    was_right, is_right = _validate(before), _validate(after)
    gained, lost = int((is_right & ~was_right).sum()), int((was_right & ~is_right).sum())
    counts = f"{is_right.sum()} of {len(is_right)} validation images correctly, and the frozen one {was_right.sum()}"
    if lost - gained > math.sqrt(lost + gained):  # a standard error, in McNemar's test
        log.warning(f"Tuning did harm, so the frozen network is kept. The tuned one classifies {counts}.")
        return frozen
    log.info(f"The tuned network classifies {counts}.")
    state = fit_split(after, replace(options, is_tuned=True))
    state.scorer.foreign_remoteness = frozen.scorer.foreign_remoteness
    state = replace(state, forecast=frozen.forecast, encoders=encoders.to(frozen.device), device=frozen.device)
    return rebuild(state, "calibration")


@full_precision(torch.device("cpu"))
def _validate(split: Split) -> Tensor:
    """[N] whether a guard that learnt the training images classifies each validation image correctly."""
    parts = (Part.of(name, split.batches[name], split.classes) for name in _SHARES)
    train, val = (part.features.reading("layers") for part in parts)
    detector = Layered()
    detector.fit(train, val)
    return detector.evidence(val.features).outputs.argmax(dim=1) == required(val.labels, "labels")
