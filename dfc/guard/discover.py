"""A batch judged together: which of its images are new, and which of those belong together."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dfc.data.readers.listing import as_text
from dfc.errors import DfcError
from dfc.guard.diagnosis import SHIFTED, Change, Seen
from dfc.guard.monitor import Monitor, is_beyond_calibration
from dfc.guard.score import Judged, stacked, with_progress
from dfc.guard.screening import are_seen
from dfc.guard.state import GuardState
from dfc.guard.verdicts import KINDS, UNREADABLE, Tally, Verdict
from dfc.ood.conformal import discoveries, p_values
from dfc.ood.discovery import NO_GROUP, batch_scores, candidate_groups
from dfc.ood.precision import full_precision
from dfc.ood.scenes import find_scenes

COLUMNS = ("path", "verdict", "label", "p_value", "group")
_SLIGHT = (
    "The whole batch differs a little from the calibration images, so its images were judged singly, which finds "
    "fewer. `dfc guard calibrate` on known images of this source restores the full search."
)


@dataclass(frozen=True)
class Discovery:
    """The verdicts are the batch's: an alarm is a discovery."""

    judged: list[Judged]
    groups: list[int]  # for each image, from 1, or NO_GROUP
    summary: list[str]
    tally: Tally  # of the images judged one by one

    def table(self) -> pd.DataFrame:
        """A row for each image, in order. A row of an array has its position for a path."""
        rows = []
        for place, (one, group) in enumerate(zip(self.judged, self.groups, strict=True)):
            verdict = one.verdict
            path = str(place) if verdict.path is None else as_text(verdict.path)
            rows.append((path, verdict.verdict, verdict.label, verdict.p_value, group or None))
        return pd.DataFrame(rows, columns=list(COLUMNS)).astype({"p_value": float, "group": "Int64"})


class Finds(NamedTuple):
    """What a search of a batch gives. Each scene is judged by its first image."""

    scene_of: np.ndarray  # for each image
    firsts: np.ndarray  # this and the others for each scene
    p: Tensor
    is_found: Tensor


def discover(state: GuardState, inputs: Any, rate: float) -> Discovery:
    """On average, at most `rate` of the scenes that are found are of known classes."""
    if not 0 < rate < 1:
        raise DfcError(f"The false discovery rate is a share between 0 and 1, such as 0.1, not {rate}.")
    calibration_images = len(state.calibration_features())
    monitor = Monitor(state, is_stream=False)
    judged = list(with_progress(monitor.watch(inputs)))
    readable, groups = [row for row, one in enumerate(judged) if one.spaces], [NO_GROUP] * len(judged)
    if not readable:
        return Discovery(judged, groups, ["Nothing was judged: there is no readable image."], monitor.tally)
    if monitor.has_shifted:
        raise DfcError(
            f"{SHIFTED} Until then, known images would be taken for new ones, so nothing is discovered. If the batch "
            "is of new classes alone, add as many known images to it, or see its groups with `dfc guard score --html`."
        )

    is_slight = monitor.change is Change.SLIGHT
    verdicts, places = [judged[row].verdict for row in readable], {name: n for n, name in enumerate(state.classes)}
    seen = Seen(
        state.scorer.frozen(stacked([judged[row].spaces for row in readable])),
        torch.tensor([places.get(verdict.label or "", 0) for verdict in verdicts]),
        torch.tensor([verdict.score for verdict in verdicts], dtype=torch.float64),
    )
    scenes = np.array([judged[row].scene for row in readable])
    is_comparable = ~torch.tensor([is_beyond_calibration(state, verdict) for verdict in verdicts])
    with full_precision(seen.features.device):
        scene_of, firsts, p, is_found = search(state, seen, scenes, is_comparable, rate, singly=is_slight)
        scene_groups = torch.full((len(firsts),), NO_GROUP)
        scene_groups[is_found] = groups_among(state, seen.features[firsts][is_found])
    passed = []
    for row, scene in zip(readable, scene_of.tolist(), strict=True):
        one, groups[row] = judged[row], int(scene_groups[scene])
        is_alarm = bool(is_found[scene]) or one.verdict.reason is not None  # a blank frame always is
        verdict = replace(one.verdict, verdict=KINDS[is_alarm * (1 + one.is_foreign)], p_value=p[scene].item())
        judged[row] = one._replace(verdict=verdict, scene=scene)
        passed += [] if is_alarm else [one.verdict]
    lines = [*_summary(judged, groups, len(firsts), rate, calibration_images), *_doubts(state, passed, any(is_found))]
    return Discovery(
        judged, groups, [*lines, *([_SLIGHT] if is_slight else []), *monitor.tally.faults()], monitor.tally
    )


