"""Flags images that are foreign to the others."""

import numpy as np

from dfc.data.manifest import FOREIGN, JUNK, Manifest
from dfc.ood.remoteness import Foreign


def flag_foreign(manifest: Manifest, rows: np.ndarray, found: Foreign) -> Manifest:
    """From what was `found` of those rows."""
    return manifest.flagging(rows[found.is_junk.numpy()], JUNK).flagging(rows[found.is_foreign.numpy()], FOREIGN)
