"""Decoding in threads, which scales as far as Pillow releases the interpreter lock."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from PIL import Image

Item = TypeVar("Item")
Result = TypeVar("Result")

# A SLURM job may use only some of its node's cores, which Linux alone tells.
CORES = min(8, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
_LOCKED_SECONDS = 3e-4  # about how long one image holds the lock, whatever its size
_TIMED_ITEMS = 2  # the first also pays for Pillow's imports
_AHEAD_BYTES = 1 << 27  # of images in memory that wait for a thread or are in one


def map_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], *, chunk: int = 16, threads: int | None = None
) -> Iterator[Result]:
    """Like `Executor.map`, but reading only a little ahead, so that memory stays bounded on any items.

    By default the first items' time sets the number of threads: on small tiles, eight are slower than one.
    """
    remaining = iter(items)
    if threads is None:
        seconds = []
        for item in islice(remaining, _TIMED_ITEMS):
            start = time.perf_counter()
            result = function(item)
            seconds.append(time.perf_counter() - start)
            yield result
        threads = max(1, min(CORES, int(min(seconds, default=0) / _LOCKED_SECONDS)))
    pending: deque[tuple[Future[list[Result]], int]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for batch, size in _chunks(remaining, chunk, _AHEAD_BYTES // (2 * threads)):
            pending.append((pool.submit(list, map(function, batch)), size))
            while len(pending) > threads or sum(held for _, held in pending) > _AHEAD_BYTES:
                yield from pending.popleft()[0].result()
        for future, _ in pending:
            yield from future.result()


def _chunks(items: Iterator[Item], most_items: int, enough_bytes: int) -> Iterator[tuple[list[Item], int]]:
    """Each with the bytes that it holds."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += _bytes_held(item)
        if len(batch) == most_items or size >= enough_bytes:
            yield batch, size
            batch, size = [], 0
    if batch:
        yield batch, size


def _bytes_held(item: object) -> int:
    if isinstance(item, Image.Image):
        return 4 * item.width * item.height
    return len(item) if isinstance(item, bytes) else getattr(item, "nbytes", 0)
