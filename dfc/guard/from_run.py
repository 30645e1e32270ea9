"""The guard of a run, from the features that its evaluation already holds."""

import logging

from dfc.errors import DfcError
from dfc.evaluation.final import FinalEvaluation
from dfc.guard.fitting import Plan, check_promise, fit_guard
from dfc.guard.state import GuardState
from dfc.ood.suite import Suite

log = logging.getLogger(__name__)

SAVED = "saved"


def fit_run_guard(evaluation: FinalEvaluation, suite: Suite, rate: float) -> tuple[GuardState | None, str]:
    """A guard that lacks only its encoders, and SAVED; or None, and the reason. All ranks must call it."""
    parts = evaluation.sets.parts
    plan = Plan(classes=evaluation.sets.classes, rate=rate, has_classifier=True)
    try:
        check_promise(parts, plan)
        return fit_guard(parts, evaluation.read, plan, suite.layered_fused), SAVED
    except DfcError as error:
        log.warning(f"No guard is saved. {error} (--ood.false_alarm_rate; a tenth of the images calibrate.)")
        return None, str(error)
