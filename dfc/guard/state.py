"""Everything that a guard holds: an encoder, its examples, and the scorer that was built from them."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dfc.errors import DfcError
from dfc.features.encoder import Encoders
from dfc.guard.allowances import Scored
from dfc.guard.blank import BlankRule, GridRule
from dfc.guard.gallery import Gallery
from dfc.guard.results import EvaluationResult
from dfc.guard.scorer import Scorer
from dfc.ood.conformal import check_enough, images_needed
from dfc.ood.features import Features
from dfc.ood.precision import full_precision
from dfc.ood.scenes import one_of_each

NO_CLASS = ""  # the label of every image of a domain filter
GIVEN_LABELS, OWN_LABELS = "given labels", "own labels"
_SMALL_SHARE, ENOUGH_SCENES = 0.5, 100  # a class is small if it is below both, the first being of the largest class
_FEWEST_OF_A_CLASS = 5  # calibration images, for a taught class to count as among them


class Examples(NamedTuple):
    """Labelled images, as the frozen network sees them."""

    features: Tensor
    labels: Tensor
    scenes: Tensor  # equal for related images
    is_tuned_on: Tensor  # the network is too sure of such images, so they can be learnt but can test nothing

    def take(self, rows: Tensor | np.ndarray) -> "Examples":
        """Those images alone."""
        return Examples(*(part[rows] for part in self))

    def joined(self, others: "Examples") -> "Examples":
        """These images, and then the others."""
        return Examples(*map(torch.cat, zip(self, others, strict=True)))

    def one_of_each_scene(self) -> Tensor:
        """Sorted rows. A scene that has several labels counts for each."""
        pairs = self.scenes * (self.labels.max() + 1) + self.labels
        return torch.from_numpy(one_of_each(pairs.numpy()))

    def class_means(self) -> Tensor:
        """[classes, D]."""
        return torch.stack([self.features[self.labels == label].mean(dim=0) for label in self.labels.unique()])

    def class_sizes(self) -> Tensor:
        """[classes] in scenes."""
        return self.labels[self.one_of_each_scene()].bincount()


@dataclass(frozen=True, kw_only=True)
class GuardState:
    """`fit`, `update` and `calibrate` change `learnt` or `calibration`, and `build.rebuild` renews what follows."""

    classes: list[str]  # empty for a domain filter alone
    fitted_classes: int  # the classes from this position on were taught by `update`
    false_alarm_rate: float
    per_class: bool = False  # the rate is to hold for each class that has enough images
    groups_scenes: bool = True  # related images count once
    is_tuned: bool = False  # the network that gives the examples' features was trained on these classes
    tolerates: list[str] = field(default_factory=list)  # the changes that the scorer damps
    site: str | None = None  # GIVEN_LABELS or OWN_LABELS, with which `calibrate` last had it learn a new site
    min_confidence: float = 0.0  # for one use, and never stored: below it, an accepted image is `unsure`
    blank_rule: BlankRule | GridRule = field(default_factory=BlankRule)
    uncovered: float = 0.0  # up to format version 3: the share of images in classes that gave no calibration image

    learnt: Examples
    calibration: Features | None  # one image of each scene, with or without labels; None in format version 1
    fixed_alarms: int = 0  # further calibration images, which stand for junk and for classes that gave none
    junk_shares: list[float] = field(default_factory=list)  # by class, if the calibration images have labels
    gallery: Gallery
    scorer: Scorer
    forecast: EvaluationResult | None = None

    encoders: Encoders | None = None  # None for a guard that is called on arrays of features
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))  # the encoders'
    model_config: dict[str, Any] | None = None  # the class_path and init_args that build a user's own LightningModule

    @property
    def taught(self) -> list[str]:
        """The classes that `update` added."""
        return self.classes[self.fitted_classes :]

    @property
    def is_rare(self) -> Tensor:
        """[classes] which are small, or were taught. The rate over all classes says little of those."""
        sizes = self.learnt.class_sizes()
        is_small = sizes < min(ENOUGH_SCENES, _SMALL_SHARE * sizes.max().item())
        return is_small | (torch.arange(len(sizes)) >= self.fitted_classes)

    @cached_property
    def uncalibrated(self) -> list[str]:
        """The taught classes that hardly any of the calibration images show."""
        if not self.taught:
            return []
        labels = self.calibration_features().labels
        counts = (self.scored_calibration.labels if labels is None else labels).bincount(minlength=len(self.classes))
        return [name for name in self.taught if counts[self.classes.index(name)] < _FEWEST_OF_A_CLASS]

    @cached_property
    def scored_calibration(self) -> Scored:
        """What the detectors say of the calibration images that it keeps."""
        with full_precision(torch.device("cpu")):
            return self.scorer.examine(self.calibration_features())

    @property
    def accepts_blanks(self) -> bool:
        """Whether the user has declared blank frames genuine."""
        return self.blank_rule == BlankRule(levels=None)

    def rate(self, asked: float | None = None) -> float:
        """The rate to score at, which the calibration images must be enough for."""
        rate = self.false_alarm_rate if asked is None else asked
        needed, promised = images_needed(rate), self.scorer.promised_classes
        if short := [self.classes[label] for label, count in promised.items() if count < needed]:
            remedy = "add images with `dfc guard update`" if set(short) <= set(self.taught) else "fit at this one"
            raise DfcError(
                f"A false-alarm rate of {rate:g} for each class that it is promised for needs {needed:,} "
                f"calibration images of each, and {short[0]!r} has fewer. Raise the rate, or {remedy}."
            )
        check_enough(len(self.scorer.calibration), rate)
        if rate < self.scorer.lowest_rate:
            lowest = math.ceil(1000 * self.scorer.lowest_rate) / 1000
            raise DfcError(
                "Some of this guard's calibration images are alarms at any threshold, such as junk, and they use up a "
                f"false-alarm rate of {rate:g}. The lowest that it allows is {lowest:g}."
            )
        return rate

    def unsure_below(self, min_confidence: float | None) -> "GuardState":
        """The same guard, with that threshold on its confidence."""
        if min_confidence is None:
            return self
        if not 0 <= min_confidence <= 1:
            raise DfcError(f"The least confidence is a share between 0 and 1, such as 0.9, not {min_confidence}.")
        if len(self.classes) < 2:
            raise DfcError("A guard with one class or none has no confidence in a label. Leave out --min-confidence.")
        return replace(self, min_confidence=float(min_confidence))

    def image_encoders(self) -> Encoders:
        """The encoders, for what cannot be done without."""
        if self.encoders is None:
            raise DfcError("This guard was fitted on arrays and holds no network. Call it on arrays, in Python.")
        return self.encoders

    def calibration_features(self) -> Features:
        """The calibration images, for what cannot be done without."""
        if self.calibration is None:
            raise DfcError("A guard of format version 1 keeps too little of its images for this. Fit a new guard.")
        return self.calibration
