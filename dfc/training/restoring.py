"""A trained network and its dataset, built again from a checkpoint with no Trainer."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from lightning.pytorch import LightningModule

from dfc.datamodules.own import image_data
from dfc.datamodules.seeding import seeded
from dfc.errors import DfcError
from dfc.evaluation.sets import dataset_parts
from dfc.features.encoder import ClassifierEncoder
from dfc.features.sets import ImageSet
from dfc.models.base import ClassifierModule
from dfc.models.own import encoder_of, recipe_of
from dfc.runs.checkpoints import read_checkpoint
from dfc.runs.folder import RunFolder
from dfc.training.command import Command


class RestoredRun:
    """What a finished run's missing features are computed from. `moved` holds new locations of its data, by flag."""

    def __init__(self, folder: RunFolder, moved: Mapping[str, str]) -> None:
        self._folder, self._record, settings = folder, folder.record(), folder.required_settings()
        if (path := folder.evaluated_checkpoint) is None:
            raise DfcError(f"{folder} lacks features that are needed, and the checkpoint that would give them.")
        checkpoint = read_checkpoint(path)
        flags = [(f"--{key}", value) for key, value in moved.items()]
        if "data.whole_images" in settings.values:  # as it was decided, so that the dataset need not be read for it
            flags.append(("--data.whole_images", json.dumps(self._record["whole_images"])))
        command = Command("test", list(flags), settings.portable())
        command.continue_as(settings)
        with seeded(settings.values["seed_everything"]):
            parts = command.instantiate()
            self._data, module = image_data(parts.data), with_weights(parts.model, checkpoint)
            self.classifier: ClassifierEncoder = encoder_of(module, self._data)
        self._data.name = self._record["dataset"]  # by default it follows the path, which may have changed
        self.recipe = recipe_of(module, settings.config["model"])

    @cached_property
    def parts(self) -> dict[str, ImageSet]:
        """The run's own splits."""
        if self._data.splits.fingerprint != self._record["splits_fingerprint"]:
            raise DfcError(f"The images or labels have changed since {self._folder} was made. Restore them.")
        return dataset_parts(self._data.splits, self._data.domains)


def with_weights(module: LightningModule, checkpoint: dict[str, Any]) -> LightningModule:
    """The module, as it is in the checkpoint."""
    module.on_load_checkpoint(checkpoint)
    if not isinstance(module, ClassifierModule):
        module.configure_model()
    try:
        module.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        raise DfcError(f"The checkpoint does not fit {type(module).__name__}: {str(error)[:300]}") from error
    return module
