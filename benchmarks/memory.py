"""Peak memory of every default detector at Tissue's size, on the CPU."""

import threading
from collections.abc import Iterator

import psutil
import torch

from benchmarks.measure import Line, seconds
from dfc.ood.record import Features, Head
from dfc.ood.suite import Suite


def memory() -> Iterator[Line]:
    import faiss  # noqa: F401 - the library's own size is not the evaluation's

    process, done = psutil.Process(), threading.Event()
    readings = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.01):
            readings.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    head = Head(torch.randn(8, 2048) / 50, torch.zeros(8))

    def record(count: int) -> Features:
        features = torch.rand(count, 2048)
        return Features(features, features @ head.weight.T, torch.randn(count, 384), torch.arange(count) % 8, head)

    train, val, tuning, queries = map(record, (165_000, 2000, 1000, 50_000))
    suite = Suite()
    taken = seconds(lambda: suite.fit(train, val, tuning)) + seconds(lambda: suite.score(queries))
    done.set()
    peak, bank = max(readings) - readings[0], train.features.nbytes
    detail = f"{peak / 1e9:.2f} GB, inputs included, for a bank of {bank / 1e9:.2f} GB; {taken:.0f} s"
    yield Line("Peak memory at Tissue's size, over the bank", peak / bank, "≤ 3", detail)
