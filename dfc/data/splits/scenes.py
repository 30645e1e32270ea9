"""Scenes: the sets of images that are not independent of each other, and so must stay in one part."""

import logging
from collections.abc import Hashable, Iterable
from dataclasses import replace

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from dfc.data.collection import Collection
from dfc.data.images import Images, texts
from dfc.data.splits.near_duplicates import THUMBNAIL, near_duplicate_groups

log = logging.getLogger(__name__)

_NO_KEY = ("", None)


def scene_numbers(collection: Collection) -> np.ndarray:
    """For each image, the position of the first image of those linked to it by equal content or a shared group."""
    columns = [keys for keys in (collection.images.digests, collection.groups) if keys is not None]
    return _first_linked(len(collection.images), columns)


def near_duplicate_scenes(collection: Collection) -> np.ndarray:
    """The same, with each burst of almost equal images linked too."""
    return joined_by(collection, near_duplicate_groups(thumbnails_of(collection.images)))


def joined_by(collection: Collection, sets: np.ndarray) -> np.ndarray:
    """As `scene_numbers`, with the images that share a number in `sets` linked too."""
    return _first_linked(len(sets), [scene_numbers(collection).tolist(), sets.tolist()])


def thumbnails_of(images: Images) -> np.ndarray:
    """uint8 [N, 3, 24, 24], from the cache."""
    from dfc.data.pixels.store import StoredPixels  # it imports torch, which splitting alone does not need

    return StoredPixels(images, THUMBNAIL)[np.arange(len(images))].numpy()


def with_scenes(collection: Collection, scenes: np.ndarray) -> Collection:
    """The collection with these scenes as its groups. If they add nothing to `scene_numbers`, it is given back."""
    names, moved = collection.images.names, np.flatnonzero(scenes != scene_numbers(collection))
    if not len(moved):
        return collection
    grown, sizes = np.isin(scenes, scenes[moved]), np.bincount(scenes)
    groups = texts([""] * len(names)) if collection.groups is None else collection.groups.copy()
    groups[grown] = [f"the scene of {name}" for name in names[scenes[grown]]]
    example = moved[sizes[scenes[moved]].argmin()]  # a large scene may be a chain, whose ends look unrelated
    log.info(
        f"Some images are related, such as {names[scenes[example]]} and {names[example]}. The {len(names):,} images "
        f"count as {np.count_nonzero(sizes):,} scenes, the largest of {sizes.max():,} images. A scene is a set of "
        "related images, which is never divided between learning and testing."
    )
    return replace(collection, groups=groups)


def group_near_duplicates(collection: Collection) -> Collection:
    """The scenes that the pixels show, which is all that can be found without a network."""
    return with_scenes(collection, near_duplicate_scenes(collection))


def _first_linked(count: int, columns: Iterable[Iterable[Hashable]]) -> np.ndarray:
    """Equal keys in any column link two positions. An empty key links nothing."""
    links = []
    for keys in columns:
        first: dict[Hashable, int] = {}
        links += [
            (position, first.setdefault(key, position)) for position, key in enumerate(keys) if key not in _NO_KEY
        ]
    ends = np.array(links, dtype=np.int64).reshape(-1, 2).T
    graph = coo_array((np.ones(len(links)), tuple(ends)), shape=(count, count))
    components = connected_components(graph, directed=False)[1]
    return np.unique(components, return_index=True)[1][components]
