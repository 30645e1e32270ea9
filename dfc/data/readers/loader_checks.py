"""Faults of a user's loaders that would leave training sound, and make evaluation or the guard wrong."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor
from torch.nn import functional
from torch.utils import data

from dfc.data.pixels.decoding import UnreadableImage, read_image
from dfc.data.pixels.preprocessing import Preprocessing
from dfc.errors import DfcError

_CELLS = 4  # along each side: so coarse that the resizing and a central crop hardly matter
_LEAST_COLOUR_ERROR = 0.5  # in grey levels; below it the order of the channels makes no difference


def paths_of(dataset: Any) -> list[Path] | None:
    """Each row's file, if the dataset keeps them in a list or a table under any name."""
    if isinstance(dataset, data.Subset):
        inner = paths_of(dataset.dataset)
        return inner and [inner[row] for row in dataset.indices]
    if isinstance(dataset, data.ConcatDataset):
        parts = [paths_of(part) or [] for part in dataset.datasets]
        return list(itertools.chain(*parts)) if all(parts) else None
    attributes = list(getattr(dataset, "__dict__", {}).values())
    roots = ["", *(value for value in attributes if isinstance(value, str | Path))]
    for names, root in itertools.product(_text_columns(attributes, len(dataset)), roots):
        if os.path.isfile(Path(root, names[0])):  # noqa: PTH113 - any text may come, however long
            return [Path(root, name) for name in names]
    wrapped = (value for value in attributes if isinstance(value, data.Dataset) and hasattr(value, "__len__"))
    return next(filter(None, (paths_of(inner) for inner in wrapped if len(inner) == len(dataset))), None)


def _text_columns(attributes: list[Any], rows: int) -> Iterator[list[str | Path]]:
    for value in attributes:
        if isinstance(value, list | tuple | np.ndarray | pd.Series | pd.DataFrame) and np.iterable(value):
            columns: list[Any] = [value[name] for name in value] if isinstance(value, pd.DataFrame) else [value]
            for column in (column for column in columns if len(column) == rows):
                cells = [cell[0] if isinstance(cell, list | tuple) and cell else cell for cell in column]
                if all(isinstance(cell, str | Path) for cell in cells):
                    yield cells


def check_channel_order(paths: Sequence[Path], pixels: Tensor) -> None:
    """Refuse `pixels`, floats in [0, 1], if they are much nearer to their files in another order than RGB."""
    try:
        files = np.stack([Preprocessing(_CELLS, "squash")(read_image(path)) for path in paths]).astype(float)
    except UnreadableImage:
        return
    loaded = 255 * functional.adaptive_avg_pool2d(pixels, _CELLS).numpy()
    in_files, in_loader = (cells - cells.mean(axis=1, keepdims=True) for cells in (files, loaded))
    errors = {
        "".join("RGB"[channel] for channel in order): np.abs(in_files[:, order] - in_loader).mean()
        for order in itertools.permutations(range(3))
    }
    # Of orders that fit equally, as where two channels are alike, the usual one is named.
    found = "BGR" if errors["BGR"] < 1.1 * min(errors.values()) + 1e-9 else min(errors, key=errors.__getitem__)
    if errors["RGB"] > max(2 * errors[found], _LEAST_COLOUR_ERROR):
        raise DfcError(
            f"Your loaders give the colour channels in the order {found}, but the filter and the guard read files as "
            "RGB. Convert to RGB in the dataset, as with cv2.cvtColor. If the network needs that order, restore it in "
            "its forward."
        )


def numbers_by_folder(paths: Sequence[Path], labels: Sequence[int]) -> dict[str, int]:
    """The label of each folder's images, if every folder has one label and no two share it."""
    pairs = {(path.parent.name, int(label)) for path, label in zip(paths, labels, strict=True)}
    is_one_to_one = len(pairs) == len({folder for folder, _ in pairs}) == len({label for _, label in pairs})
    return dict(pairs) if is_one_to_one else {}


def check_same_numbers(numbers: Mapping[str, Mapping[str, int]]) -> None:
    """Refuse loaders whose labels, by class name, contradict those of `train`."""
    trained = numbers["train"]
    owners = {number: name for name, number in trained.items()}
    for loader, own in numbers.items():
        if not own.keys() & trained.keys():  # its names are of another kind, and tell nothing
            continue
        for name, number in sorted(own.items()):
            if trained.get(name, number) != number or owners.get(number, name) != name:
                meaning = repr(owners[number]) if number in owners else "no class"
                raise DfcError(
                    f"Label {number} is {name!r} in your {loader} loader, but {meaning} in the train loader. "
                    "ImageFolder numbers the class folders that it finds, so give every split the same ones, with "
                    "allow_empty=True."
                )
