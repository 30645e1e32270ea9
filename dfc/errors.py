"""The exceptions that users are meant to read."""

import difflib
import re
from collections.abc import Collection


class DfcError(Exception):
    """A fault in the input or the surroundings. The message names the cause and the way out."""


class UsageError(DfcError):
    """A command line that cannot be parsed."""


def parsing_error(complaint: str) -> UsageError:
    """A parser's complaint as one line. It buries a failed import among the types that it tried."""
    if missing := re.search(r"No module named '[\w.]+'", complaint):
        return UsageError(
            f"{missing[0]}, which the command or the run's settings name. Install it, or put its folder on the "
            "PYTHONPATH, as in `PYTHONPATH=. dfc ...`."
        )
    return UsageError(" ".join(complaint.split())[:600])


def suggestion(mistyped: str, known: Collection[str]) -> str:
    """A sentence that offers the nearest known name, or nothing. A dotted name is also found by its last part."""
    ending = mistyped.lstrip("-").rpartition(".")[2].replace("-", "_")
    same_ending = [name for name in known if name.rpartition(".")[2] == ending]
    nearest = difflib.get_close_matches(mistyped, same_ending or known, n=1, cutoff=0 if same_ending else 0.6)
    return f" Did you mean {nearest[0]}?" if nearest else ""
