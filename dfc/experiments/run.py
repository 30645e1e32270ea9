"""A finished run, and its features."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from dfc.errors import DfcError, suggestion
from dfc.evaluation.flags import evaluation_settings
from dfc.evaluation.settings import PART_NAMES, EvaluationSettings
from dfc.evaluation.stored import StoredFeatures, Traits
from dfc.features.encoder import Device, choose_device
from dfc.ood.features import Features
from dfc.runs.features import FeatureStore
from dfc.runs.folder import RunFolder

if TYPE_CHECKING:
    from dfc.training.restoring import RestoredRun


class Run:
    """A finished run's folder. `device` is for features that are not stored, and must be computed.

    For example:

        run = Run("runs/first")
        train = run.features("train")
        print(train.samples[0], run.classes[train.labels[0]], train.features.shape)
    """

    def __init__(self, path: str | Path, *, device: Device = None) -> None:
        self._folder, self._device = RunFolder(Path(path).expanduser()), choose_device(device)
        if not self._folder.is_trained:
            raise DfcError(f"{self._folder} has not finished. Continue it: lightning fit --resume {self._folder}")

    @property
    def classes(self) -> list[str]:
        """The names that labels are positions in."""
        return self._folder.record().classes

    @property
    def ood_sets(self) -> list[str]:
        """The out-of-domain sets that it was tested on."""
        return self._folder.record().ood_sets

    def features(self, part: str) -> Features:
        """Of `train`, `val`, `calibration`, `test`, `adjacent_val`, `adjacent`, `target` or an out-of-domain set.

        What the run has not stored is computed from its checkpoint, and stored unless `save_features` is off.
        """
        settings = self._folder.required_settings()
        evaluation = evaluation_settings(settings, with_custom=False)
        known = [*(self._folder.record().parts or PART_NAMES), *evaluation.outside_names]
        if part not in known:
            raise DfcError(f"This run has no part or set {part!r}.{suggestion(part, known)} It has {', '.join(known)}.")
        with stored_features(self._folder, evaluation, self._device, {}) as stored:
            return stored.read(stored.listing(part))


@contextmanager
def stored_features(
    folder: RunFolder, evaluation: EvaluationSettings, device: torch.device, moved: Mapping[str, str]
) -> Iterator[StoredFeatures]:
    """The run's store, with its checkpoint behind it. `moved` holds new locations of its data, by flag."""

    def restore() -> "RestoredRun":
        from dfc.training.restoring import RestoredRun  # Lightning is loaded only if a network is needed

        return RestoredRun(folder, moved)

    record = folder.record()
    traits = Traits(
        is_filtered=evaluation.enabled and _has_test_part(folder),
        shows_whole=record.whole_images,
        classifier=record.encoders.get("classifier"),
        dataset_digests=folder.dataset_digests(),
        mapping=record.mapping,
    )
    with tempfile.TemporaryDirectory() as scratch:
        store = FeatureStore(folder.features, None if evaluation.save_features else Path(scratch))
        yield StoredFeatures(store, evaluation, traits, restore, device)


def _has_test_part(folder: RunFolder) -> bool:
    """A multi-source run may test on its targets alone, and then detects nothing."""
    record = folder.record()
    if record.parts is not None:
        return "test" in record.parts
    held_back = folder.required_settings().values.get("data.held_back_fraction")
    return not record.target_domain or bool(record.held_out_classes if held_back is None else held_back)
