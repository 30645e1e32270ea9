"""A batch judged together: which of its images are new, and which of those belong together."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dfc.data.readers.listing import as_text
from dfc.errors import DfcError
from dfc.guard.known import Known
from dfc.guard.monitor import Monitor
from dfc.guard.scoring import Judged
from dfc.guard.state import TOO_OLD, GuardState
from dfc.guard.verdicts import KINDS, Verdict
from dfc.ood import kernel
from dfc.ood.conformal import discoveries, p_values
from dfc.ood.discovery import NO_GROUP, batch_scores
from dfc.ood.precision import full_precision
from dfc.progress import progress_bar

log = logging.getLogger(__name__)

COLUMNS = ("path", "verdict", "label", "p_value", "group")


@dataclass(frozen=True)
class Discovery:
    """The verdicts are the batch's: an alarm is a discovery."""

    judged: list[Judged]
    groups: list[int]  # for each image, from 1, or NO_GROUP
    summary: list[str]

    def table(self) -> pd.DataFrame:
        """A row for each image, in order. A row of an array has its position for a path."""
        rows = []
        for place, (one, group) in enumerate(zip(self.judged, self.groups, strict=True)):
            verdict = one.verdict
            path = str(place) if verdict.path is None else as_text(verdict.path)
            rows.append((path, verdict.verdict, verdict.label, verdict.p_value, group or None))
        return pd.DataFrame(rows, columns=list(COLUMNS)).astype({"p_value": float, "group": "Int64"})


def discover(guard: GuardState, inputs: Any, rate: float) -> Discovery:
    """On average, at most `rate` of the scenes that are found are of known classes."""
    if not 0 < rate < 1:
        raise DfcError(f"The false discovery rate is a share between 0 and 1, such as 0.1, not {rate}.")
    monitor, judged = Monitor(guard, is_stream=False), []
    with progress_bar("Reading", None) as bar:
        for one in monitor.watch(inputs):
            judged.append(one)
            bar.update()
    readable = [row for row, one in enumerate(judged) if one.scene is not None]
    groups = [NO_GROUP] * len(judged)
    if not readable:
        return Discovery(judged, groups, ["Nothing was judged: there is no readable image.", *monitor.tally.faults()])

    _, firsts, scene_of = np.unique(
        np.array([judged[row].scene for row in readable]), return_index=True, return_inverse=True
    )
    shown = [judged[readable[first]] for first in firsts]
    known = monitor.known
    features = torch.stack([one.spaces[known.space] for one in shown])
    with full_precision(features.device):
        p, is_tested, calibration_images = _p_values(known, features, shown)
        is_found, scene_groups = torch.zeros_like(is_tested), torch.full((len(shown),), NO_GROUP)
        is_found[is_tested] = discoveries(p[is_tested], calibration_images, rate)
        scene_groups[is_found] = known.groups(features[is_found])
    passed = [judged[row].verdict for row, scene in zip(readable, scene_of, strict=True) if not is_found[scene]]
    for row, scene in zip(readable, scene_of, strict=True):
        kind = KINDS[1 + judged[row].is_foreign] if is_found[scene] else KINDS[0]
        judged[row] = judged[row]._replace(verdict=replace(judged[row].verdict, verdict=kind, p_value=p[scene].item()))
        groups[row] = int(scene_groups[scene])
    findings = [
        *_summary(judged, groups, monitor, rate, calibration_images),
        *_doubts(guard, passed, bool(is_found.any())),
    ]
    return Discovery(judged, groups, [*findings, *monitor.repeats(), *monitor.whole_shift(), *monitor.tally.faults()])


def _p_values(known: Known, features: Tensor, shown: list[Judged]) -> tuple[Tensor, Tensor, int]:
    """Of each scene; whether it was tested; and how many calibration images it was ranked among."""
    is_tested = torch.ones(len(shown), dtype=torch.bool)
    if known.calibration is None:
        log.warning(f"{TOO_OLD} to judge a batch together. They are judged one by one; a new guard finds more.")
        p = torch.tensor([one.verdict.p_value for one in shown], dtype=torch.float64)
        return p, is_tested, len(known.guard.judge.calibration)
    # A calibration image that came again would make its own twin look like a new class.
    bursts, calibrating = known.bursts(), known.points(known.calibration)
    is_tested = ~torch.cat([bursts.repeat(known.points(rows), calibrating) for rows in features.split(kernel.CHUNK)])
    is_tested &= ~torch.tensor([known.is_beyond_calibration(one.verdict) for one in shown])
    usual = known.guard.judge.examine(known.guard.remembered().calibration).scores
    alone = torch.cat([usual, torch.tensor([one.verdict.score for one in shown], dtype=usual.dtype)[is_tested]])
    pool = torch.cat([known.calibration, features[is_tested]])
    scores = batch_scores(known.geometry, known.examples.features, known.examples.labels, pool, alone)
    p = torch.ones(len(shown), dtype=torch.float64)
    p[is_tested] = p_values(scores[: len(usual)], scores[len(usual) :])
    return p, is_tested, len(known.calibration)


def _summary(judged: list[Judged], groups: list[int], monitor: Monitor, rate: float, calibrating: int) -> list[str]:
    found, scored = sum(one.verdict.is_alarm for one in judged), monitor.scored
    if not found:
        lines = [f"Nothing new stands out among {scored:,} image(s), at a false discovery rate of {100 * rate:g}%."]
        fewest = int(np.ceil((monitor.scenes + 2) / (rate * (calibrating + 1) + 1)))
        if fewest >= monitor.scenes:
            lines.append("So few images, or calibration images, can hardly show anything: use `dfc guard score`.")
        elif fewest > 1:
            lines.append(
                f"With {calibrating:,} calibration images, fewer than about {fewest:,} new ones cannot show in a "
                "batch of this size. `dfc guard score` flags single images."
            )
    else:
        sizes = np.bincount(groups)[1:]
        listed = ", ".join(f"{size:,}" for size in sizes[:8]) + (", ..." if len(sizes) > 8 else "")
        grouped = f"they form {len(sizes):,} candidate class(es), with {listed} images"
        lines = [
            f"{found:,} of {scored:,} images are new to the guard: {grouped if len(sizes) else 'they form no group'}.",
            f"On average, at most {100 * rate:g}% of what is found is of a known class after all.",
        ]
    return lines


def _doubts(guard: GuardState, passed: list[Verdict], has_found: bool) -> list[str]:
    """`passed` are the ordinary verdicts on the images that were not found."""
    lines, alarms = [], [verdict.verdict for verdict in passed if verdict.is_alarm]
    if (guard.classes and KINDS[2] in alarms) or len(alarms) > 2 * guard.false_alarm_rate * len(passed):
        lines.append(f"{len(alarms):,} image(s) that are `known` here raise an alarm singly: see `dfc guard score`.")
    if has_found and guard.uncalibrated:
        lines.append(
            f"That bound does not cover the taught {', '.join(guard.uncalibrated[:5])}, whose odder images may be "
            "found again, until the guard is calibrated on images that include them."
        )
    return lines
