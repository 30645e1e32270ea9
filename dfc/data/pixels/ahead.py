"""Having the next batch of pixels ready before the network asks for it."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from dfc.data.pixels.store import Pixels, StoredPixels
from dfc.data.pixels.threads import CORES, map_in_threads

_FEWEST_BATCHES = 8  # to repay starting the processes


def read_ahead(pixels: Pixels, batches: Sequence[np.ndarray], device: torch.device) -> Iterable[Tensor]:
    """In order. One thread keeps up with a CPU's network, but a GPU's outruns all that one interpreter can decode."""
    is_decoding = not isinstance(pixels, StoredPixels) and len(batches) >= _FEWEST_BATCHES
    # Without fork, each process would run the user's script again.
    if device.type == "cuda" and is_decoding and sys.platform == "linux":
        return in_processes(pixels, batches)
    return map_in_threads(pixels.__getitem__, batches, chunk=1, threads=1)


def in_processes(pixels: Any, batches: Sequence[np.ndarray]) -> Iterable[Tensor]:
    """In pinned memory if there is a GPU. Its own generator leaves the caller's random numbers alone."""
    return DataLoader(
        pixels,
        batch_size=None,
        sampler=batches,
        num_workers=CORES,
        pin_memory=torch.cuda.is_available(),
        multiprocessing_context="fork",
        generator=torch.Generator(),
    )
