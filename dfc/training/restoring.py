"""A run's splits and its trained network, as they were, from its folder and its checkpoint."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule

from dfc.data.images import texts
from dfc.data.manifest import Manifest
from dfc.data.splits.scenes import group_near_duplicates
from dfc.datamodules.base import FrozenNetwork, ImageDataModule, Trained
from dfc.datamodules.own import OwnData, image_data
from dfc.datamodules.seeding import seeded
from dfc.errors import DfcError
from dfc.evaluation.sets import dataset_parts
from dfc.features.encoder import ClassifierEncoder
from dfc.features.sets import ImageSet
from dfc.models.base import ClassifierModule
from dfc.models.own import encoder_of, model_config_of
from dfc.prepare.checks.blank import flag_blanks_among
from dfc.runs.checkpoints import read_checkpoint, settings_in
from dfc.runs.folder import RunFolder
from dfc.runs.record import RunRecord
from dfc.training.command import Command
from dfc.training.identity import has_data_of
from dfc.training.layering import split_flags
from dfc.training.start import Start

log = logging.getLogger(__name__)


def prepared_data(start: Start, data: ImageDataModule, network: FrozenNetwork) -> ImageDataModule:
    """The data with its manifest: a new one, or that which the command's checkpoint was trained on."""
    if start.origin is None or start.checkpoint is None or start.checkpoint_path is None:
        return data.serving(data.make_manifest(network))
    run, is_fit = RunFolder.around(start.checkpoint_path), start.command.name == "fit"
    classes = classes_of(run.record()) if run else start.checkpoint.get("classes", ())
    data, fingerprint = data.reading_as(Trained(start.origin.mapping, classes)), start.origin.splits_fingerprint
    # A user's own loaders would train on whatever they hold by now.
    may_restore = run and not (is_fit and isinstance(data, OwnData) and not has_data_of(run, data))
    manifest = _stored_manifest(data, run, fingerprint) if run and may_restore else None
    manifest = manifest or data.make_manifest(network)
    if manifest.fingerprint != fingerprint:  # it may have been trained with no frozen network
        with suppress(DfcError):  # pixels alone can leave too few scenes
            by_pixels = data.make_manifest()
            manifest = by_pixels if by_pixels.fingerprint == fingerprint else manifest
    if manifest.fingerprint == fingerprint:
        return data.serving(manifest)
    saved, known = settings_in(start.checkpoint), run.dataset_digests() if run else set()
    is_elsewhere = saved is not None and not start.settings.has_data_of(saved)
    if is_fit or not (is_elsewhere and known and known.isdisjoint(manifest.collection.images.digests)):
        way_out = "start a new run" if run else "use the checkpoint in its run's folder, which lists the splits"
        raise DfcError(
            f"The images or labels have changed since this checkpoint was trained. Restore them, or {way_out}."
        )
    log.info("This dataset shares no image with the one that trained the checkpoint, so it gets new splits.")
    return data.serving(manifest)


def as_trained(data: ImageDataModule, record: RunRecord) -> ImageDataModule:
    """The data, reading images and labels as that run did."""
    return data.reading_as(Trained(record.mapping, classes_of(record)))


def classes_of(record: RunRecord) -> list[str]:
    """All that its dataset had."""
    return [*record.classes, *record.held_out_classes]


def _stored_manifest(data: ImageDataModule, run: RunFolder, fingerprint: str) -> Manifest | None:
    """That of splits.csv, if all its images are there unchanged. Newer images are left out."""
    record, stored = run.record(), run.splits()
    if not {"sample", "label", "split"} <= stored.keys():
        return None
    if isinstance(data, OwnData):
        present = data.manifest_of(data.labelled_images(), texts([]))
    else:
        present = Manifest(data.labelled_images().mapped(data.mapping), texts([]), record.held_out_classes)
    whole, target = present.collection, record.target_domain
    if whole.domains is not None:
        present = replace(present, target_domains=(target,) if target in whole.domains else tuple(target.split("+")))
    rows = {key: row for row, key in enumerate(zip(whole.images.names, whole.labels, strict=True))}
    named = np.array([rows.get(key, 0) for key in zip(stored["sample"], stored["label"], strict=True)])
    columns = {"parts": texts(stored["split"]), "flags": texts(stored.get("flag", []))}
    for collection in (whole.sample(data.max_images), whole.take(named)):  # the first serves if files were renamed
        manifest = replace(present, collection=collection, **columns)  # type: ignore[arg-type]
        if manifest.fingerprint != fingerprint:
            continue
        has_related = bool((record.data_variant or {}).get("near_duplicates"))
        if "scene" in stored:
            collection = replace(collection, groups=texts(stored["scene"]))
        elif has_related and not isinstance(data, OwnData):  # an older run, which grouped them by thumbnails
            collection = group_near_duplicates(collection)
        added = len(whole.sample(data.max_images).images) - len(collection.images)
        log.info(f"{data.name}, with the splits of {run}: {manifest.describe()}")
        if added > 0:
            log.warning(f"{added:,} image(s) were added since {run} was split, and are left out.")
        manifest = replace(manifest, collection=collection, has_related=has_related)
        return manifest if "flag" in stored else flag_blanks_among(manifest, manifest.indices("calibration"))
    return None


class RestoredRun:
    """What a finished run's missing features are computed from. `moved` holds new locations of its data, by flag."""

    def __init__(self, folder: RunFolder, moved: Mapping[str, str]) -> None:
        self._folder, self._record, settings = folder, folder.record(), folder.required_settings()
        if (path := folder.evaluated_checkpoint) is None:
            raise DfcError(f"{folder} is missing some features, and also the checkpoint to compute them from.")
        checkpoint = read_checkpoint(path)
        flags = [f"--{key}={value}" for key, value in moved.items()]
        if "data.whole_images" in settings.values:  # as it was decided, so that the dataset need not be read for it
            flags.append(f"--data.whole_images={json.dumps(self._record.whole_images)}")
        with seeded(settings.values["seed_everything"]):
            command = Command("test", split_flags(flags), settings.portable())
            tested_by = settings.contents.get("model.class_path", "").rpartition("+")[2]
            if tested_by and not command.settings().has_content("model.class_path", tested_by):
                raise DfcError(
                    f"The code of {settings.values['model.class_path']} has changed since {folder} stored its "
                    "features, so new ones would not match them. Restore it, or run `test` on the checkpoint."
                )
            command.continue_as(settings)
            parts = command.instantiate()
            self._data, module = as_trained(image_data(parts.data), self._record), with_weights(parts.model, checkpoint)
            self.classifier: ClassifierEncoder = encoder_of(module, self._data)
        self.model_config = model_config_of(module, settings.config["model"])

    @cached_property
    def parts(self) -> dict[str, ImageSet]:
        """The run's own splits."""
        fingerprint = self._record.splits_fingerprint
        manifest = _stored_manifest(self._data, self._folder, fingerprint) or self._data.make_manifest()
        if manifest.fingerprint != fingerprint:
            raise DfcError(f"The images or labels have changed since {self._folder} was made. Restore them.")
        domains = manifest.collection.domains  # the dataset's name follows its path, which may have changed
        return dataset_parts(
            manifest, texts([self._record.dataset] * len(manifest.parts)) if domains is None else domains
        )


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
