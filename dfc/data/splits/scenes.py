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

__all__ = ["THUMBNAIL", "group_near_duplicates", "near_duplicate_groups", "scene_numbers", "thumbnails_of"]

log = logging.getLogger(__name__)

_NO_KEY = ("", None)


def scene_numbers(collection: Collection) -> np.ndarray:
    """For each image, the position of the first image of those linked to it by equal content or a shared group."""
    columns = [keys for keys in (collection.images.digests, collection.groups) if keys is not None]
    return _first_linked(len(collection.images), columns)


def group_near_duplicates(collection: Collection) -> Collection:
    """The collection with each burst of almost equal images in one group, joined with any groups that it touches.

    Where that links no images beyond `scene_numbers`, the result is `collection` itself.
    """
    count, names = len(collection.images), collection.images.names
    if count < 2:
        return collection
    bursts = near_duplicate_groups(thumbnails_of(collection.images))
    before = scene_numbers(collection)
    after = _first_linked(count, [before.tolist(), bursts.tolist()])
    moved = np.flatnonzero(after != before)
    if not len(moved):
        return collection
    grown = np.isin(after, after[moved])
    groups = texts([""] * count) if collection.groups is None else collection.groups.copy()
    groups[grown] = [f"near-duplicates of {name}" for name in names[after[grown]]]

    burst_sizes = np.bincount(bursts)
    example = np.flatnonzero(before[bursts] != before)[0]
    log.info(
        f"{burst_sizes[burst_sizes > 1].sum():,} images are near-duplicates, such as {names[bursts[example]]} and "
        f"{names[example]}. Each set stays in one part: the {count:,} images count as {len(set(after)):,} scenes, "
        f"the largest of {np.bincount(after).max():,}."
    )
    return replace(collection, groups=groups)


def thumbnails_of(images: Images) -> np.ndarray:
    """The input of `near_duplicate_groups`, decoded once into the cache."""
    from dfc.data.pixels.store import StoredPixels  # it imports torch, which splitting alone does not need

    return StoredPixels(images, THUMBNAIL)[np.arange(len(images))].numpy()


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
