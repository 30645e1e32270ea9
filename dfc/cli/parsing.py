"""The parser of the commands that are not Lightning's."""

import argparse
from collections.abc import Iterator
from typing import NoReturn

from dfc.errors import UsageError, suggestion

_UNKNOWN = "unrecognized arguments: "


class Parser(argparse.ArgumentParser):
    """A mistake gets one line and, for a mistyped flag, a suggestion."""

    def error(self, message: str) -> NoReturn:
        flags = [word.partition("=")[0] for word in message.removeprefix(_UNKNOWN).split() if word.startswith("-")]
        if message.startswith(_UNKNOWN) and flags:
            raise UsageError(f"There is no option {flags[0]}.{suggestion(flags[0], set(_flags_of(self)) - {flags[0]})}")
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def _flags_of(parser: argparse.ArgumentParser) -> Iterator[str]:
    for action in parser._actions:
        yield from action.option_strings
        if isinstance(action, argparse._SubParsersAction):
            for inner in action.choices.values():
                yield from _flags_of(inner)
