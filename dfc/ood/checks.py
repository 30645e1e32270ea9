"""Checking the arrays that users bring."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dfc.errors import DfcError
from dfc.ood.features import Features, Head, as_tensor


def checked_matrix(values: Any, what: str, width: int | None = None) -> Tensor:
    """Finite float32 [N, width], or an error that calls the array `what`."""
    matrix = as_tensor(values)
    if matrix is None or matrix.ndim != 2 or 0 in matrix.shape:
        found = None if matrix is None else tuple(matrix.shape)
        raise DfcError(f"{what} must have the shape (images, width), with at least one image, not {found}.")
    if width not in (None, matrix.shape[1]):
        raise DfcError(f"{what} has a width of {matrix.shape[1]}, but the training features have {width}.")
    matrix = matrix.detach().float()
    if len(spoilt := torch.nonzero(~matrix.sum(dim=1).isfinite())):
        raise DfcError(f"{what} holds NaN or infinity in {len(spoilt):,} row(s), first in row {spoilt[0].item()}.")
    return matrix


def checked_features(given: Any, what: str, like: Features | None = None) -> Features:
    """A Features or a bare array as a sound record with the spaces, widths, head and device of `like`."""
    record = given if isinstance(given, Features) else Features(given)
    widths: Mapping[str, int | None] = dict.fromkeys(["features", *record.spaces])
    if like is not None:
        widths = {name: values.shape[1] for name, values in like.spaces.items()}
    spaces = {}
    for name, width in widths.items():
        if name not in record.spaces:
            raise DfcError(f"`{what}` lacks the space {name!r}, which the training features have.")
        spaces[name] = checked_matrix(record.space(name), f"`{what}` ({name})", width)

    labels = record.labels
    if labels is not None:
        labels = labels.squeeze(1) if labels.shape[1:] == (1,) else labels
        if labels.ndim != 1 or (labels.long() != labels).any():
            raise DfcError(f"The labels of `{what}` must be one whole number for each image: shape (images,).")
        labels = labels.long()
    for name, column in {**spaces, "labels": labels, "samples": record.samples}.items():
        if column is not None and len(column) != len(record):
            raise DfcError(f"The lengths in `{what}` differ: {len(record):,} features, but {len(column):,} {name}.")

    head = _checked_head(record) if like is None else like.head
    device = (record if like is None else like).features.device
    return Features.of(spaces, labels=labels, head=head, samples=record.samples).to(device)


def _checked_head(record: Features) -> Head | None:
    if record.head is None:
        return None
    weight = checked_matrix(record.head.weight, "The head's weight", record.features.shape[1])
    if record.head.bias.shape != (len(weight),):
        raise DfcError(f"The head's bias must have the shape ({len(weight)},), not {tuple(record.head.bias.shape)}.")
    return Head(weight, record.head.bias.detach().float())
