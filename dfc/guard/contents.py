"""Everything that a guard holds."""

from dataclasses import dataclass, field
from typing import Any

import torch

from dfc.errors import DfcError
from dfc.features.encoder import Encoders
from dfc.guard.gallery import Gallery
from dfc.guard.judge import Judge
from dfc.ood.conformal import check_enough


@dataclass(frozen=True)
class Contents:
    """Encoders and a judge."""

    encoders: Encoders | None  # None for a guard that is called on arrays of features
    judge: Judge
    classes: list[str]  # empty for a domain filter alone
    gallery: Gallery
    false_alarm_rate: float
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))  # the encoders'
    recipe: dict[str, Any] | None = None  # the class_path and init_args that build a user's own LightningModule

    def rate(self, asked: float | None = None) -> float:
        """The rate to score at, which the calibration images must be enough for."""
        rate = self.false_alarm_rate if asked is None else asked
        check_enough(len(self.judge.calibration), rate)
        return rate

    def image_encoders(self) -> Encoders:
        """The encoders, for what cannot be done without."""
        if self.encoders is None:
            raise DfcError("This guard was fitted on arrays and holds no network. Call it on arrays, in Python.")
        return self.encoders
