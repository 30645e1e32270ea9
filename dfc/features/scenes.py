"""The scenes of a user's images: the one definition that guards, the audit and training share.

Images are of one scene if they are copies, share a group, have almost equal pixels, or are related in feature space.
"""

from contextlib import nullcontext

import numpy as np

from dfc.data.collection import Collection
from dfc.data.splits.scenes import group_near_duplicates, near_duplicate_scenes, with_scenes
from dfc.features import ranks
from dfc.features.encoder import Encoder, Encoders, choose_device
from dfc.features.indexed import read_features
from dfc.features.sets import ImageSet
from dfc.locations import cache_root, turn_at
from dfc.ood.detectors.fused import frozen_space
from dfc.ood.features import Features
from dfc.ood.scenes import find_scenes


def scenes_of(collection: Collection, features: Features) -> np.ndarray:
    """For each image, the position of the first image of its scene. `features` include a frozen network's."""
    richest = features.space(frozen_space(features.offers))
    return find_scenes(richest, collection.labels.astype(str), near_duplicate_scenes(collection))


def group_scenes(collection: Collection, encoder: Encoder | None) -> Collection:
    """The collection with its scenes as groups, for training. With no frozen network, only its pixels are compared.

    The network runs where it is. Its features go into the cache, from which the evaluation takes them later.
    """
    if encoder is None:
        return group_near_duplicates(collection)
    # Ranks that have not met yet take turns, so that one computes the features and all find the very same scenes.
    with turn_at(cache_root() / encoder.fingerprint()) if ranks.world_size() == 1 else nullcontext():
        image_set = ImageSet.of("the images", collection.images)
        features = read_features(Encoders(domain=encoder), image_set, choose_device(None, encoder))
    return with_scenes(collection, ranks.gather(scenes_of(collection, features))[0])
