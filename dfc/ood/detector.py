"""The kinds of detector."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dfc.ood.features import Features
from dfc.ood.metrics import auroc


class StatefulModule(nn.Module):
    """A module whose buffers take their shape and type from a fit, or from what is loaded."""

    def _declare(self, *buffers: str) -> None:
        for name in buffers:
            self.register_buffer(name, torch.empty(0))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in self._buffers:
            if prefix + name in state_dict:
                self._buffers[name] = torch.empty_like(state_dict[prefix + name])
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class Detector(StatefulModule):
    """Scores each image on its own: higher is more out-of-distribution. Keep fitted state in buffers.

    `reads` names the spaces that it takes from `Features`, and `head` if it uses the linear head. A detector that
    reads what a model does not give is refused before any training; one that lacks only logits or a head is listed
    as not applicable.

    Example:
        class DomainLength(Detector):
            reads = ("domain",)

            def forward(self, batch):
                return -batch.space("domain").norm(dim=1)
    """

    reads: Sequence[str] = ("features",)

    @property
    def needs(self) -> set[str]:
        """All that `Features.offers` must hold for this detector."""
        return {self.reads} if isinstance(self.reads, str) else set(self.reads)

    def fit(self, train: Features, val: Features) -> None:
        """Learn from images of the known classes, replacing any earlier fit.

        Args:
            train: The training images, with their labels.
            val: Images that the classifier was not trained on, for thresholds and scales.
        """

    def tune(self, val: Features, tuning: Features) -> None:
        """Choose hyperparameters after `fit`. It is called only when there is an out-of-domain tuning set.

        Args:
            val: Known images.
            tuning: Out-of-domain images, which are never tested on.
        """

    def hyperparameters(self) -> dict[str, float]:
        """What `fit` and `tune` chose, for the run's record."""
        return {}

    def forward(self, batch: Features) -> Tensor:
        """Score images.

        Args:
            batch: Any number of images.

        Returns:
            One score for each, which must not depend on the others.
        """
        raise NotImplementedError


class SweptDetector(Detector):
    """Has one hyperparameter, all of whose values are scored in one go."""

    setting_name: str
    setting: Tensor

    def __init__(self, default: float, candidates: Sequence[float]) -> None:
        super().__init__()
        self.default, self.candidates = default, list(candidates)
        self.register_buffer("setting", torch.tensor(default, dtype=torch.float64))

    def fit(self, train: Features, val: Features) -> None:
        """Go back to the default setting, which is all that a detector with no other state needs."""
        self.choose(self.default)

    def sweep(self, batch: Features, settings: Sequence[float]) -> Tensor:
        """[len(settings), N]."""
        raise NotImplementedError

    def usable_candidates(self) -> list[float]:
        """The settings that the fitted data allows."""
        return self.candidates

    def tune(self, val: Features, tuning: Features) -> None:
        """The best AUROC wins, and the last of equals, as in OpenOOD's evaluator."""
        candidates = self.usable_candidates()
        if len(candidates) > 1:
            pairs = zip(self.sweep(val, candidates).cpu(), self.sweep(tuning, candidates).cpu(), strict=True)
            areas = [auroc(inside.numpy(), outside.numpy()) for inside, outside in pairs]
            self.choose(candidates[max(reversed(range(len(areas))), key=areas.__getitem__)])

    def choose(self, setting: float) -> None:
        """Use that setting from now on."""
        self.setting = self.setting.new_tensor(setting)

    def hyperparameters(self) -> dict[str, float]:
        """The setting in use."""
        return {self.setting_name: self.setting.item()}

    def forward(self, batch: Features) -> Tensor:
        """The scores at the setting in use."""
        return self.sweep(batch, [self.setting.item()])[0]


class Reading(Detector):
    """Another detector, with a named space in the place of the classifier's features."""

    def __init__(self, detector: Detector, space: str) -> None:
        super().__init__()
        self.detector, self.space = detector, space
        self.reads = [space, *(detector.needs - {"features"})]

    def fit(self, train: Features, val: Features) -> None:
        """Fit the detector on that space."""
        self.detector.fit(train.reading(self.space), val.reading(self.space))

    def tune(self, val: Features, tuning: Features) -> None:
        """Tune the detector on that space."""
        self.detector.tune(val.reading(self.space), tuning.reading(self.space))

    def hyperparameters(self) -> dict[str, float]:
        """The detector's own."""
        return self.detector.hyperparameters()

    def forward(self, batch: Features) -> Tensor:
        """The detector's scores on that space."""
        return self.detector(batch.reading(self.space))


class Combination(Detector):
    """A function of other detectors' scores. A suite computes a part once however many combinations hold it."""

    def __init__(self, parts: Sequence[Detector]) -> None:
        super().__init__()
        self.parts = list(parts)
        self.part_modules = nn.ModuleList(parts)
        self.reads = [space for part in parts for space in part.needs]

    def calibrate(self, val: Features) -> None:
        """Called once the parts are fitted and tuned."""

    def combine(self, scores: Sequence[Tensor]) -> Tensor:
        """One score for each image, from those of the parts."""
        raise NotImplementedError

    def fit(self, train: Features, val: Features) -> None:
        """Fit every part, and then calibrate their combination."""
        for part in self.parts:
            part.fit(train, val)
        self.calibrate(val)

    def forward(self, batch: Features) -> Tensor:
        """Score with every part, and combine."""
        return self.combine([part(batch) for part in self.parts])
