"""Flags blank frames."""

import numpy as np

from dfc.data.images import FeatureRows
from dfc.data.manifest import BLANK, Manifest
from dfc.data.pixels.blank import BLANK_LEVELS, is_blank
from dfc.data.pixels.threads import map_in_threads
from dfc.data.splits.scenes import thumbnails_of


def flag_blanks(manifest: Manifest) -> Manifest:
    """Only an image whose cached thumbnail is blank can be, so no other is opened."""
    images = manifest.collection.images
    if isinstance(images, FeatureRows):
        return manifest
    spans = np.ptp(thumbnails_of(images), axis=(2, 3)).max(axis=1)
    return flag_blanks_among(manifest, np.flatnonzero(spans <= BLANK_LEVELS))


def flag_blanks_among(manifest: Manifest, rows: np.ndarray) -> Manifest:
    """Each of these images is opened at its own resolution."""
    images = manifest.collection.images
    are_blank = list(map_in_threads(lambda row: is_blank(images.open(row)), rows))
    return manifest.flagging(rows[np.array(are_blank, dtype=bool)], BLANK)
