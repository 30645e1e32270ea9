"""The command line as layers, each read once: which keys the user set, to what, and in which order."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import yaml

from dfc.configs import parse_yaml, plain_key, plain_settings, read_yaml
from dfc.errors import DfcError
from dfc.locations import find_config


class Flag(NamedTuple):
    """One flag. Every flag of these commands takes at most one value."""

    name: str
    value: str | None
    sets: dict[str, Any]  # by plain key; for --config, what the file holds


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
    return [name if value is None else f"{name}={value}" for name, value, _ in flags]


def given_values(flags: Flags) -> dict[str, Any]:
    """All that the flags and their config files set, by plain key."""
    return {key: value for flag in flags for key, value in flag.sets.items()}


def last_value(flags: Flags, key: str) -> str | None:
    """What they give for one plain key, as text."""
    value = given_values(flags).get(key)
    return None if value in (None, "null") else str(value)


def asks_for_weights(flags: Flags) -> bool:
    """Whether a starting network is named after the last word on `pretrained`, such as a from-scratch recipe's."""
    for flag in reversed(flags):
        if "model.pretrained" in flag.sets:
            return False
        if flag.sets.keys() & {"model.weights", "model.backbone"}:
            return not any("model.pretrained" in one.sets and "method" not in one.sets for one in flags)
    return False


def explicit_keys(flags: Flags) -> set[str]:
    """What wins over `quick`: flags, the file that asks for it, and later files that are not method recipes."""
    explicit: set[str] = set()
    after_quick = False
    for name, _, sets in flags:
        after_quick |= name == "--config" and sets.get("quick") is True
        if name != "--config" or sets.get("quick") is True or (after_quick and "method" not in sets):
            explicit |= sets.keys()
    return explicit


def _plain_flag(name: str, value: str | None) -> Flag:
    try:
        inner = plain_settings({plain_key(name): parse_yaml(value)}) if value and value.startswith("{") else {}
    except yaml.YAMLError as error:
        if "given twice" in str(error):
            raise DfcError(f"In {name}, {error}") from error
        inner = {}  # it may be a path or a pattern; the parser judges it
    return Flag(name, value, inner or {plain_key(name): value})


def _config_flag(name: str) -> Flag:
    path = find_config(name)
    if not path.is_file():
        raise DfcError(f"There is no config file {name}, here or in the package.")
    if not (content := read_yaml(path)):
        raise DfcError(f"{name} holds no settings; it should have `key: value` lines.")
    for section in ("trainer", "ood", "wandb"):
        if not isinstance(content.get(section, {}), dict):
            raise DfcError(f"In {name}, `{section}` must hold indented `key: value` lines, not {content[section]!r}.")
    return Flag("--config", str(path), plain_settings(content))
