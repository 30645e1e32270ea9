"""Everything that a guard holds."""

from dataclasses import dataclass, field
from typing import Any

import torch

from dfc.errors import DfcError
from dfc.features.encoder import Encoders
from dfc.guard.gallery import Gallery
from dfc.guard.judge import Judge
from dfc.guard.layered_judge import LayeredJudge
from dfc.guard.memory import Memory
from dfc.guard.trial import Trial
from dfc.ood.conformal import check_enough, images_needed

TOO_OLD = "This guard is of format version 1, and keeps too little of its images"


@dataclass(frozen=True)
class GuardState:
    """Encoders and a judge."""

    encoders: Encoders | None  # None for a guard that is called on arrays of features
    judge: Judge
    classes: list[str]  # empty for a domain filter alone
    gallery: Gallery
    false_alarm_rate: float
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))  # the encoders'
    recipe: dict[str, Any] | None = None  # the class_path and init_args that build a user's own LightningModule
    rehearsal: Trial | None = None  # what its report card rests on
    memory: Memory | None = None  # None for a guard of version 1

    @property
    def taught(self) -> list[str]:
        """The classes that `update` added."""
        return [] if self.memory is None else self.classes[self.memory.fitted_classes :]

    @property
    def uncalibrated(self) -> list[str]:
        """The taught classes, unless it was calibrated since: none of its calibration images shows them."""
        return [] if self.memory is None or self.memory.is_calibrated_since_update else self.taught

    def rate(self, asked: float | None = None) -> float:
        """The rate to score at, which the calibration images must be enough for."""
        rate = self.false_alarm_rate if asked is None else asked
        if short := [self.classes[place] for place in self.judge.classes_short_of(rate)]:
            remedy = "add images with `dfc guard update`" if set(short) <= set(self.taught) else "fit at this one"
            raise DfcError(
                f"A false-alarm rate of {rate:g} for each class that it is promised for needs {images_needed(rate):,} "
                f"calibration images of each, and {short[0]!r} has fewer. Raise the rate, or {remedy}."
            )
        check_enough(len(self.judge.calibration), rate)
        return rate

    def image_encoders(self) -> Encoders:
        """The encoders, for what cannot be done without."""
        if self.encoders is None:
            raise DfcError("This guard was fitted on arrays and holds no network. Call it on arrays, in Python.")
        return self.encoders

    def remembered(self) -> Memory:
        """The memory, for what cannot be done without."""
        if self.memory is None:
            raise DfcError(f"{TOO_OLD} to learn more. Fit a new guard on the old and the new images together.")
        return self.memory

    def layered_judge(self) -> LayeredJudge:
        """The judge of a guard that has a memory."""
        assert isinstance(self.judge, LayeredJudge)
        return self.judge
