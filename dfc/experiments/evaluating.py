"""Evaluating a finished run again, in place. All that can fail comes before the first result is replaced."""

import contextlib
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dfc.errors import DfcError
from dfc.evaluation import meter
from dfc.evaluation.final import FinalEvaluation
from dfc.evaluation.flags import evaluation_settings
from dfc.evaluation.outcome import Outcome
from dfc.evaluation.stored import StoredFeatures
from dfc.experiments.run import stored_features
from dfc.features.encoder import Device, Encoders, choose_device
from dfc.guard import storage
from dfc.guard.from_run import SAVED, fit_run_guard
from dfc.guard.report_card import report_card
from dfc.guard.state import GuardState
from dfc.ood.precision import full_precision
from dfc.ood.suite import Suite
from dfc.runs.checkpoints import read_checkpoint
from dfc.runs.folder import KEYS, RunFolder, checksums_of
from dfc.runs.settings import Settings

log = logging.getLogger(__name__)

_FILTER_KEYS = {"ood.filter_model", "ood.filter_weights", "ood.filter_image_size"}
_OF_AN_EVALUATION = ("tuning_set", "ood_fingerprint", "detectors", "guard", "filter_images_computed", "trained")


@dataclass(frozen=True)
class _GuardChange:
    is_stale: bool = False  # the one that is there must go
    new: GuardState | None = None
    status: str | None = None  # for the record


def trained_runs(roots: Sequence[Path]) -> list[RunFolder]:
    """The runs below some folders that can be evaluated, each once."""
    found = {run.path.resolve(): run for root in roots for run in RunFolder.below(root)}
    usable = []
    for run in found.values():
        if not run.is_trained:
            log.warning(f"{run} is left out, since it has not finished.")
        elif run.record().get("command") == "test" and not run.features.exists() and not run.evaluated_checkpoint:
            log.warning(f"{run} is left out: it is a `test` with no features, whose checkpoint is not known.")
        else:
            usable.append(run)
    if not usable:
        raise DfcError(f"There is no finished run to evaluate in {', '.join(map(str, roots))}.")
    return usable


def evaluate_again(
    folder: RunFolder, wanted: Settings, device: Device = None, moved: Mapping[str, str] | None = None
) -> Outcome:
    """Replace the run's results by those of the `ood` section of `wanted`, and keep the earlier ones."""
    evaluation, chosen = evaluation_settings(wanted), choose_device(device)
    with folder.locked(), stored_features(folder, evaluation, chosen, moved or {}) as stored, full_precision(chosen):
        record, saved = folder.record(), folder.required_settings()
        settings = saved.with_evaluation(wanted.config["ood"])
        changes = settings.evaluation_changes(saved)

        parts, control = record.get("parts") or list(stored.subject.parts), _control(folder)
        final = FinalEvaluation(stored.sets(record["classes"], _needed_parts(parts, stored)), stored.read, chosen)
        suite = evaluation.suite(stored.offers("train")) if stored.traits.is_filtered else None
        outcome = final.classify() if suite is None else final.detect(suite, evaluation, control)
        guard = _guard_change(folder, stored, final, suite, changes)
        outcome.guard_card = [] if guard.new is None else report_card(guard.new)

        details = {"parts": parts, "encoders": stored.fingerprints, "control": meter.as_plain(control)}
        details |= {"settings": settings.group(record)} | ({"guard": guard.status} if guard.status else {})
        kept = {key: value for key, value in record.items() if key not in _OF_AN_EVALUATION}
        _replace(folder, settings, kept | outcome.details | details, outcome, guard, has_changes=bool(changes))
    return outcome


def _needed_parts(parts: list[str], stored: StoredFeatures) -> list[str]:
    """Those that the evaluation reads, and that a run therefore stores."""
    if stored.traits.is_filtered:
        return [part for part in parts if part != "adjacent_val"]
    stored.listing("val")
    voters = [] if "logits" in stored.offers("val") else ["train"]
    return [part for part in parts if part in ("val", "test", "target", *voters)]


def _control(folder: RunFolder) -> meter.Bounds:
    """The meter's reading of the untrained network, which older runs have in their checkpoint alone."""
    record = folder.record()
    if "control" in record or (path := folder.evaluated_checkpoint) is None:
        return meter.from_plain(record.get("control", {}))
    return meter.from_plain(read_checkpoint(path).get("callbacks", {}).get("OODEvaluation", {}).get("control", {}))


def _guard_change(
    folder: RunFolder, stored: StoredFeatures, final: FinalEvaluation, suite: Suite | None, changes: Collection[str]
) -> _GuardChange:
    """Detectors do not change a guard, and another rate keeps its calibration, which may be a site's own."""
    rate, filter_now = stored.settings.false_alarm_rate, stored.fingerprints.get("domain")
    filter_then = folder.record().get("encoders", {}).get("domain", filter_now)
    has_same_filter = not _FILTER_KEYS & set(changes) and filter_now in (None, filter_then)
    is_there = storage.holds_guard(folder.guard)
    if is_there and has_same_filter:
        if "ood.false_alarm_rate" not in changes:
            return _GuardChange(status=SAVED)
        with contextlib.suppress(DfcError):  # a new fit may serve, or will say why not
            guard = storage.load(folder.guard, device="cpu")
            return _GuardChange(new=replace(guard, false_alarm_rate=guard.rate(rate)), status=SAVED)
    if suite is None or not stored.settings.save_guard:
        return _GuardChange(is_stale=is_there)
    fitted, status = fit_run_guard(final, suite, rate)
    if fitted is not None:
        encoders = Encoders(classifier=stored.encoder("classifier"), domain=stored.encoder("domain"))
        if stored.fingerprints["domain"] != filter_now:
            raise DfcError(f"The filter's weights have changed since {folder} stored its features. Delete those.")
        fitted = replace(fitted, encoders=encoders, recipe=stored.subject.recipe)
    return _GuardChange(is_there, fitted, status)


def _replace(
    folder: RunFolder,
    settings: Settings,
    record: dict[str, Any],
    outcome: Outcome,
    guard: _GuardChange,
    *,
    has_changes: bool,
) -> None:
    files, earlier = outcome.files({key: record[key] for key in KEYS}), folder.record()
    if folder.finished and (has_changes or checksums_of(files) != earlier.get("checksums")):
        log.info(f"The earlier result is kept in {folder.set_aside()}")
    folder.write_record(earlier | {"finished": False, "trained": True})  # until all files agree again
    if guard.is_stale:
        log.warning(f"The run's guard does not fit these settings, and is moved to {folder.set_guard_aside()}.")
    if guard.new is not None:
        storage.save(guard.new, folder.guard)
    checksums = folder.write_results(files)
    folder.write_settings(settings)
    folder.write_record(record | {"checksums": checksums, "finished": True})
