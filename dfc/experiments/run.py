"""A finished run: its features, and evaluating it again from them."""

import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from dfc.errors import DfcError, suggestion
from dfc.evaluation import meter
from dfc.evaluation.final import FinalEvaluation
from dfc.evaluation.flags import evaluation_settings, with_flags
from dfc.evaluation.outcome import Outcome
from dfc.evaluation.settings import PART_NAMES, EvaluationSettings
from dfc.evaluation.stored import StoredFeatures
from dfc.features.encoder import Device, Encoders, choose_device
from dfc.guard import storage
from dfc.guard.from_run import SAVED, save_run_guard
from dfc.ood.precision import full_precision
from dfc.ood.record import Features
from dfc.ood.suite import Suite
from dfc.runs.checkpoints import read_checkpoint
from dfc.runs.features import FeatureStore
from dfc.runs.folder import KEYS, RunFolder, checksums_of
from dfc.runs.settings import Settings

if TYPE_CHECKING:
    from dfc.training.restoring import RestoredRun

log = logging.getLogger(__name__)

_SHAPE_THE_GUARD = {"ood.filter_model", "ood.filter_weights", "ood.filter_image_size", "ood.false_alarm_rate"}
_OF_AN_EVALUATION = ("tuning_set", "ood_fingerprint", "detectors", "guard", "filter_images_computed")


