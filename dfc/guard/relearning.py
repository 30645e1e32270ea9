"""Fitting a judge's frozen term again, and renewing its promise for the old classes and for each taught one.

Nobody knows how common a taught class will be, so it cannot simply join the calibration images. It gets ranks of its
own, for the images that get its label. Its images are too few to set some aside, so those ranks are cross-validated.
"""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from dfc.guard.judge import Finding
from dfc.guard.layered_judge import LayeredJudge
from dfc.guard.memory import Examples
from dfc.guard.parts import NO_CLASS
from dfc.guard.rehearsal import rehearse
from dfc.guard.state import GuardState
from dfc.ood import kernel
from dfc.ood.conformal import images_needed
from dfc.ood.record import Features, required
from dfc.progress import progress_bar

log = logging.getLogger(__name__)

_FOLDS = 5
_FAVOUR, _MOST_SHORTFALL = 0.25, 8  # for 30 images beside 150, half as much again, which costs the old classes little
_MOST_OF_A_CLASS = 100  # scenes that its own ranks rest on, unless the rate needs more


def relearn(guard: GuardState, examples: Examples, taught: Features, taught_scenes: Tensor) -> GuardState:
    """Changes the guard's judge. `taught` are those of the `examples` whose classes it was not first fitted with."""
    judge, memory, needed = guard.layered_judge(), guard.remembered(), images_needed(guard.false_alarm_rate)
    rows = _distinct(taught, taught_scenes, max(_MOST_OF_A_CLASS, needed))
    taught, taught_scenes = taught[rows], taught_scenes[rows]
    was_per_class = any(place < memory.fitted_classes for place in judge.promised_classes)

    with progress_bar("Learning", _FOLDS + 2, "fits") as bar:
        _settle_scales(judge, examples)
        bar.update()
        findings, tried = [], []
        folds = _folds(required(taught.labels, "labels"))
        for fold in range(_FOLDS):
            if len(own := torch.nonzero(folds == fold)[:, 0]):
                _learn(judge, examples.take(_keeping_every_class(examples, taught_scenes[own])), memory.fitted_classes)
                findings.append(judge.examine(taught[own]))
                tried.append(required(taught.labels, "labels")[own])
            bar.update()
        _learn(judge, examples, memory.fitted_classes)
        bar.update()

    calibration = memory.calibration
    judge.calibrate(calibration, None)
    if tried:
        _report(guard.classes, _joined(findings), torch.cat(tried))
        findings = [_sparing_mislabelled(*pair) for pair in zip(findings, tried, strict=True)]
        memory = memory.with_taught(judge, taught, taught_scenes)
    if was_per_class:
        findings.append(judge.examine(calibration))
        tried.append(required(calibration.labels, "labels"))
    if tried:
        judge.class_ranks.fit(_joined(findings), torch.cat(tried), needed)
    rehearsal = None
    if calibration.labels is not None and guard.rehearsal is not None:
        sizes = examples.labels[examples.first_of_each_scene()].bincount(minlength=len(guard.classes)).tolist()
        rehearsal = rehearse(judge, calibration, None, guard.classes or [NO_CLASS])
        rehearsal = replace(rehearsal, learnt_from=sizes[: len(guard.classes)], uncovered=guard.rehearsal.uncovered)
    return replace(guard, memory=memory.after_update(judge, examples), rehearsal=rehearsal)


def _learn(judge: LayeredJudge, examples: Examples, fitted_classes: int) -> None:
    """A kernel's outputs for a small class are small too, so those of a taught one are raised."""
    judge.layered.learn(examples.features, examples.labels)
    sizes = examples.labels[examples.first_of_each_scene()].bincount(minlength=int(examples.labels.max()) + 1)
    shortfalls = (sizes[:fitted_classes].median() / sizes[fitted_classes:].clamp(min=1)).clamp(1, _MOST_SHORTFALL)
    judge.layered.weights[:, :, fitted_classes:] *= shortfalls**_FAVOUR


def _distinct(taught: Features, scenes: Tensor, most: int) -> Tensor:
    """Rows: one of each scene, and at `most` so many of a class."""
    labels = required(taught.labels, "labels")
    firsts = Examples(taught.features, labels, scenes).first_of_each_scene()
    of_each = [firsts[labels[firsts] == label] for label in labels.unique()]
    return torch.cat([firsts[:0], *(rows[kernel.choose_landmarks(labels[rows], most)] for rows in of_each)])


def _folds(labels: Tensor) -> Tensor:
    """[N] in which each class is spread evenly."""
    folds = torch.empty_like(labels)
    folds[labels.argsort(stable=True)] = torch.arange(len(labels)) % _FOLDS
    return folds


def _keeping_every_class(examples: Examples, scenes: Tensor) -> Tensor:
    """[N] the examples of other `scenes`, and all of any class that has no others."""
    is_kept = ~torch.isin(examples.scenes, scenes)
    return is_kept | ~torch.isin(examples.labels, examples.labels[is_kept])


def _settle_scales(judge: LayeredJudge, examples: Examples) -> None:
    """On a fold of the examples, as a first fit does on `val`. A classifier's terms and vote stay as they are."""
    firsts = examples.first_of_each_scene()
    is_train = _keeping_every_class(examples, examples.scenes[firsts[_folds(examples.labels[firsts]) == 0]])
    if (~is_train).sum() < 2:
        return
    parts = (examples.take(rows) for rows in (is_train, ~is_train))
    train, val = (Features(part.features, labels=part.labels) for part in parts)
    judge.layered.fit(train, val)
    judge.fused.surprises[0].fit(judge.layered(val))  # type: ignore[operator]
    if len(judge.terms) == 1:
        judge.settle_votes(Features.of({"domain": val.features, judge.space: val.features}, labels=val.labels))


def _sparing_mislabelled(finding: Finding, labels: Tensor) -> Finding:
    """An allowance wide enough for the images that get another label would let most unknown classes pass too."""
    return finding._replace(scores=finding.scores.where(finding.logits.argmax(dim=1) == labels, -torch.inf))


def _joined(findings: list[Finding]) -> Finding:
    return Finding(*map(torch.cat, zip(*findings, strict=True)))


def _report(classes: list[str], finding: Finding, labels: Tensor) -> None:
    is_right = finding.logits.argmax(dim=1) == labels
    for label in labels.unique():
        if len(own := is_right[labels == label]) > 1:
            log.info(f"{classes[label]}: {int(own.sum())} of {len(own)} images are labelled rightly when held out.")
