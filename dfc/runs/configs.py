"""YAML configs, and their keys in the dotted form that flags use."""

import copy
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from dfc.errors import DfcError

RECIPE_SECTIONS = (
    "recipe",
    "quick_recipe",
)  # of a method's file: its defaults, and its quick values


class _Loader(yaml.SafeLoader):
    """PyYAML would keep the last of two equal keys, and drop the other without a word."""

    def construct_document(self, node: yaml.Node) -> Any:
        _refuse_repeats(node, "", {})
        return super().construct_document(node)


def _refuse_repeats(node: yaml.Node, prefix: str, lines: dict[str, int]) -> None:
    """`lines` gains the plain key of each value, since `model.lr` and `lr` under `model` are one key too."""
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _refuse_repeats(item, prefix, {})
    beside: dict[str, int] = {}
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        name, line = f"{prefix}{key.value}".replace(".init_args.", "."), key.start_mark.line + 1
        seen = beside if isinstance(value, yaml.MappingNode) else lines
        if earlier := beside.get(name) or seen.get(name):
            raise yaml.YAMLError(f"`{name}` is given twice, on lines {earlier} and {line}. Join the two.")
        beside[name] = seen[name] = line
        _refuse_repeats(value, f"{name}.", lines)


def parse_yaml(text: str | bytes) -> Any:
    """Plain values. It raises YAMLError, for a repeated key too."""
    return copy.deepcopy(_parsed(text))


@lru_cache(maxsize=128)
def _parsed(text: str | bytes) -> Any:
    """A command reads the same few configs many times, and PyYAML is slow."""
    return yaml.load(text, _Loader)


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping that a YAML file holds."""
    try:
        content = parse_yaml(path.read_bytes()) or {}
    except (OSError, RecursionError, yaml.YAMLError) as error:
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
