"""Evaluating a finished run again, in place. All that can fail comes before the first result is replaced."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from dfc.errors import DfcError
from dfc.evaluation import meter
from dfc.evaluation.final import FinalEvaluation
from dfc.evaluation.flags import evaluation_settings
from dfc.evaluation.outcome import Outcome
from dfc.evaluation.stored import StoredFeatures
from dfc.experiments.run import stored_features
from dfc.features.encoder import Device, Encoders, choose_device
from dfc.guard.finishing import conclude, save_run
from dfc.guard.from_run import RunNetworks
from dfc.ood.precision import full_precision
from dfc.runs.checkpoints import read_checkpoint
from dfc.runs.folder import RunFolder
from dfc.runs.imports import imports_in
from dfc.runs.settings import Settings
from dfc.training import wandb_results

log = logging.getLogger(__name__)

_FILTER_KEYS = {"ood.filter_model", "ood.filter_weights", "ood.filter_image_size"}


def trained_runs(roots: Sequence[Path]) -> list[RunFolder]:
    """The runs below some folders that can be evaluated, each once."""
    found = {run.path.resolve(): run for root in roots for run in RunFolder.below(root)}
    usable = []
    for run in found.values():
        if not run.is_trained:
            log.warning(f"{run} is left out, since it has not finished.")
        elif run.record().command == "test" and not run.features.exists() and not run.evaluated_checkpoint:
            log.warning(f"{run} is left out: it is a `test` run with no stored features and no known checkpoint.")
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
        earlier, saved = folder.current_record(), folder.required_settings()
        settings = saved.with_evaluation(wanted.config["ood"])
        changes = settings.evaluation_changes(saved)

        parts, splits = earlier.parts or list(stored.subject.parts), folder.splits()
        class_of = dict(zip(splits.get("sample", []), splits.get("label", []), strict=False))
        sets = stored.sets(earlier.classes, _needed_parts(parts, stored))
        suite = evaluation.suite(stored.offers("train")) if stored.is_filtered else None
        filters = {stored.fingerprints.get("domain"), earlier.encoders.get("domain")} - {None}
        has_same_filter = len(filters) < 2 and not _FILTER_KEYS & set(changes)
        conclusion = conclude(
            FinalEvaluation(sets, stored.read, chosen, class_of),
            evaluation,
            suite,
            _control(folder),
            partial(_networks, stored),
            standing_guard=folder.guard if has_same_filter else None,
            has_new_rate="ood.false_alarm_rate" in changes or not earlier.finished,  # a kill may have left either rate
            allow=imports_in(saved.config),
        )
        record = replace(earlier, finished=True, trained=False, parts=parts, filter_images_computed=None)
        save_run(folder, settings, replace(record, encoders=stored.fingerprints), conclusion)
        wandb_results.update(folder, earlier)
    return conclusion.outcome


def _needed_parts(parts: list[str], stored: StoredFeatures) -> list[str]:
    """Those that the evaluation reads, and that a run therefore stores."""
    if stored.is_filtered:
        return [part for part in parts if part != "adjacent_val"]
    stored.listing("val")
    voters = [] if "logits" in stored.offers("val") else ["train"]
    return [part for part in parts if part in ("val", "test", "target", *voters)]


def _control(folder: RunFolder) -> meter.Bounds:
    """The meter's reading of the untrained network, which older runs have in their checkpoint alone."""
    record = folder.record()
    if record.control is not None or (path := folder.evaluated_checkpoint) is None:
        return record.control or {}
    return read_checkpoint(path).get("callbacks", {}).get("OODEvaluation", {}).get("control", {})


def _networks(stored: StoredFeatures) -> RunNetworks:
    evaluated_with = stored.fingerprints["domain"]
    encoders = Encoders(classifier=stored.encoder("classifier"), domain=stored.encoder("domain"))
    if stored.fingerprints["domain"] != evaluated_with:
        raise DfcError(
            f"The filter's weights have changed since {stored.store.folder} was written. Delete that folder."
        )
    train = None
    with suppress(DfcError):  # the stored features serve without the dataset
        train = stored.subject.parts.get("train")
    return RunNetworks(encoders, stored.subject.model_config, train, stored.device)
