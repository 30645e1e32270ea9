"""The guard of a run, from the features that its evaluation already holds."""

import copy
import logging

import numpy as np

from dfc.errors import DfcError
from dfc.evaluation.final import FinalEvaluation
from dfc.features.sets import ImageSet
from dfc.guard.blank import BlankRule
from dfc.guard.fit import FitOptions, Part, fit_parts
from dfc.guard.inputs import measure_images
from dfc.guard.report_card import with_cautions
from dfc.guard.state import GuardState
from dfc.ood.conformal import check_enough
from dfc.ood.suite import Suite

log = logging.getLogger(__name__)

SAVED = "saved"
_PARTS = ("train", "val", "calibration")
_MOST_MEASURED = 2000


def fit_run_guard(evaluation: FinalEvaluation, suite: Suite, rate: float) -> tuple[GuardState | None, str]:
    """A guard that lacks only its encoders, and SAVED; or None, and the reason. All ranks must call it."""
    sets, rule = evaluation.sets, BlankRule()
    try:
        check_enough(len(sets.parts.get("calibration", ())), rate)
        parts = {name: Part(sets.parts[name], evaluation.read(sets.parts[name]).to("cpu")) for name in _PARTS}
        if isinstance(sample := sets.parts["train"].at_most(_MOST_MEASURED), ImageSet):
            measures = measure_images(sample.source.take(sample.indices), None)
            rule = BlankRule.fit(measures, np.array(sets.classes)[sample.labels])
        fitted = suite.layered_fused and copy.deepcopy(suite.layered_fused).cpu()
        options = FitOptions(rate=rate, has_classifier=True)
        return with_cautions(fit_parts(parts, sets.classes, options, rule, _PARTS, fitted)), SAVED
    except DfcError as error:
        log.warning(f"No guard is saved. {error} (--ood.false_alarm_rate; a tenth of the images calibrate.)")
        return None, str(error)
