"""The guard of a run, from the features that its evaluation already holds."""

import logging
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from dfc.data.manifest import are_junk
from dfc.data.pixels.changes import TOLERANCES
from dfc.errors import DfcError
from dfc.evaluation.final import FinalEvaluation
from dfc.features.encoder import Encoders
from dfc.features.sets import ImageSet, Listing
from dfc.guard.fit import FitOptions, Part, fit_parts
from dfc.guard.junk import can_pay_for, too_much_junk
from dfc.guard.report_card import with_cautions
from dfc.guard.state import GuardState
from dfc.ood.conformal import check_enough

log = logging.getLogger(__name__)

SAVED = "saved"
_PARTS = ("train", "val", "calibration")
_REMEDY = "Remove those files if they do not belong to your source. If they do, use `dfc guard fit --junk genuine`."


class RunNetworks(NamedTuple):
    """What a run's guard needs beside the features."""

    encoders: Encoders
    model_config: dict[str, Any] | None  # what builds a user's own network
    train: ImageSet | None  # the training images, unless they are gone
    device: torch.device


def fit_run_guard(
    evaluation: FinalEvaluation, rate: float, networks: Callable[[], RunNetworks]
) -> tuple[GuardState | None, str]:
    """The guard, and SAVED; or None, and the reason. `networks` may be slow. All ranks must call it."""
    sets = evaluation.sets
    try:
        check_enough(len(sets.parts.get("calibration", ())), rate)
    except DfcError as error:
        return _no_guard(error)
    encoders, model_config, train, device = networks()
    parts = {name: Part(sets.parts[name], evaluation.read(sets.parts[name]).to("cpu")) for name in _PARTS}
    parts["train"] = _with_images(parts["train"], train)
    options = FitOptions(rate=rate, has_classifier=True, tolerates=TOLERANCES)
    try:
        state = fit_parts(parts, sets.classes, options, _junk_share(parts, rate), _PARTS, encoders, device)
    except DfcError as error:
        return _no_guard(error)
    return replace(with_cautions(state), encoders=encoders, model_config=model_config), SAVED


def _no_guard(error: DfcError) -> tuple[None, str]:
    log.warning(f"No guard is saved. {error} (--ood.false_alarm_rate; a tenth of the images calibrate.)")
    return None, str(error)


def _with_images(part: Part, images: ImageSet | None) -> Part:
    if images is not None and images.fingerprint == part.listing.fingerprint:
        return Part(
            replace(images, **{field.name: getattr(part.listing, field.name) for field in fields(Listing)}),
            part.features,
        )
    log.warning("The training images are gone or changed, so this guard tolerates no change of light or focus.")
    return part


def _junk_share(parts: dict[str, Part], rate: float) -> float:
    """Of all the images, or of the calibration images if that is more: a published dataset has only those checked."""
    flags, calibration = np.concatenate([part.flags for part in parts.values()]), parts["calibration"]
    share = max(are_junk(flags).mean(), are_junk(calibration.flags).mean())
    if not can_pay_for(share, len(set(calibration.scenes[~are_junk(calibration.flags)])), rate, seed=0):
        raise too_much_junk(np.concatenate([part.listing.samples for part in parts.values()]), flags, rate, _REMEDY)
    return share
