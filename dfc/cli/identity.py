"""What makes two runs the same experiment, and refusing to mix runs that are not."""

import json
from collections.abc import Iterable
from typing import Any

import yaml

from dfc.data.images import content_hash
from dfc.datamodules.base import ImageDataModule
from dfc.errors import DfcError
from dfc.training.layering import plain_settings

# How and where a run is carried out. The data's location is here because its content is hashed instead.
MACHINE_TRAINER_KEYS = (
    *("accelerator", "devices", "num_nodes", "strategy", "plugins", "logger", "default_root_dir", "profiler"),
    *("enable_progress_bar", "enable_model_summary", "log_every_n_steps", "num_sanity_val_steps", "sync_batchnorm"),
)
_WITHOUT_EFFECT = (
    *(f"trainer.{key}" for key in MACHINE_TRAINER_KEYS),
    *("data.num_workers", "data.max_store_gb", "data.path", "data.image_root", "model.compile", "model.channels_last"),
    *("ood.save_guard", "ood.false_alarm_rate", "ood.every_n_epochs", "wandb", "quick"),
)
_AXES = ("seed_everything", "data.target_domain")  # they have columns of their own
_FIXED_BY_TRAINING = (
    *("model", "method", "seed_everything", "data.class_path", "data.seed", "data.image_size", "data.augmentation"),
    *("data.held_out_fraction", "data.held_out_classes", "data.held_back_fraction", "data.max_images"),
    *("data.target_domain", "data.source_domains", "data.group_column", "data.group_pattern"),
)


def identify(config: str, data: ImageDataModule) -> dict[str, Any]:
    settings, collection = _settings(config), data.splits.collection
    content = content_hash((collection.images.fingerprint + "\0".join(collection.labels)).encode()).hexdigest()
    shared = {key: value for key, value in settings.items() if key not in _AXES}
    return {
        "dataset": data.name,
        "method": settings["method"],
        "target_domain": "+".join(data.splits.target_domains),
        "seed": settings["seed_everything"],
        "settings": content_hash(json.dumps([shared, content], sort_keys=True).encode()).hexdigest()[:10],
        "data_fingerprint": content,
        "splits_fingerprint": data.splits.fingerprint,
    }


def refuse_conflicts(config: str, saved_config: str, source: object, *, resuming: bool) -> None:
    """A resumed run must keep every setting; a tested checkpoint, those that made its network and its splits."""
    now, saved = _settings(config), _settings(saved_config)
    conflicts = [
        f"  {key}: {now[key]!r} now, {saved[key]!r} there"
        for key in saved
        if key in now and now[key] != saved[key] and (resuming or _is_under(key, _FIXED_BY_TRAINING))
    ]
    if conflicts:
        lines = [f"These settings conflict with those of {source}:", *conflicts, "Leave them out, or start a new run."]
        raise DfcError("\n".join(lines))


def _settings(config: str) -> dict[str, Any]:
    settings = plain_settings(yaml.safe_load(config))
    return {key: value for key, value in settings.items() if not _is_under(key, _WITHOUT_EFFECT)}


def _is_under(key: str, sections: Iterable[str]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)
