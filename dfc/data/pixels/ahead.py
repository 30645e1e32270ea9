"""Having the next batch of pixels ready before the network asks for it."""

import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from dfc.data.batch import Batch
from dfc.data.pixels.store import Pixels, StoredPixels
from dfc.data.pixels.threads import CORES, map_in_threads

SHARED_MEMORY = Path("/dev/shm")

_FEWEST_BATCHES = 8  # to repay starting the processes
_SPARE_BATCHES = 16  # room for the other workers, which may be asking at the same moment
_workers: ContextVar[int] = ContextVar("workers", default=CORES)


@contextmanager
def decoding_workers(count: int | None) -> Iterator[None]:
    """Within the block, `read_ahead` starts that many processes, or none for 0. None leaves the default."""
    earlier = _workers.set(CORES if count is None else count)
    try:
        yield
    finally:
        _workers.reset(earlier)


def read_ahead(pixels: Pixels, batches: Sequence[np.ndarray], device: torch.device) -> Iterable[Tensor]:
    """In order. One thread keeps up with a CPU's network, but a GPU's outruns all that one interpreter can decode."""
    is_decoding = not isinstance(pixels, StoredPixels) and len(batches) >= _FEWEST_BATCHES
    # Without fork, each process would run the user's script again.
    if device.type == "cuda" and is_decoding and _workers.get() and sys.platform == "linux":
        return in_processes(pixels, batches)
    return map_in_threads(pixels.__getitem__, batches, chunk=1, threads=1)


def in_processes(pixels: Any, batches: Sequence[np.ndarray]) -> Iterable[Tensor]:
    """In pinned memory if there is a GPU. Its own generator leaves the caller's random numbers alone."""
    return DataLoader(
        pixels,
        batch_size=None,
        sampler=batches,
        num_workers=_workers.get(),
        collate_fn=for_sending,
        pin_memory=torch.cuda.is_available(),
        multiprocessing_context="fork",
        generator=torch.Generator(),
    )


def for_sending(batch: Any) -> Any:
    """A loader's `collate_fn` for a whole Batch or tensor, with which it arrives however small shared memory is.

    Left to itself, a worker moves tensors there in a background thread. When that fails, as in a container's 64 MB,
    the batch is dropped and the main process waits for it for ever.
    """
    if torch.utils.data.get_worker_info() is None:
        return batch
    return batch.map(_shared_or_piped) if isinstance(batch, Batch) else _shared_or_piped(batch)


def _shared_or_piped(tensor: Tensor) -> Any:
    # Asked first, since older versions of torch find a lack of room only by a bus error.
    if not SHARED_MEMORY.is_dir() or shutil.disk_usage(SHARED_MEMORY).free > _SPARE_BATCHES * tensor.nbytes + (1 << 20):
        with suppress(RuntimeError):
            return tensor.share_memory_()
    return _Piped(tensor.numpy())


class _Piped:
    """Goes through the worker's pipe by value, and comes out as a tensor."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.as_tensor, (self.values,)
