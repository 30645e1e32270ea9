"""The two files that describe a run: its `run.json` and the YAML configs behind it."""

import json
from pathlib import Path
from typing import Any

import yaml

from dfc.errors import DfcError

FORMAT_VERSION = 1
KEYS = ("dataset", "method", "target_domain", "seed", "settings")


def read_record(folder: Path) -> dict[str, Any]:
    path = folder / "run.json"
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise DfcError(f"Cannot read {path}: {error}. Move that run away or delete it.") from error
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        raise DfcError(f"{path} is not the record of a dfc run: it has no format_version.")
    if record["format_version"] > FORMAT_VERSION:
        raise DfcError(
            f"{path} has format_version {record['format_version']}, which is newer than this dfc reads. Upgrade dfc."
        )
    return record


def is_run(folder: Path) -> bool:
    return (folder / "run.json").exists()


def is_finished(folder: Path) -> bool:
    return is_run(folder) and read_record(folder).get("finished") is True


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise DfcError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise DfcError(f"{path} must hold a YAML mapping of names to values.")
    return content


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys in the dotted form that flags use."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat
