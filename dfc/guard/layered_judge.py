"""The judge that guards are fitted with."""

from typing import Self, cast

import torch
from torch import Tensor
from torch.nn import functional

from dfc.guard.judge import Finding, Judge
from dfc.guard.per_class import ClassRanks
from dfc.ood.conformal import images_needed
from dfc.ood.detector import Reading
from dfc.ood.detectors.fused import CLASSIFIER_TERM, Fused
from dfc.ood.detectors.layered import Evidence, Layered
from dfc.ood.detectors.mahalanobis import Mahalanobis
from dfc.ood.record import Features, required

# Other domains nearly always lie past the lower bound. Only very distinct classes raise it, as far as the upper one.
_FOREIGN_REMOTENESS = (3.0, 8.0)
_OF_LEFT_OUT_IMAGES = 0.9  # the share that stays below it
_FROZEN_WEIGHTS = torch.logspace(0, 1.5, 16)
_LOGIT_WEIGHTS = torch.cat([torch.zeros(1), torch.logspace(-1, 0.3, 8)])
_DISTANCE_WEIGHTS = torch.cat([torch.zeros(1), torch.logspace(-3, 0, 10)])  # far too sharp to be logits as they are
_TAUGHT_WEIGHT = 10.0  # turns a lead in the frozen outputs into one in logits; about what `settle_votes` finds


class LayeredJudge(Judge):
    """The first term is `layered`. Its outputs and a classifier's vote on the label.

    A classifier knows nothing of classes that were taught later, so the frozen network alone judges their images.
    """

    vote_weights: Tensor  # the frozen network's, and the classifier's
    foreign_remoteness: Tensor

    def __init__(self, fused: Fused) -> None:
        super().__init__(fused)
        self.class_ranks = ClassRanks()
        self._declare("vote_weights")
        self.register_buffer("foreign_remoteness", torch.tensor(_FOREIGN_REMOTENESS[0]))

    @property
    def space(self) -> str:
        """The frozen network's space that it reads."""
        return next(iter(self.terms)).partition("@")[2]

    @property
    def reads(self) -> set[str]:
        """The spaces that it needs of an image, where the encoders give them."""
        return {"domain", *self.fused.needs}

    @property
    def layered(self) -> Layered:
        """The frozen network's detector."""
        part = self.fused.parts[0]
        assert isinstance(part, Reading) and isinstance(part.detector, Layered)
        return part.detector

    @property
    def promised_classes(self) -> list[int]:
        return self.class_ranks.classes.tolist()

    @property
    def lowest_rate(self) -> float:
        return 1 / (self.class_ranks.fewest + 1) if self.promised_classes else super().lowest_rate

    def settle_kinds(self, left_out: Tensor | None, *, has_classes: bool) -> None:
        """`left_out` is the remoteness of known classes that took a turn at being unknown."""
        usual = 0.0 if left_out is None else left_out.quantile(_OF_LEFT_OUT_IMAGES).item()
        level = min(max(usual, _FOREIGN_REMOTENESS[0]), _FOREIGN_REMOTENESS[1])
        self.foreign_remoteness = self.layered.usual_distance.new_tensor(level if has_classes else -1)

    def settle_votes(self, val: Features, *, keeps_labels: bool = False) -> None:
        """Weigh the votes by their loss on `val`. With `keeps_labels`, a classifier's logits stand as they are."""
        if keeps_labels and val.logits is not None:
            self.vote_weights = val.features.new_tensor([0, 1])
            return
        votes, labels = self.votes(val), required(val.labels, "labels")
        own_weights = _DISTANCE_WEIGHTS if val.logits is None else _LOGIT_WEIGHTS
        pairs = torch.cartesian_prod(_FROZEN_WEIGHTS, own_weights if "classifier" in votes else torch.zeros(1))
        pairs = pairs.to(labels.device)
        doubt = 1 / (len(labels) + 2)  # Laplace's rule: no mistake among n images does not mean certainty
        losses = [functional.cross_entropy(_weighed(votes, pair), labels, label_smoothing=doubt) for pair in pairs]
        self.vote_weights = pairs[torch.stack(losses).argmin()].clone()

    def calibrate(self, calibration: Features, class_rate: float | None) -> None:
        """With a `class_rate`, that rate will also hold for each class that has enough of these images."""
        finding = self.examine(calibration)
        self.calibration = finding.scores
        if class_rate is not None:
            self.class_ranks.fit(finding, required(calibration.labels, "labels"), images_needed(class_rate))

    def calibrated_on(self, scores: Tensor) -> Self:
        judge = super().calibrated_on(scores)
        judge.class_ranks = ClassRanks()
        return judge

    def classes_short_of(self, rate: float) -> list[int]:
        return self.class_ranks.classes[self.class_ranks.counts < images_needed(rate)].tolist()

    def examine(self, batch: Features) -> Finding:
        evidence = self.layered.evidence(batch.space(self.space))
        votes, others = self._votes(batch, evidence), [part(batch) for part in self.fused.parts[1:]]
        fitted = votes.get("classifier", evidence.outputs).shape[1]
        logits = _weighed({name: vote[:, :fitted] for name, vote in votes.items()}, self.vote_weights)
        if fitted < evidence.outputs.shape[1]:
            leads = evidence.outputs[:, fitted:] - evidence.outputs[:, :fitted].amax(dim=1, keepdim=True)
            logits = torch.cat([logits, logits.amax(dim=1, keepdim=True) + _TAUGHT_WEIGHT * leads], dim=1)
            usual = [cast("Tensor", surprise.usual_score) for surprise in list(self.fused.surprises)[1:]]
            is_taught = leads.amax(dim=1) > 0
            others = [torch.where(is_taught, level, own.double()) for level, own in zip(usual, others, strict=True)]
        scores = self.fused.combine([evidence.scores, *others])
        return Finding(scores, evidence.remoteness > self.foreign_remoteness, logits)

    def rank(self, finding: Finding) -> Tensor:
        return self.class_ranks(finding, super().rank(finding))

    def votes(self, batch: Features) -> dict[str, Tensor]:
        """[N, C] by `frozen` and, if there is one, `classifier`."""
        return self._votes(batch, self.layered.evidence(batch.space(self.space)))

    def _votes(self, batch: Features, evidence: Evidence) -> dict[str, Tensor]:
        votes = {"frozen": evidence.outputs}
        own = dict(zip(self.terms, self.fused.parts, strict=True)).get(CLASSIFIER_TERM)
        if batch.logits is not None:
            votes["classifier"] = batch.logits
        elif isinstance(own, Mahalanobis):  # the nearest class mean stands in for a head
            votes["classifier"] = -own.class_distances(batch.features).float() / 2
        return votes


def _weighed(votes: dict[str, Tensor], weights: Tensor) -> Tensor:
    return torch.stack([weights[place] * vote for place, vote in enumerate(votes.values())]).sum(dim=0)
