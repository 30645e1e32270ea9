"""The end of a run, after training or in `dfc evaluate`: the final evaluation, its guard, and saving both."""

import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dfc.errors import DfcError
from dfc.evaluation import meter
from dfc.evaluation.final import FinalEvaluation
from dfc.evaluation.outcome import Outcome
from dfc.evaluation.settings import EvaluationSettings
from dfc.guard import storage
from dfc.guard.from_run import SAVED, RunNetworks, fit_run_guard
from dfc.guard.report_card import report_card
from dfc.guard.state import GuardState
from dfc.ood.suite import Suite
from dfc.runs.folder import RunFolder, checksums_of
from dfc.runs.record import RunRecord
from dfc.runs.settings import Settings

log = logging.getLogger(__name__)

Networks = Callable[[], RunNetworks]  # they are slow to get for a run that is evaluated again


@dataclass(frozen=True)
class Conclusion:
    """What is to be saved."""

    outcome: Outcome
    guard: GuardState | None = None
    keeps_guard: bool = False  # the run's guard stays; `guard`, if any, is that one at another rate


def conclude(
    final: FinalEvaluation,
    settings: EvaluationSettings,
    suite: Suite | None,
    control: meter.Bounds,
    networks: Networks,
    *,
    standing_guard: Path | None = None,
    has_new_rate: bool = False,
    allow: Collection[str] = (),
) -> Conclusion:
    """Evaluate, and write nothing. With no `suite` it measures accuracy alone. All ranks must call it.

    A `standing_guard` is of the same networks. It is kept, since its calibration may be a site's own. `allow`
    names the user's classes that it may import.
    """
    outcome = final.classify(settings) if suite is None else final.detect(suite, settings, control)
    outcome.details["control"] = control
    if standing_guard is not None and storage.holds_guard(standing_guard):
        with suppress(DfcError):  # a new fit may serve at that rate, or will say why not
            kept = storage.load(standing_guard, device="cpu", allow=allow) if has_new_rate else None
            kept = kept and replace(kept, false_alarm_rate=kept.rate(settings.false_alarm_rate))
            outcome.details["guard"] = SAVED
            return Conclusion(outcome, kept, keeps_guard=True)
    if suite is None or not settings.save_guard:
        return Conclusion(outcome)
    guard, outcome.details["guard"] = fit_run_guard(final, settings.false_alarm_rate, networks)
    return Conclusion(outcome, guard)


def save_run(folder: RunFolder, settings: Settings, record: RunRecord, conclusion: Conclusion) -> RunRecord:
    """Replace a run's results, and return its new record.

    What would disagree with the new config goes before that is written. A kill leaves the run unfinished, and the next
    command completes whichever config it finds.
    """
    record, earlier = settings.identified(replace(record, **conclusion.outcome.details)), folder.record()
    files = conclusion.outcome.files(record.keys)
    has_changes = settings.evaluation_changes(folder.required_settings()) or checksums_of(files) != earlier.checksums
    if earlier.finished and has_changes:
        log.info(f"The earlier result is kept in {folder.set_aside()}")
    folder.write_record(replace(earlier, finished=False, trained=earlier.is_trained))
    if storage.holds_guard(folder.guard) and not conclusion.keeps_guard:
        log.warning(f"The run's guard does not fit these settings, and is moved to {folder.set_guard_aside()}.")
    folder.write_results({})
    folder.write_settings(settings)
    save_guard(folder, conclusion)
    record = replace(record, checksums=folder.write_results(files))
    folder.write_record(record)
    return record


def save_guard(folder: RunFolder, conclusion: Conclusion) -> None:
    """Write the new guard, if there is one. The outcome gains its report card."""
    if conclusion.guard is not None:
        storage.save(conclusion.guard, folder.guard)
        conclusion.outcome.guard_card = report_card(conclusion.guard)
