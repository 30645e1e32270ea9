"""From features to verdicts: the part of a guard that knows no images. Its tensors' paths are stored keys."""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from dfc.guard.allowances import Allowances, ClassRanks, Scored
from dfc.guard.rejects import Rejects
from dfc.guard.verdicts import DECISIONS, UNSURE
from dfc.ood.conformal import p_values
from dfc.ood.damping import Damping
from dfc.ood.detector import Reading, StatefulModule
from dfc.ood.detectors.fused import CLASSIFIER_TERM, Fused
from dfc.ood.detectors.layered import Evidence, Layered
from dfc.ood.detectors.mahalanobis import Mahalanobis
from dfc.ood.features import Features
from dfc.ood.geometry import Geometry
from dfc.ood.remoteness import OTHER_DOMAIN

_TAUGHT_WEIGHT = 10.0  # turns a lead in the frozen outputs into one in logits; about what the votes' weights come to
_REJECTED = 1e6  # added to a score, so that no allowance and no site's threshold can pass it


class Decisions(NamedTuple):
    """Each tensor has one entry for each image."""

    kinds: Tensor  # positions in DECISIONS
    labels: Tensor
    confidences: Tensor
    p_values: Tensor
    scores: Tensor


class Scorer(StatefulModule):
    """Ranks a fused score among calibration scores. The first term is `layered`, on the frozen network.

    That term's outputs and a classifier's vote on the label. A classifier knows nothing of classes that were taught
    later, so the frozen network alone judges their images.
    """

    calibration: Tensor  # scores of images that nothing else has used; infinite for those that are always alarms
    vote_weights: Tensor  # the frozen network's, and the classifier's
    foreign_remoteness: Tensor
    can_learn = True

    def __init__(self, fused: Fused) -> None:
        super().__init__()
        self.fused, self.allowances, self.class_ranks = fused, Allowances(), ClassRanks()
        self.damping, self.rejects = Damping(), Rejects()
        self._declare("calibration", "vote_weights")
        self.register_buffer("foreign_remoteness", torch.tensor(OTHER_DOMAIN))

    @property
    def space(self) -> str:
        """The frozen network's space that it reads."""
        return next(iter(self.fused.terms)).partition("@")[2]

    @property
    def has_classifier(self) -> bool:
        """Whether a trained network has a say."""
        return CLASSIFIER_TERM in self.fused.terms

    @property
    def layered(self) -> Layered:
        """The frozen network's detector."""
        return cast("Layered", cast("Reading", self.fused.parts[0]).detector)

    @property
    def geometry(self) -> Geometry:
        """Of what `frozen` gives. Its landmarks are the learnt examples."""
        return self.layered.geometry

    @property
    def promised_classes(self) -> dict[int, int]:
        """Those for which the rate holds on their own, each with the number of images that it rests on."""
        ranks = self.class_ranks
        columns = (ranks.classes.tolist(), ranks.counts.tolist(), ranks.is_promised.tolist())
        return {label: count for label, count, is_promised in zip(*columns, strict=True) if is_promised}

    @property
    def lowest_rate(self) -> float:
        """The least p-value that it can give."""
        pools = [
            self.calibration,
            *(self.class_ranks.scores[self.class_ranks.labels == c] for c in self.promised_classes),
        ]
        return max((1 + int(pool.isposinf().sum())) / (1 + len(pool)) for pool in pools)

    @property
    def high_score(self) -> Tensor:
        """The score that a tenth of the known images pass, by `examine_frozen`."""
        return self.fused.combine([cast("Tensor", self.fused.surprises[0].high_score)[None], *self._usual_scores(1)])[0]

    def frozen(self, batch: Features) -> Tensor:
        """[N, D] the features that examples are made of and compared by, in which tolerated changes are damped."""
        return self.damping(batch.space(self.space))

    def damped(self, batch: Features) -> Features:
        """What the fused detector is fitted on."""
        return Features.of(batch.spaces | {self.space: self.frozen(batch)}, labels=batch.labels, head=batch.head)

    def examine(self, batch: Features) -> Scored:
        """Run the detectors, and make the allowances."""
        return self.allowances(self.examine_plainly(batch))

    def examine_plainly(self, batch: Features) -> Scored:
        """With no allowance."""
        features = self.frozen(batch)
        evidence, others = self.layered.evidence(features), [part(batch) for part in self.fused.parts[1:]]
        return self._combine(features, evidence, self.votes(batch, evidence), others)

    def examine_frozen(self, features: Tensor) -> Scored:
        """With no allowance, and as if any classifier found these images ordinary, and had no view on their labels."""
        evidence = self.layered.evidence(features)
        scored = self._combine(features, evidence, {"frozen": evidence.outputs}, self._usual_scores(len(features)))
        return scored._replace(logits=_TAUGHT_WEIGHT * evidence.outputs) if self.has_classifier else scored

    def votes(self, batch: Features, evidence: Evidence | None = None) -> dict[str, Tensor]:
        """[N, C] by `frozen` and, if there is one, `classifier`."""
        votes = {"frozen": (evidence or self.layered.evidence(self.frozen(batch))).outputs}
        own = dict(zip(self.fused.terms, self.fused.parts, strict=True)).get(CLASSIFIER_TERM)
        if batch.logits is not None:
            votes["classifier"] = batch.logits
        elif isinstance(own, Mahalanobis):  # the nearest class mean stands in for a head
            votes["classifier"] = -own.class_distances(batch.features).float() / 2
        return votes

    def rank(self, scored: Scored) -> Tensor:
        """[N] p-values."""
        return self.class_ranks(scored, p_values(self.calibration, scored.scores))

    def decide(self, scored: Scored, rate: float, min_confidence: float = 0.0) -> Decisions:
        """Apply a rate, and the confidence below which an image that raises no alarm is unsure."""
        p, probabilities = self.rank(scored), scored.logits.softmax(dim=1)
        kinds, confidences = (
            (p <= p.new_tensor(rate)).long() * (1 + scored.is_foreign.long()),
            probabilities.amax(dim=1),
        )
        if min_confidence:
            is_unsure = (kinds == 0) & (confidences.double() < p.new_tensor(min_confidence))
            kinds = kinds + DECISIONS.index(UNSURE) * is_unsure.long()
        return Decisions(kinds, probabilities.argmax(dim=1), confidences, p, scored.scores)

    def forward(self, batch: Features, rate: float, min_confidence: float = 0.0) -> Decisions:
        return self.decide(self.examine(batch), rate, min_confidence)

    def _combine(self, features: Tensor, evidence: Evidence, votes: dict[str, Tensor], others: list[Tensor]) -> Scored:
        fitted = votes.get("classifier", evidence.outputs).shape[1]
        logits = weighted_votes({name: vote[:, :fitted] for name, vote in votes.items()}, self.vote_weights)
        if fitted < evidence.outputs.shape[1]:
            leads = evidence.outputs[:, fitted:] - evidence.outputs[:, :fitted].amax(dim=1, keepdim=True)
            logits = torch.cat([logits, logits.amax(dim=1, keepdim=True) + _TAUGHT_WEIGHT * leads], dim=1)
            is_taught, usual = leads.amax(dim=1) > 0, self._usual_scores(1)
            others = [torch.where(is_taught, level, own.double()) for level, own in zip(usual, others, strict=True)]
        first, is_rejected = self.rejects(features, evidence.scores)
        scores = self.fused.combine([first, *others]) + _REJECTED * is_rejected.double()
        return Scored(scores, logits, evidence.remoteness, evidence.remoteness > self.foreign_remoteness)

    def _usual_scores(self, count: int) -> list[Tensor]:
        return [cast("Tensor", surprise.usual_score).expand(count) for surprise in list(self.fused.surprises)[1:]]


def weighted_votes(votes: dict[str, Tensor], weights: Tensor) -> Tensor:
    """[N, C] logits."""
    return torch.stack([weights[place] * vote for place, vote in enumerate(votes.values())]).sum(dim=0)
