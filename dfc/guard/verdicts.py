"""What a guard says about an image."""

from collections import Counter
from dataclasses import dataclass

from dfc.data.readers.listing import as_text

KINDS = ("known", "unknown_class", "out_of_domain")
UNREADABLE = "unreadable"
_MOST_FAULTS = 10


@dataclass(frozen=True)
class Verdict:
    """One image's verdict, with the evidence for it."""

    verdict: str  # one of KINDS, or "unreadable"
    label: str | None = None  # the likeliest known class, whatever the verdict
    confidence: float | None = None
    p_value: float | None = None
    score: float | None = None  # the fused score
    path: str | None = None
    reason: str | None = None  # why an image is unreadable

    @property
    def is_alarm(self) -> bool:
        """Whether it is `unknown_class` or `out_of_domain`."""
        return self.verdict in KINDS[1:]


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
        counts = ", ".join(f"{self.counts[kind]:,} {kind}" for kind in (*KINDS, UNREADABLE))
        return [f"{self.counts.total():,} images: {counts}.", *self.faults()]
