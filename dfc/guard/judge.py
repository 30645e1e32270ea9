"""From features to verdicts: the part of a guard that knows no images."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dfc.ood.conformal import p_values
from dfc.ood.detector import Reading, StatefulModule
from dfc.ood.detectors.fused import CLASSIFIER_TERM, DOMAIN_TERM, Fused
from dfc.ood.detectors.mahalanobis import Mahalanobis
from dfc.ood.record import Features, required

# An alarm is called out-of-domain when fewer than this share of in-distribution images have so high a domain score.
_DOMAIN_TAIL = 0.02


class Judgement(NamedTuple):
    """Each tensor has one entry for each image."""

    kinds: Tensor  # positions in KINDS
    labels: Tensor
    confidences: Tensor
    p_values: Tensor
    scores: Tensor


class Judge(StatefulModule):
    """Ranks the fused score among calibration scores. Its tensors' paths are keys of the stored format."""

    calibration: Tensor  # fused scores of images that nothing else has used
    temperature: Tensor
    domain_level: Tensor

    def __init__(self, fused: Fused) -> None:
        super().__init__()
        self.fused = fused
        self._declare("calibration", "temperature", "domain_level")

    @property
    def terms(self) -> Mapping[str, float]:
        """The fused score's weights, by detector."""
        return self.fused.terms

    def settle(self, val: Features, calibration: Features, *, has_classes: bool) -> None:
        """Finish a judge whose detectors are fitted."""
        self.domain_level = val.features.new_tensor(-math.log(_DOMAIN_TAIL) if has_classes else -math.inf)
        self.temperature = val.features.new_ones(())
        if val.logits is None:  # distances to class means are far too sharp to serve as logits as they are
            logits, labels = self._class_logits(val), required(val.labels, "labels")
            candidates = torch.logspace(0, 3, 31, device=logits.device)
            losses = torch.stack([functional.cross_entropy(logits / value, labels) for value in candidates])
            self.temperature = candidates[losses.argmin()].clone()
        self.calibration = self.fused(calibration)

    def forward(self, batch: Features, rate: float) -> Judgement:
        parts = [part(batch) for part in self.fused.parts]
        scores = self.fused.combine(parts)
        p = p_values(self.calibration, scores)
        domain = list(self.terms).index(DOMAIN_TERM)
        is_foreign = self.fused.surprises[domain](parts[domain]) > self.domain_level
        kinds = (p <= p.new_tensor(rate)).long() * (1 + is_foreign.long())
        probabilities = (self._class_logits(batch) / self.temperature).softmax(dim=1)
        return Judgement(kinds, probabilities.argmax(dim=1), probabilities.amax(dim=1), p, scores)

    def _class_logits(self, batch: Features) -> Tensor:
        """The classifier's own or, where it has none, those of the nearest class mean."""
        if batch.logits is not None:
            return batch.logits
        parts = dict(zip(self.terms, self.fused.parts, strict=True))
        detector = parts.get(CLASSIFIER_TERM, parts[DOMAIN_TERM])
        if isinstance(detector, Reading):
            batch = batch.reading(detector.space)
            detector = detector.detector
        assert isinstance(detector, Mahalanobis)
        return -detector.class_distances(batch.features).float() / 2
