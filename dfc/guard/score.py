"""From images or arrays to verdicts, in bounded memory."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from dfc.common.progress import progress_bar
from dfc.errors import DfcError
from dfc.features.inputs import is_single
from dfc.features.streaming import Frame, stream_features
from dfc.guard.inputs import as_matrix
from dfc.guard.state import GuardState
from dfc.guard.verdicts import DECISIONS, UNREADABLE, Verdict
from dfc.ood.features import Features, as_tensor
from dfc.ood.precision import full_precision

Item = TypeVar("Item")

_ROWS = 1024  # of an array, judged at a time

# OpenMP's threads do not survive a fork, and the child would wait for them for ever.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


class Judged(NamedTuple):
    """A verdict, with what monitors and pages need of its image."""

    verdict: Verdict
    spaces: Mapping[str, Tensor] = {}  # each [width]; none for an unreadable image
    is_foreign: bool = False  # whether an alarm would be `out_of_domain`
    scene: int | None = None  # from a monitor, for a readable image


def judge_batches(state: GuardState, inputs: Any, rate: float) -> Iterator[list[Judged]]:
    """In order. The guard's kind decides what `inputs` are: a 2-D array is a grey image, or rows of features."""
    if state.encoders is None:
        matrix = as_matrix(inputs, width=state.gallery.features.shape[1])
        return (_judge(state, Features.of({"domain": rows}), rate) for rows in matrix.split(_ROWS))
    if state.device.type == "cuda" and torch.cuda._is_in_bad_fork():
        raise DfcError("A guard on a GPU cannot score in a forked process. Load it in each worker, after the fork.")
    batches = stream_features(state.encoders, inputs, state.device, check=state.blank_rule)
    return (list(_judge_frames(state, frames, features, rate)) for frames, features in batches)


def is_one_input(state: GuardState, inputs: Any) -> bool:
    """Whether this is one image, or one row of features, rather than several."""
    if state.encoders is None:
        return not isinstance(inputs, Iterator) and as_tensor(inputs).ndim == 1
    return is_single(inputs)


def stacked(rows: Sequence[Mapping[str, Tensor]]) -> Features:
    """The `spaces` of some judged images, together again."""
    return Features.of({name: torch.stack([row[name] for row in rows]) for name in rows[0]})


def with_progress(items: Iterable[Item]) -> Iterator[Item]:
    """The same items, counted on a progress bar."""
    with progress_bar("Scoring", None) as bar:
        for item in items:
            yield item
            bar.update()


def _judge_frames(state: GuardState, frames: list[Frame], features: Features | None, rate: float) -> Iterator[Judged]:
    readable = iter([] if features is None else _judge(state, features, rate))
    for frame in frames:
        if frame.fault is not None:
            yield Judged(Verdict(UNREADABLE, path=frame.path, reason=frame.fault))
            continue
        one = next(readable)
        verdict, reason = replace(one.verdict, path=frame.path), frame.finding
        if reason is not None:
            verdict = verdict.as_blank(reason, state.scorer.lowest_rate)
        yield one._replace(verdict=verdict, is_foreign=one.is_foreign or reason is not None)


def _judge(state: GuardState, features: Features, rate: float) -> list[Judged]:
    with full_precision(features.features.device):
        scored = state.scorer.examine(features)
        decisions = state.scorer.decide(scored, rate, state.min_confidence)
        columns = [column.tolist() for column in (*decisions, scored.is_foreign)]
    judged, spaces = [], features.spaces
    for row, (kind, label, confidence, p_value, score, is_foreign) in enumerate(zip(*columns, strict=True)):
        name, confidence = (state.classes[label], confidence) if state.classes else (None, None)
        own = {space: values[row] for space, values in spaces.items()}
        judged.append(Judged(Verdict(DECISIONS[kind], name, confidence, p_value, score), own, is_foreign))
    return judged
