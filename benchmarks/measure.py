"""Timing two things against each other."""

import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil
import torch
from threadpoolctl import threadpool_limits

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Line(NamedTuple):
    what: str
    ratio: float
    target: str
    detail: str

    def __str__(self) -> str:
        return f"| {self.what} | {self.ratio:.2f}× | {self.target} | {self.detail} |"


def seconds(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    def now() -> float:
        if DEVICE.type == "cuda":  # work that is still queued belongs to whoever queued it
            torch.cuda.synchronize()
        return clock()

    start = now()
    work()
    return now() - start


@contextmanager
def peak_memory() -> Iterator[list[int]]:
    """Readings, in bytes, of how far the process has grown since the block began."""
    process, done = psutil.Process(), threading.Event()
    start, readings = process.memory_info().rss, [0]

    def watch() -> None:
        while not done.wait(0.01):
            readings.append(process.memory_info().rss - start)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield readings
    finally:
        done.set()


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Of torch, and of the BLAS libraries."""
    earlier = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with threadpool_limits(count, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(earlier)


def in_turns(
    *works: Callable[[], object], rounds: int = 3, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Median seconds. Taking turns spreads any drift in the machine's speed over all of them."""
    times = [[seconds(work, clock) for work in works] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]
