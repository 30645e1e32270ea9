"""Timing two things against each other."""

import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil
import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Line(NamedTuple):
    what: str
    ratio: float
    target: str
    detail: str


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


def in_turns(
    *works: Callable[[], object], rounds: int = 3, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Median seconds. Taking turns spreads any drift in the machine's speed over all of them."""
    times = [[seconds(work, clock) for work in works] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]
