"""Flags images that look like another class than their label."""

import logging

import numpy as np
from torch import Tensor

from dfc.data.manifest import DOUBTFUL, NO_FLAG, Manifest
from dfc.ood.suspects import DOUBTFUL_MARGIN

log = logging.getLogger(__name__)

_MOST_NAMED = 3


def flag_doubtful(manifest: Manifest, rows: np.ndarray, margins: Tensor, likelier: np.ndarray) -> Manifest:
    """By how much the class `likelier` beats the label of each of those rows. The worst are named."""
    order = margins.argsort(descending=True, stable=True).numpy()
    order = order[(margins.numpy()[order] > DOUBTFUL_MARGIN) & (manifest.flags[rows[order]] == NO_FLAG)]
    if len(order):
        names, labels = manifest.collection.images.names[rows], manifest.collection.labels[rows]
        lines = [f"{names[one]} looks like {likelier[one]}, not {labels[one]}" for one in order[:_MOST_NAMED]]
        finding = f"{len(order):,} label(s) are doubtful. `dfc data audit` makes a fuller check. The worst are:"
        log.warning("\n  ".join([finding, *lines]))
    return manifest.flagging(rows[order], DOUBTFUL)
