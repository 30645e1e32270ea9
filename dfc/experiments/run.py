"""A finished run, and its features."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch

from dfc.errors import DfcError, suggestion
from dfc.evaluation.flags import evaluation_settings
from dfc.evaluation.settings import PART_NAMES, EvaluationSettings
from dfc.evaluation.stored import StoredFeatures, Subject
from dfc.features.encoder import Device, choose_device
from dfc.ood.features import Features
from dfc.runs.folder import RunFolder


class Run:
    """A finished run, with the features of its images.

    Args:
        path: The run's folder.
        device: Where features are computed if the run has not stored them. By default a GPU, if there is one.

    Raises:
        DfcError: If the folder is not a run, or the run has not finished.

    Example:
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
        """The names of the known classes. A label is an index into this list."""
        return self._folder.record().classes

    @property
    def ood_sets(self) -> list[str]:
        """The names of the out-of-domain sets that the run was tested on."""
        return self._folder.record().ood_sets

    def features(self, part: str) -> Features:
        """Read the features of one split, one out-of-domain set or one shifted set.

        Features that the run has not stored are computed from its checkpoint. They are then stored too, unless the
        run has `--ood.save_features false`.

        Args:
            part: `train`, `val`, `calibration` or `test`; `adjacent_val` or `adjacent`, the validation and test images
                of the held-out classes; `target` or `target_adjacent`, the unseen domain's known and held-out classes;
                one of `ood_sets`; or a shifted set, such as `shift:blur`.

        Returns:
            A row for each image, in each feature space, with the labels and the images' names.

        Raises:
            DfcError: If the run has no such part, or if features must be computed and the checkpoint or the images
                are missing or have changed.

        Example:
            logits = Run("runs/first").features("test").logits
        """
        settings = self._folder.required_settings()
        evaluation = evaluation_settings(settings, with_custom=False)
        known = [*(self._folder.record().parts or PART_NAMES), *evaluation.outside_names, *evaluation.shifted_names]
        if part not in known:
            raise DfcError(f"This run has no part or set {part!r}.{suggestion(part, known)} It has {', '.join(known)}.")
        with stored_features(self._folder, evaluation, self._device, {}) as stored:
            return stored.read(stored.listing(part))


@contextmanager
def stored_features(
    folder: RunFolder, evaluation: EvaluationSettings, device: torch.device, moved: Mapping[str, str]
) -> Iterator[StoredFeatures]:
    """The run's store, with its checkpoint behind it. `moved` holds new locations of its data, by flag."""

    def restore() -> Subject:
        from dfc.training.restoring import RestoredRun  # Lightning is loaded only if a network is needed

        return RestoredRun(folder, moved)

    with tempfile.TemporaryDirectory() as scratch:
        yield StoredFeatures(folder, Path(scratch), evaluation, restore, device)
