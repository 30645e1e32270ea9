"""The known images, as every judgement of a whole batch or stream looks at them."""

from functools import cached_property

import torch
from torch import Tensor

from dfc.guard.layered_judge import LayeredJudge
from dfc.guard.memory import Examples
from dfc.guard.state import GuardState
from dfc.guard.verdicts import Verdict
from dfc.ood import kernel
from dfc.ood.bursts import Bursts
from dfc.ood.discovery import candidate_groups
from dfc.ood.geometry import Geometry
from dfc.ood.neighbours import unit


class Known:
    """A guard of version 1 has only its gallery to offer, and no calibration images."""

    def __init__(self, guard: GuardState) -> None:
        self.guard = guard
        self.space = guard.judge.space if isinstance(guard.judge, LayeredJudge) else "domain"

    @cached_property
    def examples(self) -> Examples:
        """Training images, one of each scene."""
        if self.guard.memory is not None:
            landmarks = self.guard.memory.examples(self.guard.layered_judge())
            return landmarks.take(landmarks.first_of_each_scene())
        gallery = self.guard.gallery
        places = {name: place for place, name in enumerate(sorted(set(gallery.labels)))}
        labels = torch.tensor([places[name] for name in gallery.labels])
        rows = kernel.choose_landmarks(labels, kernel.MOST_LANDMARKS)
        return Examples(gallery.features[rows].float(), labels[rows], rows)

    @cached_property
    def calibration(self) -> Tensor | None:
        """[n, D]."""
        return None if self.guard.memory is None else self.guard.memory.calibration.space(self.space)

    @cached_property
    def geometry(self) -> Geometry:
        """The guard's own, where it has one."""
        if self.guard.memory is not None:
            return self.guard.layered_judge().layered.geometry
        geometry = Geometry()
        geometry.fit(self.examples.features, self.examples.labels, torch.arange(len(self.examples.labels)))
        return geometry

    def is_beyond_calibration(self, verdict: Verdict) -> bool:
        """Whether it is an accepted image of a taught class, which would stand out from the calibration images."""
        return not verdict.is_alarm and verdict.label in self.guard.uncalibrated

    def comparable(self, features: Tensor) -> Tensor:
        """Features of its `space`, in the form of its `examples`."""
        return unit(features) if self.guard.memory is None else features

    def points(self, features: Tensor) -> Tensor:
        """What its `bursts` take."""
        return self.geometry.standardise(self.comparable(features))

    def bursts(self) -> Bursts:
        """One that has seen no frame yet."""
        known = self.points(self.examples.features)
        if self.calibration is None:
            return Bursts(known[::2], known[1::2] if len(known) > 1 else known)
        return Bursts(known, self.points(self.calibration))

    def groups(self, features: Tensor) -> Tensor:
        """Candidate classes among images that each show another scene."""
        known, found = (self.geometry.directions(part) for part in (self.examples.features, self.comparable(features)))
        return candidate_groups(known, self.examples.labels, found)
