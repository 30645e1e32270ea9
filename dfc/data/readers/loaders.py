"""A user's own DataLoaders of plain `(images, labels)` batches, read back into images that any network can see."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import data
from torchvision import transforms
from torchvision.transforms import v2

from dfc.data.collection import Collection, fixed_sample
from dfc.data.images import ArrayImages, texts
from dfc.data.pixels.decoding import UnreadableImage, read_image
from dfc.data.pixels.mapping import UNMAPPED_WITHOUT_TAGS
from dfc.data.pixels.preprocessing import Preprocessing
from dfc.data.readers.folders import read_files
from dfc.data.readers.loader_checks import check_channel_order, check_same_numbers, numbers_by_folder, paths_of
from dfc.errors import DfcError

_BATCH = 256
_PROBES = 16  # images on which a guess is checked
_RANGE_SLACK = 0.02  # of the range of pixel values
_MOST_GREY_LEVELS_APART = 2  # on average, for two pipelines to count as one
_CROP_FRACTIONS = (1.0, 0.875, 0.9, 0.95, 224 / 232)  # those of torchvision's and timm's weights
_SEES_EVERY_IMAGE = (data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler)


@dataclass(frozen=True)
class Normalisation:
    """A loader's values are (pixels in [0, 1] − mean) / std, with an entry for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def undo(self, images: Tensor) -> Tensor:
        """RGB floats in [0, 1]."""
        mean, std = (torch.tensor(values, device=images.device).view(-1, 1, 1) for values in (self.mean, self.std))
        return (images.float() * std + mean).expand(-1, 3, -1, -1)


class Loaded(NamedTuple):
    """`preprocessing`, then `normalisation`, turns an image of the collection into the loaders' tensor."""

    collection: Collection  # its given splits are the loaders' names
    classes: list[str]  # by label
    preprocessing: Preprocessing
    normalisation: Normalisation


def plain_pair(batch: Any) -> tuple[Tensor, Tensor]:
    """A batch's images and labels, checked."""
    if not isinstance(batch, Sequence) or len(batch) < 2 or not all(isinstance(part, Tensor) for part in batch[:2]):
        raise DfcError(f"Your DataModule's batches must be (images, labels) tensors, not {type(batch).__name__}.")
    images, labels = batch[0], batch[1].squeeze(1) if batch[1].shape[1:] == (1,) else batch[1]
    if images.ndim != 4 or images.shape[1] not in (1, 3) or images.shape[2] != images.shape[3]:
        raise DfcError(f"Your loaders' images must be square, [batch, 1 or 3, side, side], not {list(images.shape)}.")
    if labels.ndim != 1 or (labels.long() != labels).any() or (labels < 0).any():
        raise DfcError("Your DataModule's labels must be one class number for each image, counted from 0.")
    return images, labels.long()


def read_loaders(loaders: Mapping[str, data.DataLoader], owner: object) -> Loaded:
    """`loaders` has `train`, and `val` or `test`. Their `owner` may have `classes`, `mean` and `std`."""
    rows = {name: _rows_of(loader) for name, loader in loaders.items()}
    unaugmented = next(name for name in ("val", "test") if name in loaders)
    probed = rows[unaugmented][fixed_sample(len(rows[unaugmented]), _PROBES)]
    images, labels = next(_batches(loaders[unaugmented], probed))
    normalisation = _find_normalisation(images, loaders[unaugmented].dataset, owner)

    if known := paths_of(loaders[unaugmented].dataset):
        check_channel_order([known[row] for row in probed], normalisation.undo(images))

    files = {name: _files_of(loader.dataset, rows[name]) for name, loader in loaders.items()}
    view = None
    if all(files.values()) and all(_has_listed_labels(loaders[name], rows[name], files[name]) for name in loaders):
        view = _find_view(_files_of(loaders[unaugmented].dataset, probed), normalisation.undo(images), labels)
    splits = [name for name in loaders for _ in rows[name]]
    if view is not None:
        paths, numbers = zip(*itertools.chain(*files.values()), strict=True)
        classes = _agreed_classes(loaders, rows, np.array(numbers), owner)
        root = Path(os.path.commonpath([path.parent for path in paths]))
        relative = [path.relative_to(root).as_posix() for path in paths]
        collection = read_files(root, relative, [classes[n] for n in numbers], splits)
    else:
        pixels, labels = _read_tensors(loaders, rows, normalisation, images.shape[1:])
        classes = _agreed_classes(loaders, rows, labels.numpy(), owner)
        collection = Collection(ArrayImages.of(pixels), texts(classes)[labels.numpy()], texts(splits))
        view = Preprocessing(images.shape[-1], "squash")
    # Pillow and OpenCV ignore colour profiles, so the model has learnt the stored values.
    collection = replace(collection, images=replace(collection.images, mapping=UNMAPPED_WITHOUT_TAGS))
    return Loaded(collection, classes, replace(view, mapping=UNMAPPED_WITHOUT_TAGS), normalisation)


