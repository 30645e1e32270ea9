"""Trying a guard on labelled images."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dfc.data.images import Images
from dfc.data.pixels.threads import map_in_threads
from dfc.errors import DfcError
from dfc.guard.accepting import Acceptance
from dfc.guard.allowances import Scored
from dfc.guard.diagnosis import SHIFTED, Change, Seen, are_too_many, diagnose
from dfc.guard.inputs import Encoded, read_labelled
from dfc.guard.results import EvaluationResult
from dfc.guard.screening import without_learnt
from dfc.guard.state import NO_CLASS, GuardState
from dfc.guard.thresholds import with_fixed_alarms
from dfc.ood.conformal import p_values
from dfc.ood.features import Features
from dfc.ood.precision import full_precision
from dfc.ood.scenes import one_of_each

log = logging.getLogger(__name__)

_RATES = (0.01, 0.02, 0.05, 0.1, 0.2)
_GOOD_NAMES = {"good", "ok", "normal", "healthy", "pass", "nominal"}


def usable_rates(state: GuardState) -> list[float]:
    """The guard's own rate, and the usual ones that it has enough calibration images for."""
    return sorted({state.false_alarm_rate, *(rate for rate in _RATES if rate >= state.scorer.lowest_rate)})


def evaluate(
    state: GuardState, given: Any, labels: Any, known: Sequence[str] | None, reading: Mapping[str, Any]
) -> EvaluationResult:
    """On labelled images, or on rows of features with their `labels`. With neither, the guard's own forecast."""
    if given is None:
        if state.forecast is None:
            raise DfcError(
                "This guard holds no forecast, since it is older, or its calibration images have no labels to make "
                "one from. Give labelled images."
            )
        return state.forecast
    batch = read_labelled(state, given, labels, None, reading)
    accepted = _known_classes(state.classes, batch.found.classes, known)
    names = [*accepted, *sorted(set(batch.found.classes) - set(accepted))]
    with full_precision(torch.device("cpu")):
        batch = without_learnt(state, batch).grouped(state.groups_scenes)
        scored = state.scorer.examine(batch.features)
        is_blank, classes = _are_blank(state, batch.found.images), torch.as_tensor(batch.numbered(names))
        p = state.scorer.rank(scored).where(~is_blank, state.scorer.lowest_rate)
        findings = _findings(state, batch, scored, p, (classes < len(accepted)).numpy())
    return EvaluationResult(
        names,
        classes,
        is_known=classes < len(accepted),
        is_right=scored.labels == classes,
        is_foreign=scored.is_foreign | is_blank,
        p_values=p,
        scenes=torch.from_numpy(batch.manifest.scenes),
        softmax_p_values=_softmax_p_values(state, batch.features),
        has_labels=len(state.classes) > 1,
        labels=scored.labels,
        confidences=scored.logits.softmax(dim=1).amax(dim=1),
        findings=findings,
    )


def summary(state: GuardState, result: EvaluationResult, accepting: Acceptance) -> list[str]:
    """What labelled images have shown, with what an operator needs first."""

    def measured(row: pd.Series, name: str) -> str:
        interval = f"95% interval {row[f'{name}_low']:.1f}% to {row[f'{name}_high']:.1f}%"
        return f"{row[name]:.1f}% of {row['images']:,} images ({interval})"

    lines, rate = accepting.lines(), state.false_alarm_rate
    table = result.table([rate])
    for _, row in table.drop_duplicates("kind").iterrows():
        if pd.notna(row["accuracy"]):
            lines.append(f"Accuracy: {measured(row, 'accuracy')}.")
        heading = "False alarms" if row["kind"] == "known" else "Unknown classes caught"
        kinds = f"; {row['out_of_domain']:.0f}% of those were called out of domain" if row["alarms"] else ""
        lines.append(f"{heading}: {measured(row, 'alarms')}, at a rate of {100 * rate:g}%{kinds}.")
        if "softmax_alarms" in row:
            lines.append(
                f"  A threshold on the classifier's softmax, at that rate, gives {row['softmax_alarms']:.1f}%."
            )
    if "unknown" not in set(table["kind"]):
        lines.append("No catches were measured: every class here is one that the guard knows.")
    return [*lines, *result.findings]


def _findings(state: GuardState, batch: Encoded, scored: Scored, p: Tensor, is_known: np.ndarray) -> list[str]:
    """From one known image of each scene."""
    if not is_known.any():
        return []
    rows = np.flatnonzero(is_known)[one_of_each(batch.manifest.scenes[is_known])]
    alarms, rate = int((p[rows] <= state.false_alarm_rate).sum()), state.false_alarm_rate
    has_more_alarms = are_too_many(state, alarms, len(rows), rate)
    lines = []
    if has_more_alarms:
        lines.append(
            f"The false-alarm rate of {100 * rate:g}% does not hold on these images: {alarms:,} of {len(rows):,} known "
            "scenes are alarms, which is more than chance explains."
        )
    features, own = state.scorer.frozen(batch.features[rows]), scored.take(torch.from_numpy(rows))
    if diagnose(state, Seen(features, own.labels, own.scores), has_more_alarms=has_more_alarms) is Change.SHIFT:
        return [*lines, SHIFTED]
    return [*lines, "If they show your real use, run `dfc guard calibrate` on such images."] if lines else []


def _are_blank(state: GuardState, images: Images) -> Tensor:
    """[N] by the guard's own rule, on each image as it is decoded for scoring."""
    if state.encoders is None:
        return torch.zeros(len(images), dtype=torch.bool)
    side = state.encoders.draft_side
    reasons = map_in_threads(
        lambda row: state.blank_rule(images.open(row, side), partial(images.open, row)), range(len(images))
    )
    return torch.tensor([reason is not None for reason in reasons])


def _known_classes(classes: list[str], found: list[str], named: Sequence[str] | None) -> list[str]:
    """A guard with one class or none cannot tell by its own labels which of the folders it should accept."""
    if named is not None:
        chosen = [named] if isinstance(named, str) else list(map(str, named))
        if len(classes) > 1:
            raise DfcError("`known` is for a guard with one class or none. This one knows its classes by name.")
        if missing := sorted(set(chosen) - set(found)):
            raise DfcError(f"There is no class {missing[0]!r} among these images, whose classes are {found}.")
        return chosen
    if set(found) & {*classes, NO_CLASS}:
        return classes or [NO_CLASS]
    if len(classes) < 2 and (good := [name for name in found if name.casefold() in _GOOD_NAMES]):
        log.info(f"{', '.join(good)} counts as known, and the other classes as unknown. --known chooses otherwise.")
        return good
    if not classes:
        raise DfcError(
            f"This guard has no classes, so it cannot tell which of {', '.join(found[:8])} it should accept. Name "
            "those with --known (`known` in Python). With no name after --known, all of them count as unknown."
        )
    log.warning(f"The guard knows none of these classes, so all count as unknown: {', '.join(found[:5])}.")
    return classes


def _softmax_p_values(state: GuardState, features: Features) -> Tensor | None:
    """The usual baseline: a threshold on the classifier's largest probability, set on the same calibration images."""
    if features.logits is None or state.calibration is None or state.calibration.logits is None:
        return None
    usual, own = (-part.double().log_softmax(dim=1).amax(dim=1) for part in (state.calibration.logits, features.logits))
    return p_values(with_fixed_alarms(usual, state.fixed_alarms), own)
