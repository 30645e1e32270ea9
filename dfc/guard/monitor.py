"""What a stream's verdicts add up to, and whether its source has changed or stopped."""

import logging
import random
from collections import deque
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dfc.data.readers.listing import as_text
from dfc.guard.diagnosis import MOST_SCENES, SHIFTED, Change, Seen, calibration_sample, diagnose, sample_of
from dfc.guard.score import Judged, is_one_input, judge_batches, stacked
from dfc.guard.state import GuardState
from dfc.guard.verdicts import KINDS, UNREADABLE, UNSURE, Tally, Verdict
from dfc.ood.bursts import Bursts
from dfc.ood.conformal import chance_of_alarms
from dfc.ood.precision import full_precision
from dfc.ood.shift import FEWEST_IMAGES, LEVEL, Sample, level_of_test, measure_shift

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_WINDOW, _STEP = 80, 20  # scenes: the running test looks at so many of the latest, after every step
_LONG_RUN = 50
_FROZEN_FRAMES = 20  # equal ones in a row; a working sensor's noise makes each frame differ
_SAME_FRAME = 1e-7  # a mean squared step in standardised features, which only rounding explains


class _Scene(NamedTuple):
    position: int  # of its first frame
    features: Tensor
    label: int
    score: float
    is_comparable: bool  # with the calibration images


