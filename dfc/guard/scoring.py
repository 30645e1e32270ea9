"""From images or arrays to verdicts, in bounded memory."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from dfc.data.pixels.preprocessing import Preprocessing
from dfc.features.inputs import is_single
from dfc.features.streaming import Frame, stream_features
from dfc.guard.from_arrays import as_matrix
from dfc.guard.state import GuardState
from dfc.guard.verdicts import KINDS, UNREADABLE, Verdict
from dfc.ood.precision import full_precision
from dfc.ood.record import Features, as_tensor

_ROWS = 1024  # of an array, judged at a time


class Judged(NamedTuple):
    """A verdict, with what pages and calibration need of its image."""

    verdict: Verdict
    spaces: Mapping[str, Tensor] = {}  # each [width]; none for an unreadable image
    is_foreign: bool = False  # whether an alarm would be `out_of_domain`
    thumbnail: np.ndarray | None = None
    scene: int | None = None  # from a monitor, for a readable image


def judge_inputs(
    contents: GuardState, inputs: Any, rate: float, thumbnail: Preprocessing | None = None
) -> Iterator[Judged]:
    """In order. The guard's kind decides what `inputs` are: a 2-D array is a grey image, or rows of features."""
    return chain.from_iterable(judge_batches(contents, inputs, rate, thumbnail))


def judge_batches(
    contents: GuardState, inputs: Any, rate: float, thumbnail: Preprocessing | None = None
) -> Iterator[list[Judged]]:
    """The same, as many at a time as were judged together."""
    if contents.encoders is None:
        matrix = as_matrix(inputs, width=contents.gallery.features.shape[1])
        return (_judge(contents, Features.of({"domain": rows}), rate) for rows in matrix.split(_ROWS))
    more_views = {} if thumbnail is None else {"thumbnail": thumbnail}
    batches = stream_features(contents.encoders, inputs, contents.device, more_views)
    return (list(_judge_frames(contents, frames, features, rate)) for frames, features in batches)


def is_one_input(contents: GuardState, inputs: Any) -> bool:
    """Whether this is one image, or one row of features, rather than several."""
    if contents.encoders is None:
        return not isinstance(inputs, Iterator) and as_tensor(inputs).ndim == 1
    return is_single(inputs)


def _judge_frames(
    contents: GuardState, frames: list[Frame], features: Features | None, rate: float
) -> Iterator[Judged]:
    readable = iter([] if features is None else _judge(contents, features, rate))
    for frame in frames:
        if frame.fault is not None:
            yield Judged(Verdict(UNREADABLE, path=frame.path, reason=frame.fault))
        else:
            one = next(readable)
            yield one._replace(verdict=replace(one.verdict, path=frame.path), thumbnail=frame.views.get("thumbnail"))


def _judge(contents: GuardState, features: Features, rate: float) -> list[Judged]:
    with full_precision(features.features.device):
        finding = contents.judge.examine(features)
        columns = [column.tolist() for column in (*contents.judge.decide(finding, rate), finding.is_foreign)]
    judged, spaces = [], features.spaces
    for row, (kind, label, confidence, p_value, score, is_foreign) in enumerate(zip(*columns, strict=True)):
        name, confidence = (contents.classes[label], confidence) if contents.classes else (None, None)
        own = {space: values[row] for space, values in spaces.items()}
        judged.append(Judged(Verdict(KINDS[kind], name, confidence, p_value, score), own, is_foreign))
    return judged
