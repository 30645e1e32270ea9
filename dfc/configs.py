"""YAML configs, and their keys in the dotted form that flags use."""

from pathlib import Path
from typing import Any

import yaml

from dfc.errors import DfcError


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping that a YAML file holds."""
    try:
        content = yaml.safe_load(path.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise DfcError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise DfcError(f"{path} must hold a YAML mapping of names to values.")
    return content


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys, joined by dots."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat


def plain_key(key: str) -> str:
    """One spelling for `--model.init_args.lr`, `--model.lr` and `model.lr`."""
    return key.lstrip("-").rstrip("+").replace(".init_args", "")


def plain_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Every value of a config, by its plain key."""
    return {plain_key(key): value for key, value in flatten(config).items()}
