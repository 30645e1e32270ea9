"""The scenes of a user's images: the one definition that guards, the audit and training share.

Images are of one scene if they are copies, share a group, have almost equal pixels, or are related in feature space.
"""

from dataclasses import replace

import numpy as np
from torch import Tensor

from dfc.data.collection import Collection, positions_by_key
from dfc.data.images import FeatureRows
from dfc.data.manifest import Manifest
from dfc.data.splits.near_duplicates import is_still, near_duplicate_groups
from dfc.data.splits.scenes import joined_by, scene_numbers, thumbnails_of, with_scenes
from dfc.ood.scenes import find_scenes, subjects_among


def group_scenes(manifest: Manifest, frozen: Tensor | None) -> Manifest:
    """With related images in one scene. Without a frozen network's features, only pixels are compared."""
    collection = manifest.collection
    scenes = scene_numbers(collection) if isinstance(collection.images, FeatureRows) else _by_pixels(collection, frozen)
    if frozen is not None:
        scenes = find_scenes(frozen, collection.labels.astype(str), scenes)
    grouped = with_scenes(collection, scenes)
    return replace(manifest, collection=grouped, has_related=grouped is not collection)


def _by_pixels(collection: Collection, frozen: Tensor | None) -> np.ndarray:
    """Parts on one fixture have almost equal thumbnails, so a set of those is divided where the features can."""
    thumbnails = thumbnails_of(collection.images)
    sets = near_duplicate_groups(thumbnails)
    for rows in positions_by_key(sets.tolist()).values():
        subjects = None if frozen is None or len(rows) == 1 else subjects_among(frozen[rows])
        if subjects is not None and not is_still(thumbnails[rows]):  # a video codec repeats noise for some frames
            sets[rows] = rows[subjects]
    return joined_by(collection, sets)
