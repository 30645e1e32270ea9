"""The guard of a run, from the features that its evaluation already holds."""

import copy
import logging

import numpy as np

from dfc.data.manifest import are_junk
from dfc.errors import DfcError
from dfc.evaluation.final import FinalEvaluation
from dfc.guard.fit import FitOptions, Part, fit_parts
from dfc.guard.junk import can_pay_for, too_much_junk
from dfc.guard.report_card import with_cautions
from dfc.guard.state import GuardState
from dfc.ood.conformal import check_enough
from dfc.ood.suite import Suite

log = logging.getLogger(__name__)

SAVED = "saved"
_PARTS = ("train", "val", "calibration")
_REMEDY = "Remove those files if they do not belong to your source. If they do, use `dfc guard fit --junk genuine`."


def fit_run_guard(evaluation: FinalEvaluation, suite: Suite, rate: float) -> tuple[GuardState | None, str]:
    """A guard that lacks only its encoders, and SAVED; or None, and the reason. All ranks must call it."""
    sets = evaluation.sets
    try:
        check_enough(len(sets.parts.get("calibration", ())), rate)
        parts = {name: Part(sets.parts[name], evaluation.read(sets.parts[name]).to("cpu")) for name in _PARTS}
        fitted = suite.layered_fused and copy.deepcopy(suite.layered_fused).cpu()
        options = FitOptions(rate=rate, has_classifier=True)
        return with_cautions(fit_parts(parts, sets.classes, options, _junk_share(parts, rate), _PARTS, fitted)), SAVED
    except DfcError as error:
        log.warning(f"No guard is saved. {error} (--ood.false_alarm_rate; a tenth of the images calibrate.)")
        return None, str(error)


def _junk_share(parts: dict[str, Part], rate: float) -> float:
    """Of all the images, or of the calibration images if that is more: a published dataset has only those checked."""
    flags, calibration = np.concatenate([part.flags for part in parts.values()]), parts["calibration"]
    share = max(are_junk(flags).mean(), are_junk(calibration.flags).mean())
    if not can_pay_for(share, len(set(calibration.scenes[~are_junk(calibration.flags)])), rate, seed=0):
        raise too_much_junk(np.concatenate([part.listing.samples for part in parts.values()]), flags, rate, _REMEDY)
    return share
