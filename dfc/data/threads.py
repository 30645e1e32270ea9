"""Decoding in threads, which scales because Pillow releases the interpreter lock."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

CORES = min(8, os.cpu_count() or 1)


def map_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], *, chunk: int = 16, threads: int = CORES
) -> Iterator[Result]:
    """Like `Executor.map`, but reading only a little ahead, so that memory stays bounded on any number of items."""
    remaining = iter(items)
    pending: deque[Future[list[Result]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        while batch := list(islice(remaining, chunk)):
            pending.append(pool.submit(list, map(function, batch)))
            if len(pending) > threads:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
