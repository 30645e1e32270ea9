"""From images or arrays to verdicts, in bounded memory."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from dfc.data.pixels.preprocessing import Preprocessing
from dfc.features.inputs import is_single
from dfc.features.streaming import stream_features
from dfc.guard.contents import Contents
from dfc.guard.from_arrays import as_matrix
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


def judge_inputs(
    contents: Contents, inputs: Any, rate: float, thumbnail: Preprocessing | None = None
) -> Iterator[Judged]:
    """In order. The guard's kind decides what `inputs` are: a 2-D array is a grey image, or rows of features."""
    if contents.encoders is None:
        matrix = as_matrix(inputs, width=contents.gallery.features.shape[1])
        batches = (_judge(contents, Features.of({"domain": rows}), rate) for rows in matrix.split(_ROWS))
        return (judged for batch in batches for judged in batch)
    return _judge_images(contents, inputs, rate, thumbnail)


def is_one_input(contents: Contents, inputs: Any) -> bool:
    """Whether this is one image, or one row of features, rather than several."""
    if contents.encoders is None:
        return not isinstance(inputs, Iterator) and as_tensor(inputs).ndim == 1
    return is_single(inputs)


def _judge_images(contents: Contents, images: Any, rate: float, thumbnail: Preprocessing | None) -> Iterator[Judged]:
    more_views = {} if thumbnail is None else {"thumbnail": thumbnail}
    for frames, features in stream_features(contents.image_encoders(), images, contents.device, more_views):
        readable = iter([] if features is None else _judge(contents, features, rate))
        for frame in frames:
            if frame.fault is not None:
                yield Judged(Verdict(UNREADABLE, path=frame.path, reason=frame.fault))
            else:
                one = next(readable)
                yield one._replace(
                    verdict=replace(one.verdict, path=frame.path), thumbnail=frame.views.get("thumbnail")
                )


def _judge(contents: Contents, features: Features, rate: float) -> list[Judged]:
    with full_precision(features.features.device):
        finding = contents.judge.examine(features)
        columns = [column.tolist() for column in (*contents.judge.decide(finding, rate), finding.is_foreign)]
    judged, spaces = [], features.spaces
    for row, (kind, label, confidence, p_value, score, is_foreign) in enumerate(zip(*columns, strict=True)):
        name, confidence = (contents.classes[label], confidence) if contents.classes else (None, None)
        own = {space: values[row] for space, values in spaces.items()}
        judged.append(Judged(Verdict(KINDS[kind], name, confidence, p_value, score), own, is_foreign))
    return judged
