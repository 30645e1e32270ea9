"""What a guard says about an image."""

from dataclasses import dataclass

KINDS = ("known", "unknown_class", "out_of_domain")
UNREADABLE = "unreadable"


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
