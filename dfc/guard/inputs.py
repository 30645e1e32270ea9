"""What a guard is fitted, taught, calibrated or evaluated on: labelled images, a stream, or rows of features."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dfc.common.progress import progress_bar
from dfc.data.collection import Collection, describe_skipped
from dfc.data.images import ArrayImages, FeatureRows, texts
from dfc.data.manifest import BLANK, Manifest
from dfc.data.readers.listing import as_text
from dfc.data.readers.records import TABLE_SUFFIXES
from dfc.data.readers.tables import find_metadata
from dfc.data.readers.user_data import read_user_data
from dfc.data.splits.near_duplicates import THUMBNAIL
from dfc.errors import DfcError
from dfc.features.encoder import Encoders
from dfc.features.indexed import read_features
from dfc.features.sets import ImageSet
from dfc.features.streaming import stream_features
from dfc.guard.gallery import file_digest
from dfc.guard.rejects import REJECT
from dfc.guard.state import NO_CLASS, GuardState
from dfc.ood.checks import checked_matrix
from dfc.ood.detectors.fused import frozen_space
from dfc.ood.features import Features, as_tensor
from dfc.prepare.checks.labels import class_named, spelt_alike
from dfc.prepare.checks.scenes import group_scenes

log = logging.getLogger(__name__)

_MOST_LISTED = 10


@dataclass(frozen=True)
class Encoded:
    """A manifest with its images' features. Rows of features stand in for images in the same form."""

    manifest: Manifest
    features: Features
    files: Mapping[str, str] | None = None  # by digest, for images of which the manifest keeps only thumbnails

    @classmethod
    def of_images(cls, found: Collection, encoders: Encoders, device: torch.device) -> Self:
        """Run the networks."""
        return cls(Manifest.unsplit(found), read_features(encoders, ImageSet.of("the images", found.images), device))

    @classmethod
    def of_rows(
        cls, features: Any, labels: Any = None, groups: Any = None, width: int | None = None, known: Sequence[str] = ()
    ) -> Self:
        """From a user's arrays, which take the frozen network's place. Labels are spelt as the `known` classes."""
        matrix = as_matrix(features, width)
        names = texts([NO_CLASS] * len(matrix)) if labels is None else _as_names(labels, "labels", len(matrix))
        if labels is not None and NO_CLASS in names:
            raise DfcError("`labels` holds an empty name. Label every row, or give no labels.")
        groups = None if groups is None else _as_names(groups, "groups", len(matrix))
        found = Collection(FeatureRows.of(matrix.numpy()[:, None]), names, groups=groups)
        return cls(Manifest.unsplit(spelt_alike(found, known)), Features.of({"domain": matrix}))

    def __len__(self) -> int:
        return len(self.features)

    @property
    def frozen(self) -> Tensor:
        """[N, D] the frozen network's richest view."""
        return self.features.space(frozen_space(self.features.offers))

    @property
    def found(self) -> Collection:
        """The images, with their labels."""
        return self.manifest.collection

    def take(self, rows: np.ndarray) -> Self:
        """Those images alone."""
        return replace(self, manifest=self.manifest.take(rows), features=self.features[rows])

    def by_part(self) -> dict[str, Self]:
        """The parts that have images."""
        return {part: self.take(self.manifest.indices(part)) for part in sorted(set(self.manifest.parts))}

    def numbered(self, classes: Sequence[str]) -> np.ndarray | None:
        """Each label's position in `classes`, unless some image has none of them."""
        numbers = {name: number for number, name in enumerate(classes or [NO_CLASS])}
        has_all = set(self.found.labels) <= numbers.keys()
        return np.array([numbers[label] for label in self.found.labels]) if has_all else None

    def labelled(self, labels: Sequence[str] | np.ndarray) -> Self:
        """With those labels in the place of its own."""
        return replace(self, manifest=replace(self.manifest, collection=replace(self.found, labels=texts(labels))))

    def grouped(self, is_wanted: bool = True) -> Self:
        """With related images in one scene."""
        return replace(self, manifest=group_scenes(self.manifest, self.frozen)) if is_wanted else self

    def without(self, is_left_out: np.ndarray, reason: str) -> Self:
        """Leave images out and list them, or refuse if none would remain. The `reason` follows "image(s)"."""
        if not is_left_out.any():
            return self
        finding = describe_left_out(self.found.images.names[is_left_out], len(self), reason)
        if is_left_out.all():
            raise DfcError(f"No image can be used. {finding}")
        log.warning(finding)
        return self.take(np.flatnonzero(~is_left_out))


def describe_left_out(names: Sequence[str] | np.ndarray, total: int, reason: str) -> str:
    """A heading, and the first names."""
    return list_names(f"Left out: {len(names):,} of {total:,} image(s) {reason}", names)


def list_names(heading: str, names: Sequence[str] | np.ndarray) -> str:
    """The first ones, below that heading."""
    more = [f"and {len(names) - _MOST_LISTED:,} more"] if len(names) > _MOST_LISTED else []
    return "\n  ".join([f"{heading}:", *names[:_MOST_LISTED], *more])


