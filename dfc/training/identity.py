"""The keys that a run is known by, from its settings and its data."""

from typing import Any

from dfc.data.images import content_hash
from dfc.datamodules.base import ImageDataModule
from dfc.runs.checkpoints import settings_in
from dfc.runs.settings import LENGTHS, Settings


def identify(
    settings: Settings, data: ImageDataModule, checkpoint: dict[str, Any] | None, *, is_fit: bool
) -> dict[str, Any]:
    """For run.json and for checkpoints. `checkpoint` is the one that the command starts from."""
    collection, saved = data.splits.collection, settings_in(checkpoint)
    # A run that was trained on followed another schedule than one that had its whole length from the start.
    earlier_lengths = list(checkpoint["dfc"].get("earlier_lengths", [])) if checkpoint and saved else []
    if is_fit and saved and settings.training_changes(saved).keys() & set(LENGTHS):
        earlier_lengths.append([saved.values[key] for key in LENGTHS])
    about = {
        "data_fingerprint": _digest(collection.images.fingerprint + "\0".join(collection.labels)),
        "data_variant": _data_variant(data),
        "earlier_lengths": earlier_lengths,
        "splits_fingerprint": data.splits.fingerprint,
    }
    return {
        "dataset": data.name,
        "method": settings.values["method"],
        "target_domain": "+".join(data.splits.target_domains),
        "seed": settings.values["seed_everything"],
        "settings": settings.group(about),
        **about,
    }


def _data_variant(data: ImageDataModule) -> dict[str, Any]:
    """What sets two uses of the same images and labels apart, whatever the seed. It is empty for the benchmarks."""
    given = data.fixed_splits
    variant = {
        "given_splits": given is not None and (given != "train").any() and _digest("\0".join(given)),
        "near_duplicates": data.has_near_duplicates,
        "whole_images": data.shows_whole,
    }
    return {key: value for key, value in variant.items() if value}


def _digest(text: str) -> str:
    return content_hash(text.encode()).hexdigest()
