"""Shifted test sets: images of the known classes, under a named change or from another site."""

import logging
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

import numpy as np

from dfc.data.changed import ChangedImages
from dfc.data.collection import Collection, describe_skipped
from dfc.data.images import content_hash, texts
from dfc.data.pixels.mapping import PixelMapping
from dfc.data.readers.user_data import read_user_data
from dfc.errors import DfcError
from dfc.evaluation.settings import EvaluationSettings
from dfc.features.sets import ImageSet
from dfc.ood.results import SHIFT_PREFIX
from dfc.prepare.checks.labels import spelt_alike

log = logging.getLogger(__name__)


def changed_set(name: str, parts: Mapping[str, ImageSet]) -> ImageSet:
    """The known test images under a change. A run that tests only on its target domains has theirs changed."""
    tested = parts["test"] if "test" in parts else parts["target"]
    images = ChangedImages.shifted(tested.source.take(tested.indices), name.removeprefix(SHIFT_PREFIX))
    return ImageSet.of(name, images, labels=tested.labels)


def site_set(
    settings: EvaluationSettings,
    name: str,
    classes: Sequence[str],
    held_out: Sequence[str],
    dataset_digests: Container[str],
    mapping: PixelMapping | None,
) -> ImageSet:
    """A site's images of the known classes, without any copies of the dataset's own."""
    site = name.removeprefix(SHIFT_PREFIX)
    try:
        whole = read_user_data(settings.sites[name])
        known = _of_known_classes(spelt_alike(whole, [*classes, *held_out]), site, classes, held_out)
        usable = _without_copies(known, site, dataset_digests).mapped(mapping).sample(settings.max_images)
    except DfcError as error:
        raise DfcError(f"--ood.shifted_folders.{site}: {error}") from error
    if usable.skipped:
        log.warning(f"{site}: {describe_skipped(usable.skipped)}")
    labels = np.array([classes.index(label) for label in usable.labels])
    return replace(ImageSet.of(name, usable.images, labels=labels), site_fingerprint=site_fingerprint(whole))


def site_fingerprint(whole: Collection) -> str:
    """Of all its images and labels, so that it is the same for seeds that know different classes."""
    return content_hash("\0".join([whole.images.fingerprint, *whole.labels]).encode()).hexdigest()


def _of_known_classes(whole: Collection, site: str, classes: Sequence[str], held_out: Sequence[str]) -> Collection:
    is_known = np.isin(whole.labels, texts(classes))
    if not is_known.any():
        raise DfcError(
            f"None of its classes, such as {whole.classes[:5]}, is one that the model knows, such as "
            f"{list(classes[:5])}. Name them alike. Images of other classes belong in --ood.folders."
        )
    if others := sorted(set(whole.classes) - {*classes, *held_out}):
        log.warning(f"{site} has classes that the dataset lacks, and they are left out: {', '.join(others)}.")
    return whole.take(np.flatnonzero(is_known))


def _without_copies(known: Collection, site: str, dataset_digests: Container[str]) -> Collection:
    kept = np.flatnonzero([digest not in dataset_digests for digest in known.images.digests])
    if not len(kept):
        raise DfcError("All its images of the known classes are copies of the dataset's own.")
    if copies := len(known.images) - len(kept):
        log.warning(f"{copies:,} images of {site} are copies of the dataset's own, and are left out.")
    return known.take(kept)
