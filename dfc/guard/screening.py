"""Scoring a stream of files into a CSV file, a summary and a page."""

import csv
import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from dfc.data.readers.listing import as_text
from dfc.files import refuse_foreign, replacing
from dfc.guard.verdicts import KINDS, UNREADABLE, Verdict
from dfc.ood.conformal import chance_of_alarms
from dfc.progress import progress_bar
from dfc.sheets import as_cell

COLUMNS = ("path", "verdict", "label", "confidence", "p_value")
MOST_SHOWN = 200
_SIGNIFICANCE = 0.01


@dataclass
class Screening:
    """What a stream's verdicts add up to."""

    rate: float
    calibration_images: int
    counts: Counter[str] = field(default_factory=Counter)
    unreadable: dict[str, str] = field(default_factory=dict)  # the first few
    _strongest: list[tuple[float, int, Verdict, Tensor]] = field(default_factory=list)  # a heap

    def note(self, verdict: Verdict, domain_features: Tensor | None) -> None:
        """Count a verdict, and keep it if it is among the strongest alarms."""
        self.counts[verdict.verdict] += 1
        if verdict.reason is not None and len(self.unreadable) < 10:
            self.unreadable[as_text(verdict.path or "")] = verdict.reason
        if verdict.is_alarm and verdict.score is not None and domain_features is not None:
            heapq.heappush(self._strongest, (verdict.score, self.counts.total(), verdict, domain_features.clone()))
            if len(self._strongest) > MOST_SHOWN:
                heapq.heappop(self._strongest)

    @property
    def strongest_alarms(self) -> list[tuple[Verdict, Tensor]]:
        return [entry[2:] for entry in sorted(self._strongest, reverse=True)]

    @property
    def alarms(self) -> int:
        return sum(self.counts[kind] for kind in KINDS[1:])

    def summary(self) -> list[str]:
        """The lines that close the command."""
        counts = ", ".join(f"{self.counts[kind]:,} {kind}" for kind in (*KINDS, UNREADABLE))
        lines = [f"{self.counts.total():,} images: {counts}."]
        lines += [f"  unreadable: {path}: {reason}" for path, reason in self.unreadable.items()]
        if scored := self.counts.total() - self.counts[UNREADABLE]:
            chance = chance_of_alarms(self.alarms, scored, self.calibration_images, self.rate)
            finding = "more than chance explains" if chance < _SIGNIFICANCE else "no more than chance explains"
            lines.append(
                f"{self.alarms:,} alarms ({self.alarms / scored:.1%}) at a false-alarm rate of {100 * self.rate:g}%: "
                f"{finding} (p {'< 1e-09' if chance < 1e-9 else f'= {chance:.2g}'})."
            )
        return lines


@contextmanager
def _verdict_table(out: Path) -> Iterator[Any]:
    refuse_foreign(out, ",".join(COLUMNS).encode(), "a table of verdicts")
    with replacing(out) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(COLUMNS)
        yield table


def write_verdicts(verdicts: Iterable[Verdict], out: Path) -> None:
    """A CSV row for each, written as they come."""
    with _verdict_table(out) as table, progress_bar("Scoring", None) as bar:
        for verdict in verdicts:
            confidence = None if verdict.confidence is None else round(verdict.confidence, 6)
            row = (as_text(verdict.path or ""), verdict.verdict, verdict.label, confidence, verdict.p_value)
            table.writerow(map(as_cell, row))
            bar.update()


def screen(
    judged: Iterable[tuple[Verdict, Tensor | None]], out: Path, rate: float, calibration_images: int
) -> Screening:
    """Write the verdicts to `out`, and add them up."""
    screening = Screening(rate, calibration_images)

    def noted() -> Iterator[Verdict]:
        for verdict, domain_features in judged:
            screening.note(verdict, domain_features)
            yield verdict

    write_verdicts(noted(), out)
    return screening
