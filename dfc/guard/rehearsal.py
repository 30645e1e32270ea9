"""How a guard will do, from the images that it has: known classes take turns at being the unknown ones."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dfc.guard.judge import Finding
from dfc.guard.layered_judge import LayeredJudge
from dfc.guard.per_class import ClassRanks
from dfc.guard.trial import Trial, joined
from dfc.ood.conformal import p_values
from dfc.ood.detectors.layered import Evidence, Layered
from dfc.ood.kernel import choose_landmarks
from dfc.ood.record import Features, required

_FOLDS = 4
_MOST_TRAINED_ON, _MOST_JUDGED = 2000, 1000  # in a fold, so that the cost does not grow with the dataset


class LeftOut(NamedTuple):
    """The training images, each judged by a detector that never saw its class."""

    labels: Tensor
    p_values: Tensor
    remoteness: Tensor


def leave_classes_out(judge: LayeredJudge, train: Features, val: Features, calibration: Features) -> LeftOut | None:
    """By the frozen network alone, since a trained one has seen every class. None if there is nothing to leave out."""
    classes, space = required(train.labels, "labels").unique(), judge.space
    if len(classes) < 2 or val.labels is None or calibration.labels is None:
        return None
    # Ranks within a class need all of its calibration images.
    judged = len(calibration) if judge.promised_classes else _MOST_JUDGED
    parts = (
        _sample(train, space, _MOST_TRAINED_ON),
        _sample(val, space, _MOST_JUDGED),
        _sample(calibration, space, judged),
    )
    # Shuffled, since classes that are neighbours in the alphabet are often alike.
    order = torch.from_numpy(np.random.RandomState(0).permutation(len(classes))).to(classes.device)
    folds = [_without(classes[order[fold::_FOLDS]], judge, *parts) for fold in range(min(_FOLDS, len(classes)))]
    done = [fold for fold in folds if fold is not None]
    return LeftOut(*map(torch.cat, zip(*done, strict=True))) if done else None


def rehearse(judge: LayeredJudge, calibration: Features, left_out: LeftOut | None, names: list[str]) -> Trial:
    """No p-value depends on this, so the calibration images may be looked at. They must have labels."""
    trials = [_known_images(judge, calibration, names)]
    if left_out is not None:
        never = torch.zeros_like(left_out.labels, dtype=torch.bool)
        is_foreign = left_out.remoteness > judge.foreign_remoteness
        trials.append(Trial(names, left_out.labels, never, never, is_foreign, left_out.p_values))
    return joined(trials)


def _known_images(judge: LayeredJudge, calibration: Features, names: list[str]) -> Trial:
    labels, finding = required(calibration.labels, "labels"), judge.examine(calibration)
    count = len(labels)
    p = ((count + 1) * p_values(finding.scores, finding.scores) - 1) / count  # each ranked among the others
    p = judge.class_ranks(finding, p)
    votes = judge.votes(calibration)
    alone = {name: (vote.argmax(dim=1) == labels).double().mean().item() for name, vote in votes.items()}
    is_right = finding.logits.argmax(dim=1) == labels
    return Trial(names, labels, torch.ones_like(is_right), is_right, finding.is_foreign, p, alone)


def _sample(part: Features, space: str, most: int) -> Features:
    labels = required(part.labels, "labels")
    rows = choose_landmarks(labels, most)
    return Features(part.space(space)[rows], labels=labels[rows])


def _without(
    classes: Tensor, judge: LayeredJudge, train: Features, val: Features, calibration: Features
) -> LeftOut | None:
    def among(part: Features, *, wanted: bool) -> Features:
        return part[torch.isin(required(part.labels, "labels"), classes) == wanted]

    def as_finding(evidence: Evidence) -> Finding:
        return Finding(evidence.scores, evidence.remoteness > 0, judge.vote_weights[0] * evidence.outputs)

    known = [among(part, wanted=False) for part in (train, val, calibration)]
    unknown = among(train, wanted=True)
    if min(map(len, known)) < 2 or not len(unknown):
        return None
    detector = Layered()
    detector.fit(known[0], known[1])
    usual, evidence = torch.cat([detector(part) for part in known[1:]]), detector.evidence(unknown.features)
    p = p_values(usual, evidence.scores)
    # A fold has fewer known images than the guard, so its top rank would otherwise miss the guard's lowest rates.
    p[evidence.scores > usual.max()] = min(p.min().item(), 1 / (len(calibration) + 1))
    if judge.promised_classes:
        ranks, learnt = ClassRanks(), required(known[0].labels, "labels").unique()
        calibrating = known[2][torch.isin(required(known[2].labels, "labels"), learnt)]
        places = torch.searchsorted(learnt, required(calibrating.labels, "labels"))
        ranks.fit(as_finding(detector.evidence(calibrating.features)), places, judge.class_ranks.fewest)
        p = ranks(as_finding(evidence), p)
    return LeftOut(required(unknown.labels, "labels"), p, evidence.remoteness)
