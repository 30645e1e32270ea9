"""The command line as layers, each read once: which keys the user set, to what, and in which order."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from dfc.common.locations import find_config
from dfc.errors import DfcError
from dfc.runs.configs import RECIPE_SECTIONS, parse_yaml, plain_key, plain_settings, read_yaml

_CLASS_SECTIONS = ("model", "data")
_PLAIN_SECTIONS = ("trainer", "ood", "wandb")


class Flag(NamedTuple):
    """One flag. Every flag of these commands takes at most one value."""

    name: str
    value: str | None
    sets: dict[str, Any]  # by plain key; for --config, what the file holds
    recipes: Mapping[str, Any] = {}  # a file's RECIPE_SECTIONS, which the parser never sees
    file: str = ""  # as it was given to --config


Flags = list[Flag]


def split_flags(arguments: Sequence[str]) -> Flags:
    """The arguments as flags, with packaged configs found."""
    pairs: list[tuple[str, str | None]] = []
    for argument in arguments:
        if re.match(r"--?[a-z]", argument):
            name, equals, value = argument.partition("=")
            pairs.append(("--config" if name == "-c" else name, value if equals else None))
        elif pairs and pairs[-1][1] is None:
            pairs[-1] = (pairs[-1][0], argument)
        else:
            raise DfcError(f"{argument!r} does not follow a flag. Write a list as one value, like '[a, b]'.")
    return [_config_flag(value) if name == "--config" and value else _plain_flag(name, value) for name, value in pairs]


def join_flags(flags: Flags) -> list[str]:
    """Back into arguments."""
    return [flag.name if flag.value is None else f"{flag.name}={flag.value}" for flag in flags]


def without_recipes(flag: Flag) -> Flag:
    """The layer as the parser takes it."""
    if not flag.recipes:
        return flag
    content = {key: value for key, value in read_yaml(Path(str(flag.value))).items() if key not in RECIPE_SECTIONS}
    return flag._replace(value=yaml.safe_dump(content, sort_keys=False))


def layer_of(values: Mapping[str, Any]) -> Flag:
    """A config that sets these plain keys."""
    config: dict[str, Any] = {}
    for key, value in values.items():
        section, *inner = key.split(".")
        *parents, name = [section, "init_args", *inner] if section in _CLASS_SECTIONS else [section, *inner]
        place = config
        for parent in parents:
            place = place.setdefault(parent, {})
        place[name] = value
    return Flag("--config", yaml.safe_dump(config), plain_settings(config))


def given_values(flags: Flags) -> dict[str, Any]:
    """All that the flags and their config files set, by plain key."""
    return {key: value for flag in flags for key, value in flag.sets.items()}


def last_value(flags: Flags, key: str) -> str | None:
    """What they give for one plain key, as text."""
    value = given_values(flags).get(key)
    return None if value in (None, "null") else str(value)


def last_place(flags: Flags, key: str) -> int:
    """The position of the last layer that sets a plain key, or 0 if none does."""
    return max((place for place, flag in enumerate(flags) if key in flag.sets), default=0)


def _plain_flag(name: str, value: str | None) -> Flag:
    key = plain_key(name)
    try:
        inner = plain_settings({key: parse_yaml(value)}) if value and value.startswith("{") else {}
    except yaml.YAMLError as error:
        if "given twice" in str(error):
            raise DfcError(f"In {name}, {error}") from error
        inner = {}  # it may be a path or a pattern; the parser judges it
    return Flag(name, value, _spelt_out(inner or {key: value}, Path()))


def _config_flag(name: str) -> Flag:
    path = find_config(name)
    if not path.is_file():
        raise DfcError(f"There is no config file {name}, here or in the package.")
    if not (content := read_yaml(path)):
        raise DfcError(f"{name} holds no settings; it should have `key: value` lines.")
    for section in (*_PLAIN_SECTIONS, *RECIPE_SECTIONS):
        if not isinstance(content.get(section, {}), dict | str if section == "recipe" else dict):
            raise DfcError(f"In {name}, `{section}` must hold indented `key: value` lines, not {content[section]!r}.")
    recipes = {section: content.pop(section) for section in RECIPE_SECTIONS if section in content}
    return Flag("--config", str(path), _spelt_out(plain_settings(content), path.parent), recipes, name)


def _spelt_out(sets: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The parser takes a word in a section's place for a file of that section's settings, or else for its class."""
    for section in (*_CLASS_SECTIONS, *_PLAIN_SECTIONS):
        if isinstance(word := sets.get(section), str):
            if word.endswith((".yaml", ".yml", ".json")) and (folder / word).is_file():
                sets |= plain_settings({section: read_yaml(folder / word)})
            elif section in _CLASS_SECTIONS:
                sets[f"{section}.class_path"] = word
    return sets