class Monitor:
    """Gives a guard's verdicts, and watches them for drift and for a frozen camera, in bounded memory.

    Make one with `Guard.monitor`, and use it on one thread. Its statistics count repeated frames of a scene once.

    Attributes:
        drift_at: The number of images seen when most of the latest ones first differed from the calibration images,
            or None. On an unchanged source, the chance that it is ever set is at most 1%, however many images come.
        frozen_at: The number of images seen when the same frame had first arrived 20 times in a row, or None.

    Example:
        monitor = guard.monitor()
        verdicts = monitor("friday")
        print(monitor.has_shifted, monitor.summary)
    """

    drift_at: int | None = None
    frozen_at: int | None = None

    def __init__(self, state: GuardState, rate: float | None = None, *, is_stream: bool = True) -> None:
        """The order of the images means nothing, and there is no running test, unless it `is_stream`."""
        self._is_stream = is_stream
        self.state, self.rate = state, state.rate(rate)
        self.tally = Tally()
        self.counts = self.tally.counts
        self.scenes = self._scene_alarms = 0
        self._newest_scene = -1
        self._run, self._longest_run = 0, (0, 0)  # of alarms; the longest with its last image
        self._places = {name: place for place, name in enumerate(state.classes)}
        self._latest: deque[_Scene] = deque(maxlen=_WINDOW)
        self._sample: list[_Scene] = []
        self._draws = random.Random(0)
        self._drift_path: str | None = None
        self._diagnosed: tuple[int, Change] | None = None  # with the number of scenes then
        self._last_point, self._equal_frames = torch.empty(0), 0

    def __call__(self, images: Any) -> Any:
        """Judge images, and add them to the statistics.

        Args:
            images: Anything that the guard can be called on.

        Returns:
            A `Verdict` for one image, and a list of them for a folder or a batch.

        Raises:
            DfcError: If `images` is of a type that the guard cannot judge.
        """
        verdicts = list(self.stream(images))
        return verdicts[0] if is_one_input(self.state, images) else verdicts

    def stream(self, images: Any) -> Iterator[Verdict]:
        """Yield a `Verdict` for each of the `images`, in order, and add each to the statistics as it is taken."""
        return (one.verdict for one in self.watch(images))

    @property
    def has_shifted(self) -> bool:
        """Whether most of all the images so far differ from the calibration images, enough to move the scores."""
        return self.change is Change.SHIFT

    @property
    def change(self) -> Change:
        """The diagnosis of all the images so far."""
        if self._diagnosed is None or self._diagnosed[0] != self.scenes:
            seen, share = _comparable(sorted(self._sample, key=lambda scene: scene.position))
            has_more_alarms = self._chance_of_alarms() < LEVEL
            change = diagnose(self.state, seen, has_more_alarms=has_more_alarms, share=share) if share else Change.NONE
            self._diagnosed = self.scenes, change
        return self._diagnosed[1]

    @property
    def named_path(self) -> str | None:
        """The image that the summary's diagnosis names, if it names one."""
        return self._drift_path if self.frozen_at is None and not self.has_shifted else None

    @property
    def summary(self) -> str:
        """The counts, and one diagnosis of what has changed, if anything has. `dfc guard score` prints this."""
        return "\n".join([*self.tally.lines(), *self.findings()])

    @property
    def scored(self) -> int:
        """The readable images so far."""
        return self.counts.total() - self.counts[UNREADABLE]

    @property
    def alarms(self) -> int:
        """On the readable images."""
        return sum(self.counts[kind] for kind in KINDS[1:])

    def watch(self, images: Any) -> Iterator[Judged]:
        """The verdicts with their features and scenes. Each is counted as it is taken."""
        for batch in judge_batches(self.state, images, self.rate):
            readable: Iterator[tuple[Tensor, Tensor, int]] = iter([])
            if rows := [one.spaces for one in batch if one.spaces]:
                features = self.state.scorer.frozen(stacked(rows))
                with full_precision(_CPU):
                    points = self.state.scorer.geometry.standardise(features)
                    readable = zip(features, points, self._bursts.number(points), strict=True)
            for one in batch:
                self._note_verdict(one.verdict)
                if one.spaces:
                    own, point, scene = next(readable)
                    self._note_frame(point)
                    self._note_scene(one.verdict, own, scene)
                yield one._replace(scene=scene) if one.spaces else one

    def findings(self) -> list[str]:
        """The sentences of the summary that follow the counts."""
        if not self.scored:
            return []
        chance, diagnosis = self._chance_of_alarms(), self._diagnosis()
        count = f"{self.alarms:,} of the {self.scored:,} readable images ({self.alarms / self.scored:.1%}) are alarms"
        count += f", at a false-alarm rate of {100 * self.rate:g}%"
        if chance < LEVEL or not diagnosis:  # a count that looks normal must not seem to deny a diagnosis
            p = "< 1e-09" if chance < 1e-9 else f"= {chance:.2g}"
            count += f": {'more' if chance < LEVEL else 'no more'} than chance explains (p {p})"
        if not diagnosis and self._scene_alarms > 2 * self.rate * self.scenes and self.scenes >= FEWEST_IMAGES:
            diagnosis = [f"That test needs p < {LEVEL:g}. `dfc guard discover` is more sensitive to a new class."]
        scenes = f"The readable images show {self.scenes:,} distinct scene(s), and the statistics count each once."
        return [f"{count}.", *([scenes] if self.scenes < self.scored else []), *diagnosis]

    def _note_verdict(self, verdict: Verdict) -> None:
        self.tally.add(verdict)
        self._run = self._run + 1 if verdict.is_alarm and verdict.verdict != UNSURE else 0
        if self._run > self._longest_run[0]:
            self._longest_run = self._run, self.counts.total()

    def _note_frame(self, point: Tensor) -> None:
        is_same = len(self._last_point) > 0 and (point - self._last_point).square().mean() <= _SAME_FRAME
        self._last_point, self._equal_frames = point, self._equal_frames + 1 if is_same else 1
        if self._is_stream and self.frozen_at is None and self._equal_frames >= _FROZEN_FRAMES:
            self.frozen_at = self.counts.total()
            log.warning(self._frozen())

    def _note_scene(self, verdict: Verdict, features: Tensor, scene: int) -> None:
        if verdict.score is None or scene <= self._newest_scene:
            return
        self._newest_scene = scene
        self.scenes += 1
        self._scene_alarms += verdict.verdict in KINDS[1:]
        label, is_comparable = self._places.get(verdict.label or "", 0), not is_beyond_calibration(self.state, verdict)
        self._keep(_Scene(self.counts.total(), features.clone(), label, verdict.score, is_comparable))
        if self._is_stream and self.drift_at is None and self.scenes % _STEP == 0:
            self._test_latest(verdict.path)

    def _chance_of_alarms(self) -> float:
        return chance_of_alarms(self._scene_alarms, self.scenes, len(self.state.scorer.calibration), self.rate)

    def _diagnosis(self) -> list[str]:
        """The one likeliest cause, if anything is wrong. Each cause can produce the signs of those after it."""
        length, last = self._longest_run
        run = [f"Images {last - length + 1:,} to {last:,} were all alarms."] if length >= _LONG_RUN else []
        if self.frozen_at is not None:
            return [" ".join([self._frozen(), *run, "Check it, and then score new images to look for other changes."])]
        if self.has_shifted:
            return [SHIFTED]
        if self.drift_at is not None:
            return [
                f"{self._drift()} Only part of the batch has changed, as when the camera is disturbed or a run of a "
                "new class passes. Look at the images just before that one. If they may be a new class, run "
                "`dfc guard discover`."
            ]
        if run and self.scenes < self.scored:  # which the statistics may take for one unlucky scene
            return [f"{run[0]} Look at them, because the camera may have failed."]
        return [self._cause_of_alarms()] if self._chance_of_alarms() < LEVEL else []

    def _cause_of_alarms(self) -> str:
        if self.state.calibration is None:
            return "A guard of format version 1 keeps too little to tell a few foreign images from a shift of all."
        if self.scenes < FEWEST_IMAGES:
            return f"Telling a few foreign images from a shift of all needs {FEWEST_IMAGES} scenes or more."
        return (
            "No change is common to most images, so the extra alarms probably come from some foreign ones. "
            "`dfc guard discover` looks for new classes among them."
        )

    def _keep(self, scene: _Scene) -> None:
        self._latest.append(scene)
        if len(self._sample) < MOST_SCENES:
            self._sample.append(scene)
        elif (slot := self._draws.randrange(self.scenes)) < MOST_SCENES:  # reservoir sampling
            self._sample[slot] = scene

    def _test_latest(self, path: str | None) -> None:
        seen, share = _comparable(self._latest)
        if self.state.calibration is None or len(seen.labels) < FEWEST_IMAGES:
            return
        with full_precision(_CPU):
            shift = measure_shift(self._calibration, sample_of(self.state, seen))
        if shift._replace(share=share * shift.share).is_whole(level_of_test(self.scenes // _STEP)) and shift.is_felt:
            self.drift_at, self._drift_path = self.counts.total(), path
            log.warning(self._drift())

    def _frozen(self) -> str:
        finding = f"the same frame had come {_FROZEN_FRAMES} times in a row"
        return f"By image {self.frozen_at:,}, {finding}: the camera may be frozen."

    def _drift(self) -> str:
        place = "" if self._drift_path is None else f" ({as_text(self._drift_path)})"
        return f"By image {self.drift_at:,}{place}, most of the latest images differed from the calibration images."

    @cached_property
    def _bursts(self) -> Bursts:
        scorer, learnt = self.state.scorer, self.state.learnt
        known = scorer.geometry.standardise(learnt.features[learnt.one_of_each_scene()])
        if self.state.calibration is None:
            return Bursts(known[::2], known[1::2] if len(known) > 1 else known)
        return Bursts(known, scorer.geometry.standardise(scorer.frozen(self.state.calibration)))

    @cached_property
    def _calibration(self) -> Sample:
        return calibration_sample(self.state)


def _comparable(scenes: Collection[_Scene]) -> tuple[Seen, float]:
    """Those that can be compared with the calibration images, and their share."""
    own = [scene for scene in scenes if scene.is_comparable]
    features = torch.stack([scene.features for scene in own]) if own else torch.empty(0)
    labels, scores = torch.tensor([scene.label for scene in own]), torch.tensor([scene.score for scene in own])
    return Seen(features, labels, scores), len(own) / max(1, len(scenes))


def is_beyond_calibration(state: GuardState, verdict: Verdict) -> bool:
    """Whether it is an accepted image of a taught class, which would stand out from the calibration images."""
    return verdict.verdict in (KINDS[0], UNSURE) and verdict.label in state.uncalibrated
