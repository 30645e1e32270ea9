"""A parser's complaint as one line, with the flag that was probably meant."""

import inspect
import pydoc
import re
import typing
from argparse import ArgumentParser

import jsonargparse

from dfc.errors import DfcError, UsageError, parsing_error, suggestion
from dfc.runs.configs import plain_key
from dfc.training import layering
from dfc.training.classes import HOMES, arguments_of, chosen_class


def explain(complaint: str, layers: layering.Flags, parser: ArgumentParser) -> UsageError:
    """The error to show for a command line that `parser` has refused."""
    given, known = layering.given_values(layers), _keys_of(parser)
    known |= {f"{section}.{name}" for section in HOMES for name in arguments_of(chosen_class(layers, section))}

    for key in given:
        is_inside_known = any(key.startswith(f"{name}.") for name in known if "." in name)
        is_blamed = re.search(rf"(?<!\w){re.escape(key.rpartition('.')[2])}(?!\w)", complaint)
        if key not in known and not is_inside_known and not key.endswith(".class_path") and is_blamed:
            section = key.partition(".")[0]
            if section in HOMES and not any(
                name.startswith(f"{section}.") and name != f"{section}.help" for name in known
            ):
                continue  # its class is the mistake
            return UsageError(f"There is no option --{key}.{suggestion(f'--{key}', [f'--{name}' for name in known])}")
    return parsing_error(complaint)


def refuse_nulls(section: str, chosen: jsonargparse.Namespace) -> None:
    """The parser lets `null` through for any argument of a class, whatever its type."""
    if not chosen.class_path.startswith("dfc."):
        return
    parameters: dict[str, inspect.Parameter] = {}
    for owner in reversed(inspect.getmro(typing.cast(type, pydoc.locate(chosen.class_path)))):
        parameters |= inspect.signature(owner.__init__).parameters  # type: ignore[misc]
    for name, value in chosen.get("init_args", {}).items():
        if value is None and name in parameters and type(None) not in typing.get_args(parameters[name].annotation):
            raise DfcError(f"--{section}.{name} needs a value, and cannot be null.")


def _keys_of(parser: ArgumentParser) -> set[str]:
    return {plain_key(flag) for flag in parser._option_string_actions if flag.startswith("--")}
