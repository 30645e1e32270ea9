"""The exceptions that users are meant to read."""

import difflib
from collections.abc import Collection


class DfcError(Exception):
    """A fault in the input or the surroundings. The message names the cause and the way out."""


class UsageError(DfcError):
    """A command line that cannot be parsed."""


def suggestion(mistyped: str, known: Collection[str]) -> str:
    """A sentence that offers the nearest known name, or nothing. A dotted name is also found by its last part."""
    ending = mistyped.lstrip("-").rpartition(".")[2].replace("-", "_")
    same_ending = [name for name in known if name.rpartition(".")[2] == ending]
    nearest = difflib.get_close_matches(mistyped, same_ending or known, n=1, cutoff=0 if same_ending else 0.6)
    return f" Did you mean {nearest[0]}?" if nearest else ""
