"""A run's record as it begins, and whether the data is still the run's."""

import secrets
from dataclasses import asdict, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from dfc.data.collection import Collection
from dfc.data.images import content_hash
from dfc.data.pixels.mapping import follows_tags, is_mapped
from dfc.data.splits.scenes import scene_numbers
from dfc.datamodules.base import ImageDataModule
from dfc.datamodules.own import OwnData
from dfc.evaluation.sets import part_indices
from dfc.runs.checkpoints import settings_in
from dfc.runs.contents import commits_of
from dfc.runs.folder import RunFolder
from dfc.runs.record import RunRecord
from dfc.runs.settings import LENGTHS, Settings
from dfc.training.start import Start


def trained_settings(start: Start) -> Settings:
    """The command's settings, with the digests of the weights and the code that its checkpoint came from."""
    contents = dict(start.settings.contents)
    for key, digest in start.origin.contents.items() if start.origin else ():
        if not key.startswith("ood."):
            is_edited = key.endswith("class_path") and not start.settings.has_content(key, digest)
            contents[key] = f"{digest}+{contents[key]}" if is_edited else digest  # trained by one, tested by another
    return replace(start.settings, contents={key: contents[key] for key in contents if key in start.settings.values})


def first_record(start: Start, data: ImageDataModule) -> RunRecord:
    """What is known from the command and the data."""
    settings, origin, splits = start.settings, start.origin, data.splits
    is_fit, saved = start.command.name == "fit", settings_in(start.checkpoint)
    # A run that was trained on followed another schedule than one that had its whole length from the start.
    earlier_lengths = list(origin.earlier_lengths) if origin else []
    if is_fit and saved and settings.training_changes(saved).keys() & set(LENGTHS):
        earlier_lengths.append([saved.values[key] for key in LENGTHS])
    variant = origin.data_variant if origin and origin.splits_fingerprint == splits.fingerprint else None
    return RunRecord(
        command="fit" if is_fit else "test",
        started=datetime.now(UTC).isoformat(),
        dataset=data.name,
        target_domain="+".join(splits.target_domains),
        seed=settings.values["seed_everything"],
        data_fingerprint=_data_fingerprint(splits.collection, in_any_order=_splits_itself(data)),
        data_variant=_data_variant(data) if variant is None else variant,
        earlier_lengths=earlier_lengths,
        splits_fingerprint=splits.fingerprint,
        commits=commits_of(settings.values),
        classes=splits.classes,
        held_out_classes=splits.held_out,
        parts=list(part_indices(splits)),
        given_parts=[] if data.fixed_splits is None else sorted(set(data.fixed_splits) - {"train"}),
        whole_images=data.shows_whole,
        pixel_mapping=asdict(data.mapping) if data.mapping and is_mapped(data.mapping) else None,
        follows_tags=follows_tags(data.mapping),
        skipped_files=splits.collection.skipped,
        checkpoint=None if is_fit or start.checkpoint_path is None else str(start.checkpoint_path.absolute()),
        wandb_id=secrets.token_hex(6),
    )


def present_images(data: ImageDataModule) -> Collection:
    """What a new run would split, before related images are grouped."""
    if isinstance(data, OwnData):
        return replace(data.labelled_images(), groups=None)
    return data.usable_images().sample(data.max_images)


def has_data_of(run: RunFolder, data: ImageDataModule, present: Collection | None = None) -> bool:
    """Whether the data has the run's images, labels and given splits, and no group that joins two of its scenes.

    `present` saves reading the `present_images` again.
    """
    record, present = run.record(), present or present_images(data)
    # Older runs of a DataModule that splits itself recorded its order and its splits too.
    forms = [(_data_fingerprint(present, in_any_order=False), _given(present.given_splits))]
    forms += [(_data_fingerprint(present, in_any_order=True), None)] if _splits_itself(data) else []
    given = forms[0][1] if record.data_variant is None else record.data_variant.get("given_splits")
    if (record.data_fingerprint, given) not in forms:
        return False
    scenes = np.array(run.splits().get("scene", []))
    return not len(scenes) or bool((scenes == scenes[scene_numbers(present)]).all())


def _splits_itself(data: ImageDataModule) -> bool:
    """A user's DataModule that splits by the seed may also list its images in the seed's order."""
    return isinstance(data, OwnData) and data.fixed_splits is None


def _data_fingerprint(collection: Collection, *, in_any_order: bool) -> str:
    if in_any_order:
        collection = collection.take(np.argsort(collection.images.digests + collection.labels))
    return _digest(collection.images.fingerprint + "\0".join(collection.labels))


def _data_variant(data: ImageDataModule) -> dict[str, Any]:
    """What sets two uses of the same images and labels apart, whatever the seed. It is empty for the benchmarks."""
    variant = {
        "given_splits": _given(data.fixed_splits),
        "near_duplicates": data.splits.has_related,
        "whole_images": data.shows_whole,
        "mapped": is_mapped(data.mapping),  # not its range, which follows the seed's training images
        "tags": data.splits.collection.images.are_changed_by_tags,  # runs of dfc 0.2 saw other pixels in those files
    }
    return {key: value for key, value in variant.items() if value}


def _given(splits: np.ndarray | None) -> str | None:
    return _digest("\0".join(splits)) if splits is not None and (splits != "train").any() else None


def _digest(text: str) -> str:
    return content_hash(text.encode()).hexdigest()
