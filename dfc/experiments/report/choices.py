"""What the user wants of a report."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Choices:
    """With no `detectors` or `metrics`, each table has its usual ones."""

    title: str = "Results across seeds"
    baseline: str | None = None  # the variant that the others are compared with
    detectors: Sequence[str] = ()
    metrics: Sequence[str] = ()
    shows_published: bool = True