def read_labelled(state: GuardState, given: Any, labels: Any, groups: Any, reading: Mapping[str, Any]) -> Encoded:
    """One path to labelled images for a guard of images, and rows with their `labels` for a guard of features."""
    if state.encoders is None and not isinstance(given, str | Path):
        if state.classes and labels is None:
            raise DfcError("This guard has classes, so the rows need them too: give `labels`.")
        return Encoded.of_rows(given, labels, groups, state.gallery.features.shape[1], state.classes)
    state.image_encoders()
    if labels is not None or groups is not None or not isinstance(given, str | Path):
        raise DfcError("Give one path to labelled images, such as a folder that holds a folder for each class.")
    return _read_path(state, given, reading, None if state.classes else NO_CLASS)


def _read_path(state: GuardState, path: str | Path, reading: Mapping[str, Any], flat_label: str | None) -> Encoded:
    encoders = state.image_encoders()
    found = read_user_data(path, flat_label=flat_label, **reading).mapped(encoders.mapping)
    if found.skipped:
        log.warning(describe_skipped(found.skipped))
    return Encoded.of_images(spelt_alike(found, state.classes), encoders, state.device)


def read_unlabelled(state: GuardState, given: Any) -> Encoded:
    """Anything that the guard can be called on. Of each image only a thumbnail is kept, and blanks are flagged."""
    if state.encoders is None:
        return Encoded.of_rows(given, width=state.gallery.features.shape[1])
    paths: list[str] = []
    skipped: dict[str, str] = {}
    thumbnails, blanks, batches = [], [], []
    with progress_bar("Reading", None) as bar:
        for frames, features in stream_features(
            state.encoders, given, state.device, {"thumbnail": THUMBNAIL}, state.blank_rule
        ):
            batches += [] if features is None else [features.spaces]
            for frame in frames:
                path = frame.path or f"image {len(paths) + len(skipped) + 1:,}"
                if frame.fault is None:
                    paths.append(path)
                    thumbnails.append(frame.views["thumbnail"].transpose(1, 2, 0))
                    blanks.append(frame.finding is not None)
                else:
                    skipped[as_text(path)] = frame.fault
            bar.update(len(frames))
    if not paths:
        raise DfcError(f"There is no readable image. {describe_skipped(skipped) if skipped else ''}".strip())
    if skipped:
        log.warning(describe_skipped(skipped))
    images = ArrayImages.of(np.stack(thumbnails))
    digests = [file_digest(path) or own for path, own in zip(paths, images.digests, strict=True)]
    images = replace(images, names=texts(list(map(as_text, paths))), digests=texts(digests))
    spaces = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    manifest = Manifest.unsplit(Collection(images, texts([NO_CLASS] * len(paths))))
    files = {digest: str(Path(path).absolute()) for digest, path in zip(digests, paths, strict=True)}
    return Encoded(manifest.flagging(np.flatnonzero(blanks), BLANK), Features.of(spaces), files)


def read_any(state: GuardState, given: Any, labels: Any, groups: Any, reading: Mapping[str, Any]) -> Encoded:
    """Anything that the guard can be called on, or a table. Images keep the labels that they come with, if any."""
    if state.encoders is None and not isinstance(given, str | Path):
        return Encoded.of_rows(given, labels, groups, state.gallery.features.shape[1], state.classes)
    if labels is not None or groups is not None:
        raise DfcError("`labels` and `groups` are for rows of features. Give images in folders of classes, or a table.")
    paths = _paths_among(given)
    if not any(reading.values()) and not any(map(_is_table, paths)):
        return _labelled_by_folder(read_unlabelled(state, given), paths, state.classes)
    if len(paths) != 1:
        raise DfcError("A table, and images with named groups, must be given as one path.")
    return _read_path(state, paths[0], reading, NO_CLASS)


def read_rejected(state: GuardState, given: Any, image_root: str | Path | None) -> Encoded:
    """All the images, whatever their labels; but of a review page's table, only those that are marked as rejected."""
    has_table = any(map(_is_table, _paths_among(given)))
    batch = read_any(state, given, None, None, {"image_root": image_root if has_table else None})
    is_marked = batch.found.labels == REJECT
    is_named = np.isin(batch.found.labels, state.classes)
    if is_marked.any():
        return batch.without(~is_marked, "are not marked as rejected")
    if has_table and is_named.any():
        raise DfcError("This table gives some images known classes. To learn those, give it without --reject.")
    return batch


def _paths_among(given: Any) -> list[Path]:
    items = given if isinstance(given, list | tuple) else [given]
    return [Path(item).expanduser() for item in items if isinstance(item, str | Path)]


def _is_table(path: Path) -> bool:
    return bool(find_metadata(path)) if path.is_dir() else path.suffix.lower() in (*TABLE_SUFFIXES, ".txt", ".npz")


def _labelled_by_folder(batch: Encoded, given: list[Path], classes: list[str]) -> Encoded:
    """By the nearest folder that is named after a class. Folders above those that were given do not count."""
    above = {parent.absolute() for path in given for parent in (path if path.is_dir() else path.parent).parents}
    names = batch.found.images.names
    folders = [[one.name for one in Path(name).absolute().parents if one not in above] for name in names]
    spellings = {name: class_named(name, classes) for name in set().union(*folders)} if given else {}
    labels = [next(filter(None, map(spellings.get, own)), NO_CLASS) for own in folders]
    # One folder may bear a class's name by chance, as `1` may be a camera's.
    return batch.labelled(labels) if len(set(labels) - {NO_CLASS}) > 1 else batch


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


def _as_names(values: Any, what: str, rows: int) -> np.ndarray:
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
