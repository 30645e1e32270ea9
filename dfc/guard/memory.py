"""What a guard remembers of its images, so that it can judge batches and learn more without them."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from dfc.data.collection import fixed_sample
from dfc.guard.layered_judge import LayeredJudge
from dfc.ood import kernel
from dfc.ood.conformal import images_needed
from dfc.ood.record import Features

_MOST_CALIBRATING = 1000

State = dict[str, Tensor]


class Examples(NamedTuple):
    """Labelled images, in the space that a judge's frozen term reads."""

    features: Tensor
    labels: Tensor
    scenes: Tensor  # equal for copies, near-duplicates and members of one group

    def take(self, rows: Tensor) -> "Examples":
        """Those images alone."""
        return Examples(*(part[rows] for part in self))

    def followed_by(self, other: "Examples") -> "Examples":
        """These and then those, whose scenes must be numbered apart."""
        return Examples(*map(torch.cat, zip(self, other, strict=True)))

    def first_of_each_scene(self) -> Tensor:
        """Sorted rows."""
        scenes, rows = self.scenes.sort(stable=True)
        return rows[scenes != torch.cat([scenes[:1] - 1, scenes[:-1]])].sort().values


@dataclass(frozen=True)
class Memory:
    """The judge holds the landmarks themselves. The rest is here, in half precision."""

    state: State

    @classmethod
    def of(cls, judge: LayeredJudge, learnt: Examples, calibration: Features, rate: float) -> Self:
        """For a judge that has just `learnt` those images."""
        own = cls({"fitted_classes": learnt.labels.max().cpu() + 1})
        return own._with_landmarks(judge, learnt).calibrated_on(judge, calibration, rate)

    @property
    def fitted_classes(self) -> int:
        """The classes from this position on were taught by `update`."""
        return int(self.state["fitted_classes"])

    @property
    def is_updated(self) -> bool:
        """Whether the guard has learnt anything since it was fitted."""
        return "is_calibrated_since_update" in self.state

    @property
    def is_calibrated_since_update(self) -> bool:
        """If so, the calibration images may hold taught classes too."""
        return bool(self.state.get("is_calibrated_since_update", False))

    @property
    def calibration(self) -> Features:
        """A fixed sample of the calibration images, each of another scene."""
        return self._unpacked("calibration")

    @property
    def taught(self) -> tuple[Features, Tensor] | None:
        """Some images of each taught class, with their scenes."""
        return (self._unpacked("taught"), self.state["taught_scenes"]) if "taught_scenes" in self.state else None

    def examples(self, judge: LayeredJudge) -> Examples:
        """The judge's landmarks."""
        features = judge.layered.geometry.landmark_features()
        return Examples(features, self.state["landmark_labels"], self.state["landmark_scenes"])

    def after_update(self, judge: LayeredJudge, learnt: Examples) -> Self:
        """For a judge that has now `learnt` those images."""
        state = self._with_landmarks(judge, learnt).state
        return replace(self, state=state | {"is_calibrated_since_update": torch.tensor(False)})

    def calibrated_on(self, judge: LayeredJudge, calibration: Features, rate: float) -> Self:
        """With these calibration images in the place of its own."""
        # Twice what each promised class needs, since the sample must take no notice of classes.
        needed = images_needed(rate) * max(1, 2 * len(judge.promised_classes))
        rows = fixed_sample(len(calibration), max(_MOST_CALIBRATING, needed))
        mark = {"is_calibrated_since_update": torch.tensor(True)} if self.is_updated else {}
        return replace(self, state=self._with("calibration", judge, calibration[rows]).state | mark)

    def with_taught(self, judge: LayeredJudge, taught: Features, scenes: Tensor) -> Self:
        """With these images of the taught classes in the place of its own."""
        return replace(self, state=self._with("taught", judge, taught).state | {"taught_scenes": scenes})

    def _with_landmarks(self, judge: LayeredJudge, learnt: Examples) -> Self:
        chosen = kernel.choose_landmarks(learnt.labels, judge.layered.most_landmarks).cpu()
        columns = {"landmark_labels": learnt.labels.cpu()[chosen], "landmark_scenes": learnt.scenes[chosen]}
        return replace(self, state=self.state | columns)

    def _with(self, part: str, judge: LayeredJudge, images: Features) -> Self:
        state = {key: value for key, value in self.state.items() if not key.startswith(f"{part}.")}
        if images.labels is not None:
            state[f"{part}.labels"] = images.labels.cpu()
        for space in judge.reads & images.spaces.keys():
            values = images.space(space).float().cpu()
            centre = values.mean(dim=0)
            scale = (values - centre).abs().amax(dim=0).clamp(min=1e-30)  # a user's features may have any size
            packed = {"centre": centre, "scale": scale, "values": ((values - centre) / scale).half()}
            state |= {f"{part}.{space}.{name}": tensor for name, tensor in packed.items()}
        return replace(self, state=state)

    def _unpacked(self, part: str) -> Features:
        spaces = {}
        for key, values in self.state.items():
            if key.startswith(f"{part}.") and key.endswith(".values"):
                stem = key.removesuffix("values")
                spaces[key.split(".")[1]] = values.float() * self.state[f"{stem}scale"] + self.state[f"{stem}centre"]
        return Features.of(spaces, labels=self.state.get(f"{part}.labels"))
