"""Reading the command line before the parser does: which config files, and what the user set explicitly."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dfc.configs import plain_key, plain_settings, read_yaml
from dfc.errors import DfcError
from dfc.locations import find_config

Flags = list[tuple[str, str | None]]


def split_flags(arguments: Sequence[str]) -> Flags:
    """(flag, value) pairs, with packaged configs found. Every flag of these commands takes at most one value."""
    flags: Flags = []
    for argument in arguments:
        if re.match(r"--?[a-z]", argument):
            name, equals, value = argument.partition("=")
            flags.append(("--config" if name == "-c" else name, value if equals else None))
        elif flags and flags[-1][1] is None:
            flags[-1] = (flags[-1][0], argument)
        else:
            raise DfcError(f"{argument!r} follows no flag. Write a list as one value, like '[a, b]'.")
    return [(name, _existing_config(value) if name == "--config" and value else value) for name, value in flags]


def join_flags(flags: Flags) -> list[str]:
    """Back into arguments."""
    return [name if value is None else f"{name}={value}" for name, value in flags]


def last_value(flags: Flags, name: str) -> str | None:
    """What the flags, apart from their config files, give for a plain key."""
    return {plain_key(flag): value for flag, value in flags}.get(name)


def given_values(flags: Flags) -> dict[str, Any]:
    """All that the flags and their config files set, by plain key."""
    values: dict[str, Any] = {}
    for name, value in flags:
        values |= plain_settings(read_yaml(Path(value))) if name == "--config" and value else {plain_key(name): value}
    return values


def given_keys(flags: Flags) -> set[str]:
    """Their keys."""
    return set(given_values(flags))


def asks_for_quick(flags: Flags) -> bool:
    """Whether a flag or a config file does."""
    return any(
        name == "--quick" or (name == "--config" and value and read_yaml(Path(value)).get("quick"))
        for name, value in flags
    )


def asks_for_weights(flags: Flags) -> bool:
    """Whether a starting network is named after the last word on `pretrained`, such as a from-scratch recipe's."""
    for flag in reversed(flags):
        keys = given_keys([flag])
        if "model.pretrained" in keys:
            return False
        if keys & {"model.weights", "model.backbone"}:
            return last_value(flags, "model.pretrained") is None
    return False


def explicit_keys(flags: Flags) -> set[str]:
    """What wins over `quick`: flags, the file that asks for it, and later files that are not method recipes."""
    explicit: set[str] = set()
    after_quick = False
    for name, value in flags:
        if name == "--config" and value:
            content = read_yaml(Path(value))
            if content.get("quick") is True or (after_quick and "method" not in content):
                after_quick = True
                explicit |= plain_settings(content).keys()
        else:
            explicit.add(plain_key(name))
    return explicit


def _existing_config(name: str) -> str:
    path = find_config(name)
    if not path.is_file():
        raise DfcError(f"There is no config file {name}, here or in the package.")
    if not (content := read_yaml(path)):
        raise DfcError(f"{name} holds no settings; it should have `key: value` lines.")
    for section in ("trainer", "ood", "wandb"):
        if not isinstance(content.get(section, {}), dict):
            raise DfcError(f"In {name}, `{section}` must hold indented `key: value` lines, not {content[section]!r}.")
    return str(path)
