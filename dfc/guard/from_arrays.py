"""A guard from features that the user brings. They take the frozen network's place."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from dfc.data.collection import Collection
from dfc.data.images import ArrayImages, texts
from dfc.errors import DfcError
from dfc.features.sets import ImageSet
from dfc.guard.fitting import Plan, check_promise, fit_guard
from dfc.guard.parts import NO_CLASS, as_sets, deal
from dfc.guard.state import GuardState
from dfc.ood.checks import checked_matrix
from dfc.ood.record import Features, as_tensor


def fit_on_arrays(features: Any, labels: Any, groups: Any, rate: float, seed: int, per_class: bool) -> GuardState:
    """Rows are dealt as images are, so equal rows and groups stay in one part."""
    matrix = as_matrix(features)
    if matrix.shape[1] < 2:
        raise DfcError("`features` needs a width of at least 2, since a guard compares their directions.")
    whole = as_collection(matrix, labels, groups)
    parts = deal(whole, None, rate, seed)
    if untrained := sorted(set(whole.labels) - set(parts["train"].labels)):
        raise DfcError(f"The classes {untrained} have no row left to fit on. Give each class more groups.")
    sets = as_sets(parts, whole.classes)
    plan = Plan(classes=[] if labels is None else whole.classes, rate=rate, has_classifier=False, per_class=per_class)
    check_promise(sets, plan)

    def read(members: ImageSet) -> Features:
        return Features.of({"domain": matrix[members.source.locations]}, labels=members.labels)

    return fit_guard(sets, read, plan)


def as_collection(matrix: Tensor, labels: Any, groups: Any) -> Collection:
    """Rows in the place of images."""
    names = np.full(len(matrix), NO_CLASS, dtype=object) if labels is None else as_names(labels, "labels", len(matrix))
    if labels is not None and NO_CLASS in names:
        raise DfcError("`labels` holds an empty name. Label every row, or give no labels.")
    rows = ArrayImages.of(matrix.numpy()[:, None])
    return Collection(rows, names, groups=None if groups is None else as_names(groups, "groups", len(matrix)))


def as_matrix(features: Any, width: int | None = None) -> Tensor:
    """Checked, and on the CPU. Where the `width` is known, one row may come alone."""
    if isinstance(features, Features):
        raise DfcError("Give one space of these Features, such as `.features` or `.domain_features`.")
    first = features[0] if isinstance(features, list) and features else features
    if isinstance(first, str | os.PathLike | Image.Image):
        raise DfcError("A guard of features takes arrays of features, not images. For images use Guard.fit.")
    values = as_tensor(list(features) if isinstance(features, Iterator) else features)
    is_one_row = width is not None and values is not None and values.ndim == 1
    return checked_matrix(values[None] if is_one_row else values, "`features`", width).cpu()


def as_names(values: Any, what: str, rows: int) -> np.ndarray:
    """One name for each row, as text."""
    column = np.asarray(values.cpu() if isinstance(values, Tensor) else values, dtype=object)
    column = column[:, 0] if column.shape[1:] == (1,) else column
    if column.ndim != 1:
        raise DfcError(f"`{what}` must have the shape (images,), one for each row, not {column.shape}.")
    if len(column) != rows:
        raise DfcError(f"The lengths differ: {rows:,} rows of features, but {len(column):,} {what}.")
    if missing := [row for row, value in enumerate(column) if str(value) in ("nan", "<NA>") or value is None]:
        raise DfcError(f"`{what}` holds NaN or None in {len(missing):,} row(s), first in row {missing[0]}.")
    return texts([str(value.item() if isinstance(value, Tensor) else value) for value in column])
