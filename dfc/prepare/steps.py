"""The one way from a user's images to their manifest, for training, `data check`, the audit and the guard.

The images are split before any is judged by its features, and only `train` is judged from. So a flag decides what is
learnt, and never which images calibrate.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dfc.common.locations import cache_root, turn_at
from dfc.data.collection import Collection
from dfc.data.manifest import NO_FLAG, Manifest
from dfc.features import ranks
from dfc.features.encoder import Encoder, Encoders, choose_device
from dfc.features.indexed import read_features
from dfc.features.sets import ImageSet
from dfc.ood.detectors.fused import frozen_space
from dfc.ood.precision import full_precision
from dfc.ood.remoteness import find_foreign
from dfc.ood.suspects import label_margins
from dfc.prepare.checks.blank import flag_blanks
from dfc.prepare.checks.doubtful import flag_doubtful
from dfc.prepare.checks.foreign import flag_foreign
from dfc.prepare.checks.scenes import group_scenes

_CHECKED_PARTS = ("train", "val", "calibration")  # a guard uses no others


def prepare(
    collection: Collection,
    frozen: Tensor | None,
    split: Callable[[Collection], Manifest] = Manifest.unsplit,
    *,
    groups_scenes: bool = True,
    checks_labels: bool = True,
) -> Manifest:
    """Find the scenes, split them, and flag images.

    Args:
        collection: The images, with their labels spelt alike and their pixel mapping.
        frozen: [N, D] a frozen network's richest features. Without them, only pixels are checked.
        split: Assigns the parts, and keeps scenes whole.
        groups_scenes: Search for related images. Copies and named groups stay together in any case.
        checks_labels: Flag doubtful labels, and name the worst. The audit ranks them all itself.

    Returns:
        A manifest with a row for each of the images, in their order.
    """
    unsplit = Manifest.unsplit(collection)
    grouped = group_scenes(unsplit, frozen) if groups_scenes else unsplit
    manifest = flag_blanks(replace(split(grouped.collection), has_related=grouped.has_related))
    return manifest if frozen is None else _flag_by_features(manifest, frozen, checks_labels)


def frozen_features(collection: Collection, encoder: Encoder) -> Tensor:
    """What `prepare` takes. The network runs where it is, and an evaluation later finds its features in the cache."""
    # Ranks that have not met yet take turns, so that one computes the features and all find the very same scenes.
    with turn_at(cache_root() / encoder.fingerprint()) if ranks.world_size() == 1 else nullcontext():
        image_set = ImageSet.of("the images", collection.images)
        features = read_features(Encoders(domain=encoder), image_set, choose_device(None, encoder))
    return features.space(frozen_space(features.offers))


@full_precision(torch.device("cpu"))
def _flag_by_features(manifest: Manifest, frozen: Tensor, checks_labels: bool) -> Manifest:
    rows = np.flatnonzero(np.isin(manifest.parts, _CHECKED_PARTS) & (manifest.flags == NO_FLAG))
    # Unseen images have no `train` among them.
    is_witness = manifest.parts[rows] == ("train" if "train" in manifest.parts else "val")
    if not is_witness.any():
        return manifest
    classes, numbers = np.unique(manifest.collection.labels[rows].astype(str), return_inverse=True)
    images = frozen[rows], torch.from_numpy(numbers), torch.from_numpy(manifest.scenes[rows])
    witnesses = torch.from_numpy(np.flatnonzero(is_witness))
    manifest = flag_foreign(manifest, rows, find_foreign(*images, witnesses).sparing_nearest(*images[1:], witnesses))
    if not checks_labels:
        return manifest

    is_witness &= manifest.flags[rows] == NO_FLAG
    margins, likelier = label_margins(*images, torch.from_numpy(np.flatnonzero(is_witness)))
    return flag_doubtful(manifest, rows, margins, classes[likelier.numpy()])
