"""The classes that a command line names, and the arguments that they take."""

import inspect
import pydoc
from functools import cache
from typing import Any

import jsonargparse

from dfc.training import layering

HOMES = {  # of the classes that may be named without their module
    "model": "dfc.models",
    "data": "dfc.datamodules",
    "optimizer": "torch.optim",
    "lr_scheduler": "torch.optim.lr_scheduler",
}


def class_named(section: str, name: object) -> type | None:
    """None if there is no such class, which the parser will explain."""
    if not isinstance(name, str):
        return None
    try:
        found = pydoc.locate(name if "." in name else f"{HOMES[section]}.{name}")
    except pydoc.ErrorDuringImport:
        return None
    return found if isinstance(found, type) else None


def chosen_class(flags: layering.Flags, section: str) -> type | None:
    """The last that the layers name."""
    given = layering.given_values(flags)
    return class_named(section, given.get(f"{section}.class_path") or given.get(section))


@cache
def arguments_of(kind: type | None) -> dict[str, Any]:
    """Those that the parser offers for a class, with their defaults."""
    if kind is None:
        return {}
    parser = jsonargparse.ArgumentParser()
    try:
        names = parser.add_class_arguments(kind, fail_untyped=False)
    except (ValueError, TypeError):
        return {}
    defaults = parser.get_defaults()
    return {name: defaults.get(name) for name in names}


def users_arguments(kind: type | None) -> set[str]:
    """Those that the user's own code declares, rather than inherits from dfc."""
    owners = [owner for owner in inspect.getmro(kind or object) if not owner.__module__.startswith("dfc.")]
    constructors = [vars(owner)["__init__"] for owner in owners if "__init__" in vars(owner)]
    return {name for constructor in constructors for name in inspect.signature(constructor).parameters}