def _rows_of(loader: data.DataLoader) -> np.ndarray:
    """The dataset's rows that a loader draws from, each once and in order."""
    is_indexed = isinstance(loader, data.DataLoader) and not isinstance(loader.dataset, data.IterableDataset)
    if not is_indexed or not loader.batch_size:
        raise DfcError("Each of your loaders must be one DataLoader, of an indexed dataset, with a batch_size.")
    rows = range(len(loader.dataset)) if isinstance(loader.sampler, _SEES_EVERY_IMAGE) else loader.sampler  # type: ignore[arg-type]
    found = np.unique([int(row) for row in rows])
    if not len(found):
        raise DfcError("One of your DataModule's loaders has no images.")
    return found


def _batches(loader: data.DataLoader, rows: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
    return map(plain_pair, data.DataLoader(loader.dataset, _BATCH, sampler=rows.tolist(), collate_fn=loader.collate_fn))


def _read_tensors(
    loaders: Mapping[str, data.DataLoader],
    rows: Mapping[str, np.ndarray],
    normalisation: Normalisation,
    shape: torch.Size,
) -> tuple[np.ndarray, Tensor]:
    pixels, labels = [], []
    for name, loader in loaders.items():
        for images, numbers in _batches(loader, rows[name]):
            if images.shape[1:] != shape:
                raise DfcError(f"Your loaders give images of two shapes, {list(shape)} and {list(images.shape[1:])}.")
            pixels.append(normalisation.undo(images).mul(255).round().clamp(0, 255).byte().permute(0, 2, 3, 1))
            labels.append(numbers)
    return torch.cat(pixels).numpy(), torch.cat(labels)


def _wrapped(dataset: Any) -> Iterator[Any]:
    """A dataset and those inside it, as Subset holds one."""
    while dataset is not None:
        yield dataset
        dataset = getattr(dataset, "dataset", None)


def _find_normalisation(images: Tensor, dataset: Any, owner: Any) -> Normalisation:
    """The first guess that puts the values back between 0 and 1."""
    steps = [getattr(inner, "transform", None) for inner in _wrapped(dataset)]
    steps += [inner for step in steps for inner in getattr(step, "transforms", [])]
    guesses = [(step.mean, step.std) for step in steps if isinstance(step, transforms.Normalize | v2.Normalize)]
    guesses.append((0, 1))
    if hasattr(owner, "mean") and hasattr(owner, "std"):
        guesses.append((owner.mean, owner.std))
    if images.max() > 16:  # no standardised image reaches so far
        guesses.append((0, 1 / 255))
    for guess in guesses:
        mean, std = (tuple(np.resize(np.asarray(values, float), images.shape[1]).tolist()) for values in guess)
        pixels = Normalisation(mean, std).undo(images)
        if pixels.min() >= -_RANGE_SLACK and pixels.max() <= 1 + _RANGE_SLACK:
            return Normalisation(mean, std)
    raise DfcError(
        f"Your DataModule's images range from {images.min():.3g} to {images.max():.3g}, and dfc cannot tell how they "
        "were normalised, which the guard needs to know. Give the DataModule the attributes `mean` and `std`."
    )


def _files_of(dataset: Any, rows: np.ndarray) -> list[tuple[Path, int]]:
    """Each row's file and label, if the dataset lists them as torchvision's ImageFolder does."""
    while isinstance(dataset, data.Subset):
        dataset, rows = dataset.dataset, np.asarray(dataset.indices)[rows]
    try:
        return [(Path(dataset.samples[row][0]).absolute(), int(dataset.samples[row][1])) for row in rows]
    except (AttributeError, TypeError, ValueError, IndexError, KeyError):
        return []


def _has_listed_labels(loader: data.DataLoader, rows: np.ndarray, files: list[tuple[Path, int]]) -> bool:
    """Whether it gives the labels that its dataset lists, going by one image of each class."""
    listed, first = np.unique([label for _, label in files], return_index=True)
    return torch.cat([labels for _, labels in _batches(loader, rows[first])]).tolist() == listed.tolist()


def _listed_numbers(dataset: Any) -> dict[str, int]:
    """By its `classes`, unless a transform renumbers them."""
    for inner in _wrapped(dataset):
        if getattr(inner, "target_transform", None) is not None:
            break
        names = getattr(inner, "classes", None)
        if isinstance(names, list | tuple) and len(set(names)) == len(names):
            return {str(name): number for number, name in enumerate(names)}
    return {}


def _find_view(files: list[tuple[Path, int]], pixels: Tensor, labels: Tensor) -> Preprocessing | None:
    """The resizing that makes the loader's images from these files, if it is one that a guard can repeat."""
    try:
        originals = [read_image(path, mapping=UNMAPPED_WITHOUT_TAGS) for path, _ in files]
    except UnreadableImage:
        return None
    side, views = pixels.shape[-1], []
    for interpolation in ("bilinear", "bicubic"):
        views.append(Preprocessing(side, "squash", 1.0, interpolation))
        views += [Preprocessing(side, "crop", fraction, interpolation) for fraction in _CROP_FRACTIONS]
    errors = [np.abs(np.stack(list(map(view, originals))) - 255 * pixels.numpy()).mean() for view in views]
    is_repeated = min(errors) <= _MOST_GREY_LEVELS_APART and [label for _, label in files] == labels.tolist()
    return views[np.argmin(errors)] if is_repeated else None


def _agreed_classes(
    loaders: Mapping[str, data.DataLoader], rows: Mapping[str, np.ndarray], labels: np.ndarray, owner: Any
) -> list[str]:
    """The classes by label, if that means the same in every loader. `labels` holds each loader's in turn."""
    numbers, ends = {}, np.cumsum([len(own) for own in rows.values()])
    for (name, loader), own in zip(loaders.items(), np.split(labels, ends[:-1]), strict=True):
        paths = paths_of(loader.dataset)
        by_folder = numbers_by_folder([paths[row] for row in rows[name]], own.tolist()) if paths else {}
        numbers[name] = by_folder or _listed_numbers(loader.dataset)
    check_same_numbers(numbers)
    names = _class_names(int(labels.max()), loaders["train"].dataset, owner)
    # The folders' labels come from the loader itself, and so allow for a target_transform.
    return sorted(names, key=numbers["train"].__getitem__) if numbers["train"].keys() == set(names) else names


def _class_names(highest: int, dataset: Any, owner: Any) -> list[str]:
    for holder in (owner, *_wrapped(dataset)):
        names = getattr(holder, "classes", None)
        if isinstance(names, list | tuple) and len(set(names)) == len(names) > highest:
            return [str(name) for name in names]
    return [str(number) for number in range(highest + 1)]