class Run:
    """A finished run's folder. `device` is for features that are not stored, and must be computed.

    run = Run("runs/first")
    train = run.features("train")
    print(train.samples[0], run.classes[train.labels[0]], train.features.shape, train.domain_features.shape)
    """

    def __init__(self, path: str | Path, *, device: Device = None) -> None:
        self._folder, self._device = RunFolder(Path(path).expanduser()), choose_device(device)
        if not self._folder.is_trained:
            raise DfcError(f"{self._folder} has not finished. Continue it: lightning fit --resume {self._folder}")

    @property
    def classes(self) -> list[str]:
        """The names that labels are positions in."""
        return self._folder.record()["classes"]

    @property
    def ood_sets(self) -> list[str]:
        """The out-of-domain sets that it was tested on."""
        return self._folder.record()["ood_sets"]

    def features(self, part: str) -> Features:
        """Of `train`, `val`, `calibration`, `test`, `adjacent_val`, `adjacent`, `target` or an out-of-domain set.

        What the run has not stored is computed from its checkpoint, and stored unless `save_features` is off.
        """
        settings = self._folder.required_settings()
        evaluation = evaluation_settings(settings.with_evaluation(settings.config["ood"] | {"custom": None}))
        known = [*self._folder.record().get("parts", PART_NAMES), *evaluation.outside_names]
        if part not in known:
            raise DfcError(f"This run has no part or set {part!r}.{suggestion(part, known)} It has {', '.join(known)}.")
        with self._stored(settings, evaluation, {}) as stored:
            return stored.read(stored.listing(part))

    def evaluate_with(self, flags: Sequence[str], moved: Mapping[str, str]) -> Outcome:
        """As `dfc evaluate` does. Internal, like `evaluate_as`."""
        return self.evaluate_as(with_flags(self._folder.required_settings(), flags), moved)

    def evaluate_as(self, settings: Settings, moved: Mapping[str, str] | None = None) -> Outcome:
        """Replace the results by those of the `ood` section of `settings`, keeping the earlier ones."""
        folder, evaluation = self._folder, evaluation_settings(settings)
        with folder.locked(), self._stored(settings, evaluation, moved or {}) as stored, full_precision(self._device):
            record, saved = folder.record(), folder.required_settings()
            parts = record.get("parts") or list(stored.subject.parts)
            sets = stored.sets(record["classes"], _needed_parts(parts, stored))
            final, control = FinalEvaluation(sets, stored.read, self._device), self._control(record)
            suite = evaluation.suite(stored.offers("train")) if stored.is_filtered else None
            outcome = final.classify() if suite is None else final.detect(suite, evaluation, control)
            outcome.details |= {"parts": parts, "encoders": stored.fingerprints, "control": meter.as_plain(control)}

            settings = saved.with_evaluation(settings.config["ood"])
            record["settings"] = settings.group(record)
            files = outcome.files({key: record[key] for key in KEYS})
            changes = settings.evaluation_changes(saved)
            if folder.finished and (changes or checksums_of(files) != record.get("checksums")):
                log.info(f"The earlier result is kept in {folder.set_aside()}")
            has_same_networks = record.get("encoders", {}).items() <= stored.fingerprints.items()
            is_guard_stale = bool(changes.keys() & _SHAPE_THE_GUARD) or (suite is not None and not has_same_networks)

            folder.write_record(folder.record() | {"finished": False, "trained": True})  # until all files agree
            outcome.details |= self._renew_guard(final, suite, evaluation, stored, is_stale=is_guard_stale)
            record = {key: value for key, value in record.items() if key not in (*_OF_AN_EVALUATION, "trained")}
            record |= outcome.details | {"checksums": folder.write_results(files), "finished": True}
            folder.write_settings(settings)
            folder.write_record(record)
        return outcome

    @contextmanager
    def _stored(
        self, settings: Settings, evaluation: EvaluationSettings, moved: Mapping[str, str]
    ) -> Iterator[StoredFeatures]:
        def restore() -> "RestoredRun":
            from dfc.training.restoring import RestoredRun  # Lightning is loaded only if a network is needed

            return RestoredRun(self._folder, settings, moved)

        record = self._folder.record()
        options = {
            "whole": record.get("whole_images", False),
            "is_filtered": evaluation.enabled and self._has_test_part,
        }
        with tempfile.TemporaryDirectory() as scratch:
            store = FeatureStore(self._folder.features, None if evaluation.save_features else Path(scratch))
            yield StoredFeatures(store, evaluation, restore, self._device, **options)

    @property
    def _has_test_part(self) -> bool:
        """A multi-source run may test on its targets alone, and then detects nothing."""
        record = self._folder.record()
        if "parts" in record:
            return "test" in record["parts"]
        settings = self._folder.required_settings().values
        held_back = settings.get("data.held_back_fraction")
        return not record["target_domain"] or bool(record["held_out_classes"] if held_back is None else held_back)

    def _control(self, record: Mapping[str, Any]) -> meter.Bounds:
        """The meter's reading of the untrained network, which older runs have in their checkpoint alone."""
        if "control" in record or (path := self._folder.evaluated_checkpoint) is None:
            return meter.from_plain(record.get("control", {}))
        return meter.from_plain(read_checkpoint(path).get("callbacks", {}).get("OODEvaluation", {}).get("control", {}))

    def _renew_guard(
        self,
        final: FinalEvaluation,
        suite: Suite | None,
        evaluation: EvaluationSettings,
        stored: StoredFeatures,
        *,
        is_stale: bool,
    ) -> dict[str, str]:
        """Detectors do not change a guard, so one is made only if missing or stale. Returns the record's entry."""

        def networks() -> tuple[Encoders, dict[str, Any] | None]:
            encoders = Encoders(classifier=stored.encoder("classifier"), domain=stored.encoder("domain"))
            return encoders, cast("RestoredRun", stored.subject).recipe

        if is_stale:
            self._folder.set_guard_aside()
        if storage.holds_guard(self._folder.guard):
            return {"guard": SAVED}
        if suite is None or not evaluation.save_guard:
            return {}
        return {"guard": save_run_guard(final, suite, evaluation.false_alarm_rate, self._folder.guard, networks)}


def trained_runs(roots: Sequence[Path]) -> list[RunFolder]:
    """The runs below some folders that can be evaluated, each once."""
    found = {run.path.resolve(): run for root in roots for run in RunFolder.below(root)}
    if unfinished := [str(run) for run in found.values() if not run.is_trained]:
        log.warning(f"Left out as unfinished: {', '.join(unfinished)}.")
    if len(unfinished) == len(found):
        raise DfcError(f"There is no finished run in {', '.join(map(str, roots))}.")
    return [run for run in found.values() if run.is_trained]


def _needed_parts(parts: list[str], stored: StoredFeatures) -> list[str]:
    """Those that the evaluation reads, and that a run therefore stores."""
    if stored.is_filtered:
        return [part for part in parts if part != "adjacent_val"]
    stored.listing("val")
    votes = [] if "logits" in stored.offers("val") else ["train"]
    return [part for part in parts if part in ("val", "test", "target", *votes)]
