"""Everything that a guard holds."""

from dataclasses import dataclass

from dfc.guard.gallery import Gallery
from dfc.guard.judge import Judge
from dfc.guard.networks import Networks
from dfc.ood.conformal import check_enough


@dataclass(frozen=True)
class Contents:
    networks: Networks
    judge: Judge
    classes: list[str]  # empty for a domain filter alone
    gallery: Gallery
    false_alarm_rate: float

    def rate(self, asked: float | None = None) -> float:
        """The rate to score at, which the calibration images must be enough for."""
        rate = self.false_alarm_rate if asked is None else asked
        check_enough(len(self.judge.calibration), rate)
        return rate
