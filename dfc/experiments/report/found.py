"""The runs below some folders. Nothing slow is imported, so that a wrong path is refused at once."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dfc.errors import DfcError
from dfc.runs.folder import RunFolder


class Found(NamedTuple):
    """Runs, each with a name that starts at the folder it was found below."""

    finished: dict[RunFolder, str]
    unfinished: list[str]


def find_runs(roots: Sequence[Path]) -> Found:
    """Each run once. At least one is finished."""
    names: dict[RunFolder, str] = {}
    for root in roots:
        for run in RunFolder.below(root):
            names.setdefault(RunFolder(run.path.resolve()), str(root.resolve().name / run.path.relative_to(root)))
    finished = {run: name for run, name in names.items() if run.finished}
    unfinished = [name for run, name in names.items() if run not in finished]
    if not finished:
        message = f"No finished run below {', '.join(map(str, roots))} ({len(unfinished)} unfinished)."
        remedy = f" Resume one, such as {unfinished[0]}, with `dfc fit --resume FOLDER`." if unfinished else ""
        raise DfcError(message + remedy)
    return Found(finished, unfinished)
