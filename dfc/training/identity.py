"""A run's record as it begins, and whether the data is still the run's."""

import secrets
from dataclasses import asdict, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from dfc.data.collection import Collection
from dfc.data.images import content_hash
from dfc.data.splits.scenes import scene_numbers
from dfc.datamodules.base import ImageDataModule
from dfc.datamodules.own import OwnData
from dfc.evaluation.sets import part_indices
from dfc.runs.checkpoints import settings_in
from dfc.runs.contents import commits_of
from dfc.runs.folder import RunFolder
from dfc.runs.record import Record
from dfc.runs.settings import LENGTHS, Settings
from dfc.training.start import Start


def trained_settings(start: Start) -> Settings:
    """The command's settings, with the digests of the weights and the code that its checkpoint came from."""
    contents = dict(start.settings.contents)
    for key, digest in start.origin.contents.items() if start.origin else ():
        if not key.startswith("ood."):
            is_edited = key.endswith("class_path") and contents.get(key, digest) != digest
            contents[key] = f"{digest}+{contents[key]}" if is_edited else digest  # trained by one, tested by another
    return replace(start.settings, contents={key: contents[key] for key in contents if key in start.settings.values})


def first_record(start: Start, data: ImageDataModule) -> Record:
    """What is known from the command and the data."""
    settings, origin, splits = start.settings, start.origin, data.splits
    is_fit, saved = start.command.name == "fit", settings_in(start.checkpoint)
    # A run that was trained on followed another schedule than one that had its whole length from the start.
    earlier_lengths = list(origin.earlier_lengths) if origin else []
    if is_fit and saved and settings.training_changes(saved).keys() & set(LENGTHS):
        earlier_lengths.append([saved.values[key] for key in LENGTHS])
    variant = origin.data_variant if origin and origin.splits_fingerprint == splits.fingerprint else None
    return Record(
        command="fit" if is_fit else "test",
        started=datetime.now(UTC).isoformat(),
        dataset=data.name,
        target_domain="+".join(splits.target_domains),
        seed=settings.values["seed_everything"],
        data_fingerprint=_data_fingerprint(splits.collection),
        data_variant=_data_variant(data) if variant is None else variant,
        earlier_lengths=earlier_lengths,
        splits_fingerprint=splits.fingerprint,
        commits=commits_of(settings.values),
        classes=splits.classes,
        held_out_classes=splits.held_out,
        parts=list(part_indices(splits)),
        given_parts=[] if data.fixed_splits is None else sorted(set(data.fixed_splits) - {"train"}),
        whole_images=data.shows_whole,
        pixel_mapping=asdict(data.mapping) if data.mapping else None,
        skipped_files=splits.collection.skipped,
        checkpoint=None if is_fit or start.checkpoint_path is None else str(start.checkpoint_path.absolute()),
        wandb_id=secrets.token_hex(6),
    )


def present_images(data: ImageDataModule) -> Collection:
    """What a new run would split, before related images are grouped."""
    if isinstance(data, OwnData):
        return replace(data.splits.collection, given_splits=data.fixed_splits, groups=None)
    return data.usable_images().sample(data.max_images)


def has_data_of(present: Collection, run: RunFolder) -> bool:
    """Whether those are the run's images, labels and given splits, and no group joins two of its scenes."""
    record = run.record()
    if _data_fingerprint(present) != record.data_fingerprint:
        return False
    if record.data_variant is not None and record.data_variant.get("given_splits") != _given(present.given_splits):
        return False
    scenes = np.array(run.splits().get("scene", []))
    return not len(scenes) or bool((scenes == scenes[scene_numbers(present)]).all())


def _data_fingerprint(collection: Collection) -> str:
    return _digest(collection.images.fingerprint + "\0".join(collection.labels))


def _data_variant(data: ImageDataModule) -> dict[str, Any]:
    """What sets two uses of the same images and labels apart, whatever the seed. It is empty for the benchmarks."""
    variant = {
        "given_splits": _given(data.fixed_splits),
        "near_duplicates": data.has_near_duplicates,
        "whole_images": data.shows_whole,
        "mapped": data.mapping is not None,  # not its range, which follows the seed's training images
    }
    return {key: value for key, value in variant.items() if value}


def _given(splits: np.ndarray | None) -> str | None:
    return _digest("\0".join(splits)) if splits is not None and (splits != "train").any() else None


def _digest(text: str) -> str:
    return content_hash(text.encode()).hexdigest()
