"""The guard of a run, from the features that its evaluation already holds."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from dfc.errors import DfcError
from dfc.evaluation.final import FinalEvaluation
from dfc.features import ranks
from dfc.features.encoder import Encoders
from dfc.guard import storage
from dfc.guard.fitting import Plan, check_promise, fit_guard
from dfc.ood.detectors.fused import Fused
from dfc.ood.suite import Suite

log = logging.getLogger(__name__)

SAVED = "saved"


def save_run_guard(
    evaluation: FinalEvaluation,
    suite: Suite,
    rate: float,
    folder: Path,
    networks: Callable[[], tuple[Encoders, dict[str, Any] | None]],
) -> str:
    """Returns SAVED, or why there is no guard. `networks` gives its encoders and recipe. All ranks must call it."""
    parts, fused = evaluation.sets.parts, suite.detectors["fused"]
    assert isinstance(fused, Fused)
    plan = Plan(classes=evaluation.sets.classes, rate=rate, has_classifier=True)
    try:
        check_promise(parts, plan)
        contents = fit_guard(parts, evaluation.read, plan, fused)
    except DfcError as error:
        log.warning(f"No guard is saved. {error} (--ood.false_alarm_rate; a tenth of the images calibrate.)")
        return str(error)
    if ranks.rank() == 0:
        encoders, recipe = networks()
        storage.save(replace(contents, encoders=encoders, recipe=recipe), folder)
    return SAVED
