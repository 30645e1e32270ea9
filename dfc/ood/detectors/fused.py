"""Calibrated evidence from both feature spaces, added up: a weighted Fisher combination."""

from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from dfc.ood.detector import Combination, Detector
from dfc.ood.features import Features
from dfc.ood.surprise import Surprise

DOMAIN_TERM = "mahalanobis_pp@domain"
CLASSIFIER_TERM = "mahalanobis_pp"


def fused_terms(*, has_classifier: bool, has_logits: bool) -> dict[str, float]:
    """The recipe of `fused`, as weights by detector name."""
    terms = {DOMAIN_TERM: 1.0, "class_margin@domain": 0.5}
    if has_classifier:
        terms[CLASSIFIER_TERM] = 0.5
    if has_logits:
        terms["energy"] = 0.5
    return terms


def frozen_space(offered: Collection[str]) -> str:
    """The richest view that the features have of a network which training has not narrowed."""
    return next((space for space in ("layers", "domain") if space in offered), "features")


def layered_terms(offered: Collection[str], *, has_classifier: bool) -> dict[str, float]:
    """The recipe of `layered_fused`. The frozen network's term comes first."""
    terms = {f"layered@{frozen_space(offered)}": 1.0}
    if has_classifier:
        terms[CLASSIFIER_TERM] = 0.25
    if "logits" in offered:
        terms["energy"] = 0.25
    return terms


class Fused(Combination):
    """Σ weight · −log p, each p being a score's upper-tail probability among validation images."""

    def __init__(self, terms: Mapping[str, float], detector_named: Callable[[str], Detector]) -> None:
        super().__init__([detector_named(name) for name in terms])
        self.terms = dict(terms)
        self.surprises = nn.ModuleList(Surprise() for _ in terms)

    def calibrate(self, val: Features) -> None:
        for surprise, part in zip(self.surprises, self.parts, strict=True):
            surprise.fit(part(val))  # type: ignore[operator]

    def combine(self, scores: Sequence[Tensor]) -> Tensor:
        terms = zip(self.terms.values(), self.surprises, scores, strict=True)
        return torch.stack([weight * surprise(score) for weight, surprise, score in terms]).sum(dim=0)
