"""Verdicts as a CSV file."""

import csv
from collections.abc import Callable, Iterable
from pathlib import Path

from dfc.data.readers.listing import as_text
from dfc.files import refuse_foreign, replacing
from dfc.guard.verdicts import Verdict
from dfc.sheets import as_cell

COLUMNS = ("path", "verdict", "label", "confidence", "p_value")


def write_verdicts(verdicts: Iterable[Verdict], out: Path, after_each: Callable[[Verdict], object]) -> None:
    """A row for each, written as they come."""
    refuse_foreign(out, ",".join(COLUMNS).encode(), "a table of verdicts")
    with replacing(out) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(COLUMNS)
        for verdict in verdicts:
            confidence = None if verdict.confidence is None else round(verdict.confidence, 6)
            row = (as_text(verdict.path or ""), verdict.verdict, verdict.label, confidence, verdict.p_value)
            table.writerow(map(as_cell, row))
            after_each(verdict)