def groups_among(state: GuardState, features: Tensor) -> Tensor:
    """Candidate classes among images that each show another scene."""
    known, geometry = state.learnt.take(state.learnt.one_of_each_scene()), state.scorer.geometry
    return candidate_groups(geometry.directions(known.features), known.labels, geometry.directions(features))


def search(
    state: GuardState, seen: Seen, scenes: np.ndarray, is_comparable: Tensor, rate: float, *, singly: bool
) -> Finds:
    """Test the scenes that can be compared with the calibration images, at a false discovery `rate`.

    Judged together, images would give away even a tolerated change, so after one they are judged `singly`.
    """
    if state.groups_scenes:  # related images would give each other away, as those of a new class do
        scenes = find_scenes(seen.features, seen.labels.numpy(), scenes, generous=True)
    _, firsts, scene_of = np.unique(scenes, return_index=True, return_inverse=True)
    features, calibration, usual = seen.features[firsts], state.calibration_features(), state.scored_calibration.scores
    calibrating, known = state.scorer.frozen(calibration), state.learnt.take(state.learnt.one_of_each_scene())
    # A calibration image that came again would make its own twin look like a new class.
    is_twin = are_seen(features, calibrating, calibration.labels, groups_scenes=state.groups_scenes)
    is_tested = is_comparable[firsts] & ~torch.from_numpy(is_twin)
    alone = torch.cat([usual, seen.scores[firsts][is_tested].to(usual.dtype)])
    pool = torch.cat([calibrating, features[is_tested]])
    scores = alone if singly else batch_scores(state.scorer.geometry, known.features, known.labels, pool, alone)
    p, is_found = torch.ones(len(firsts), dtype=torch.float64), torch.zeros_like(is_tested)
    p[is_tested] = p_values(scores[: len(usual)], scores[len(usual) :])
    is_found[is_tested] = discoveries(p[is_tested], len(usual), rate)
    return Finds(scene_of, firsts, p, is_found)


def _summary(judged: list[Judged], groups: list[int], scenes: int, rate: float, calibrating: int) -> list[str]:
    readable = [one.verdict for one in judged if one.verdict.verdict != UNREADABLE]
    found, scored = sum(verdict.is_alarm for verdict in readable), len(readable)
    if not found:
        lines = [f"Nothing new stands out among {scored:,} image(s), at a false discovery rate of {100 * rate:g}%."]
        fewest = int(np.ceil((scenes + 2) / (rate * (calibrating + 1) + 1)))
        if fewest >= scenes:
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
        grouped += f", and {others:,} fit no group" if (others := found - sizes.sum()) else ""
        lines = [
            f"{found:,} of {scored:,} images are new to the guard: {grouped if len(sizes) else 'they form no group'}.",
            f"On average, at most {100 * rate:g}% of what is found is of a known class after all.",
        ]
    if scenes < scored:
        lines.append(f"The batch shows {scenes:,} distinct scene(s), and each counts once.")
    return lines


def _doubts(state: GuardState, passed: list[Verdict], has_found: bool) -> list[str]:
    """`passed` are the ordinary verdicts on the images that were not found."""
    lines, alarms = [], [verdict.verdict for verdict in passed if verdict.is_alarm]
    if (state.classes and KINDS[2] in alarms) or len(alarms) > 2 * state.false_alarm_rate * len(passed):
        lines.append(f"{len(alarms):,} image(s) that are `known` here raise an alarm singly: see `dfc guard score`.")
    if has_found and state.uncalibrated:
        lines.append(
            f"That bound does not cover the taught {', '.join(state.uncalibrated[:5])}, whose odder images may be "
            "found again, until the guard is calibrated on images that include them."
        )
    return lines
