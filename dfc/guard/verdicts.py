"""What a guard says about an image, and the table of it. The exported guard uses this too, so it imports no torch."""

import csv
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from dfc.common.csv_cells import as_cell
from dfc.common.files import refuse_foreign, replacing
from dfc.data.readers.listing import as_text
from dfc.errors import DfcError

KINDS = ("known", "unknown_class", "out_of_domain")
UNREADABLE, UNSURE = "unreadable", "unsure"
DECISIONS = (*KINDS, UNSURE)  # by a scorer's numbers for them
COLUMNS = ("path", "verdict", "label", "confidence", "p_value", "score")
_MOST_FAULTS = 10


@dataclass(frozen=True)
class Verdict:
    """One image's verdict, with the evidence for it.

    Attributes:
        verdict: `known`, `unknown_class`, `out_of_domain` or `unreadable`; or `unsure`, below a `min_confidence`.
        label: The likeliest known class, whatever the verdict.
        confidence: That class's probability.
        p_value: The share of known images that are at least as unusual.
        score: How unusual the image is, before calibration. Higher is more unusual.
        path: The image's file, if it has one.
        reason: Why the image is unreadable, or why it counts as blank.
    """

    verdict: str
    label: str | None = None
    confidence: float | None = None
    p_value: float | None = None
    score: float | None = None
    path: str | None = None
    reason: str | None = None

    @property
    def is_alarm(self) -> bool:
        """Whether it is anything but `known`, and so needs a person. That includes unreadable and unsure images."""
        return self.verdict != KINDS[0]

    def as_blank(self, reason: str, lowest_rate: float) -> Self:
        """The verdict for a blank frame or a mask, which is an alarm at every rate that the guard allows."""
        return replace(self, verdict=KINDS[2], p_value=lowest_rate, reason=reason)


class Tally:
    """How many verdicts of each kind there were, and why the first few unreadable images were so."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._unreadable: dict[str, str] = {}

    def add(self, verdict: Verdict) -> None:
        """Count it."""
        self.counts[verdict.verdict] += 1
        if verdict.verdict == UNREADABLE and len(self._unreadable) < _MOST_FAULTS:
            self._unreadable[as_text(verdict.path or f"image {self.counts.total():,}")] = str(verdict.reason)

    def faults(self) -> list[str]:
        """A line for each of those images."""
        return [f"  unreadable: {path}: {reason}" for path, reason in self._unreadable.items()]

    def lines(self) -> list[str]:
        """The counts, and the faults."""
        kinds = [*KINDS, UNREADABLE, *([UNSURE] if self.counts[UNSURE] else [])]
        counts = ", ".join(f"{self.counts[kind]:,} {kind}" for kind in kinds)
        return [f"{self.counts.total():,} images: {counts}.", *self.faults()]

    def check_any_read(self) -> None:
        """Fail if nothing was judged, so that no script takes that for a clean batch."""
        if self.counts[UNREADABLE] == self.counts.total():
            raise DfcError("\n".join([f"None of the {self.counts.total():,} image(s) could be read.", *self.faults()]))


def write_verdicts(verdicts: Iterable[Verdict], out: Path) -> Tally:
    """Write a row for each as they come, and count them. If none was readable, fail once the table is written."""
    refuse_foreign(out, ",".join(COLUMNS[:5]).encode(), "a table of verdicts")
    tally = Tally()
    with replacing(out) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(COLUMNS)
        for one in verdicts:
            confidence, score = (value and round(value, 6) for value in (one.confidence, one.score))
            row = (as_text(one.path or ""), one.verdict, one.label, confidence, one.p_value, score)
            table.writerow(map(as_cell, row))
            tally.add(one)
    tally.check_any_read()
    return tally
