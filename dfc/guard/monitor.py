"""What a stream's verdicts add up to, and whether its source has changed."""

import logging
import random
from collections import deque
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dfc.data.readers.listing import as_text
from dfc.guard.known import Known
from dfc.guard.scoring import Judged, is_one_input, judge_batches
from dfc.guard.state import TOO_OLD, GuardState
from dfc.guard.verdicts import KINDS, UNREADABLE, Tally, Verdict
from dfc.ood.bursts import Bursts
from dfc.ood.conformal import chance_of_alarms
from dfc.ood.precision import full_precision
from dfc.ood.shift import FEWEST_IMAGES, LEVEL, Sample, Shift, level_of_test, measure_shift

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_WINDOW, _STEP = 80, 20  # scenes: the running test looks at so many of the latest, after every step
_MOST_SAMPLED = 512  # scenes that stand for the whole stream
_LONG_RUN = 50


class _Scene(NamedTuple):
    position: int  # of its first frame
    features: Tensor
    label: int
    score: float
    is_comparable: bool  # with the calibration images


class Monitor:
    """Gives a guard's verdicts, and watches them for drift in bounded memory. Use `Guard.monitor`, on one thread.

    On images from the calibrated source, the chance that `drift_at` is ever set is at most 1%, however many come.
    """

    drift_at: int | None = None  # how many images had come when the running test first found most of the latest changed

    def __init__(self, guard: GuardState, rate: float | None = None, *, is_stream: bool = True) -> None:
        """The order of the images means nothing, and there is no running test, unless it `is_stream`."""
        self._is_stream = is_stream
        self.known, self.rate = Known(guard), guard.rate(rate)
        self.tally = Tally()
        self.counts = self.tally.counts
        self.scenes = self._scene_alarms = 0
        self._newest_scene = -1
        self._run, self._longest_run = 0, (0, 0)  # of alarms; the longest with its last image
        self._places = {name: place for place, name in enumerate(guard.classes)}
        self._latest: deque[_Scene] = deque(maxlen=_WINDOW)
        self._sample: list[_Scene] = []
        self._draws = random.Random(0)
        self._drift_path: str | None = None

    def __call__(self, images: Any) -> Any:
        """As calling the guard."""
        verdicts = list(self.stream(images))
        return verdicts[0] if is_one_input(self.known.guard, images) else verdicts

    def stream(self, images: Any) -> Iterator[Verdict]:
        """As `Guard.stream`."""
        return (one.verdict for one in self.watch(images))

    @property
    def has_shifted(self) -> bool:
        """Whether most of all the images so far differ from the calibration images, enough to move the scores."""
        shift = self._shift_of(sorted(self._sample, key=lambda scene: scene.position))
        return shift is not None and shift.is_whole() and (shift.is_felt or self._chance_of_alarms() < LEVEL)

    @property
    def summary(self) -> str:
        """The lines that close `dfc guard score`."""
        lines = [*self.tally.lines(), *self.repeats()]
        return "\n".join([*lines, *self._findings()] if self.scored else lines)

    @property
    def scored(self) -> int:
        """The readable images so far."""
        return self.counts.total() - self.counts[UNREADABLE]

    @property
    def alarms(self) -> int:
        """Of both kinds."""
        return sum(self.counts[kind] for kind in KINDS[1:])

    def watch(self, images: Any) -> Iterator[Judged]:
        """The verdicts with their features and scenes. Each is counted as it is taken."""
        for batch in judge_batches(self.known.guard, images, self.rate):
            numbers: Iterator[int] = iter([])
            if readable := [one.spaces[self.known.space] for one in batch if one.spaces]:
                with full_precision(_CPU):
                    numbers = iter(self._bursts.number(self.known.points(torch.stack(readable))))
            for one in batch:
                placed = one._replace(scene=next(numbers)) if one.spaces else one
                self._note(placed)
                yield placed

    def repeats(self) -> list[str]:
        """A line, if some frames repeat a scene."""
        if self.scenes == self.scored:
            return []
        return [f"They show {self.scenes:,} distinct scene(s), and the statistics count each once."]

    def whole_shift(self) -> list[str]:
        """A line, if the whole batch has shifted."""
        if not self.has_shifted:
            return []
        return [
            "The whole batch has shifted: most of its images differ from the calibration images in the same way, as "
            "under blur, other light or another camera, or if most are of a new class. If they are of known classes "
            "and the change is to stay, run `dfc guard calibrate` on them."
        ]

    def _note(self, one: Judged) -> None:
        verdict = one.verdict
        self.tally.add(verdict)
        self._run = self._run + 1 if verdict.is_alarm else 0
        if self._run > self._longest_run[0]:
            self._longest_run = self._run, self.counts.total()
        if one.scene is not None and verdict.score is not None and one.scene > self._newest_scene:
            self._newest_scene = one.scene
            self.scenes += 1
            self._scene_alarms += verdict.is_alarm
            features, label = one.spaces[self.known.space].clone(), self._places.get(verdict.label or "", 0)
            is_comparable = not self.known.is_beyond_calibration(verdict)
            self._keep(_Scene(self.counts.total(), features, label, verdict.score, is_comparable))
            if self._is_stream and self.drift_at is None and self.scenes % _STEP == 0:
                self._test_latest(verdict.path)

    def _chance_of_alarms(self) -> float:
        return chance_of_alarms(self._scene_alarms, self.scenes, len(self.known.guard.judge.calibration), self.rate)

    def _findings(self) -> list[str]:
        chance = self._chance_of_alarms()
        finding = "more than chance explains" if chance < LEVEL else "no more than chance explains"
        in_scenes = "" if self.scenes == self.scored else f", in {self._scene_alarms:,} of the scenes,"
        lines = [
            f"{self.alarms:,} alarms ({self.alarms / self.scored:.1%}){in_scenes} at a false-alarm rate of "
            f"{100 * self.rate:g}%: {finding} (p {'< 1e-09' if chance < 1e-9 else f'= {chance:.2g}'})."
        ]
        length, last = self._longest_run
        if length >= _LONG_RUN and self.scenes < self.scored:  # which the statistics may take for one unlucky scene
            lines.append(
                f"Images {last - length + 1:,} to {last:,} were all alarms. Look at them: the camera may have failed."
            )
        if shifted := self.whole_shift():
            return lines + shifted
        if chance < LEVEL:
            lines.append(self._cause_of_alarms())
        if self.drift_at is not None:
            lines.append(f"{self._drift()} To learn more, score that stretch on its own.")
        return lines

    def _cause_of_alarms(self) -> str:
        if self.known.calibration is None:
            return f"{TOO_OLD} to tell a few foreign images from a shift of all. Fit it again for that."
        if self.scenes < FEWEST_IMAGES:
            return f"Telling a few foreign images from a shift of all needs {FEWEST_IMAGES} scenes or more."
        return (
            "No change is common to most images, so the extra alarms point to some foreign ones. "
            "`dfc guard discover` looks for new classes among them."
        )

    def _keep(self, scene: _Scene) -> None:
        self._latest.append(scene)
        if len(self._sample) < _MOST_SAMPLED:
            self._sample.append(scene)
        elif (slot := self._draws.randrange(self.scenes)) < _MOST_SAMPLED:  # reservoir sampling
            self._sample[slot] = scene

    def _test_latest(self, path: str | None) -> None:
        shift = self._shift_of(self._latest)
        if shift is not None and shift.is_whole(level_of_test(self.scenes // _STEP)) and shift.is_felt:
            self.drift_at, self._drift_path = self.counts.total(), path
            log.warning(self._drift())

    def _drift(self) -> str:
        place = "" if self._drift_path is None else f" ({as_text(self._drift_path)})"
        return f"By image {self.drift_at:,}{place}, most of the latest images differed from the calibration images."

    def _shift_of(self, seen: Collection[_Scene]) -> Shift | None:
        scenes = [scene for scene in seen if scene.is_comparable]
        if self.known.calibration is None or len(scenes) < FEWEST_IMAGES:
            return None
        with full_precision(_CPU):
            points = self.known.geometry.directions(torch.stack([scene.features for scene in scenes]))
            labels, scores = torch.tensor([one.label for one in scenes]), torch.tensor([one.score for one in scenes])
            shift = measure_shift(self._calibration, Sample(points, labels, scores))
        return shift._replace(share=shift.share * len(scenes) / len(seen))

    @cached_property
    def _bursts(self) -> Bursts:
        return self.known.bursts()

    @cached_property
    def _calibration(self) -> Sample:
        guard = self.known.guard
        images = guard.remembered().calibration
        finding, points = guard.judge.examine(images), self.known.geometry.directions(images.space(self.known.space))
        return Sample(points, finding.logits.argmax(dim=1), finding.scores)
