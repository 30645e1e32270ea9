"""Decoding in threads, which scales as far as Pillow releases the interpreter lock."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# A SLURM job may use only some of its node's cores, which Linux alone tells.
CORES = min(8, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
_LOCKED_SECONDS = 3e-4  # about how long one image holds the lock, whatever its size
_TIMED_ITEMS = 2  # the first also pays for Pillow's imports


def map_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], *, chunk: int = 16, threads: int | None = None
) -> Iterator[Result]:
    """Like `Executor.map`, but reading only a little ahead, so that memory stays bounded on any number of items.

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
    pending: deque[Future[list[Result]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        while batch := list(islice(remaining, chunk)):
            pending.append(pool.submit(list, map(function, batch)))
            if len(pending) > threads:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
