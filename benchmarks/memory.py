"""Peak memory of the default detectors but the two layered ones, at Tissue's size, on the CPU."""

from collections.abc import Iterator

import torch

from benchmarks.measure import Line, peak_memory, seconds
from dfc.ood.features import Features, Head
from dfc.ood.suite import DEFAULT_NAMES, Suite


def memory() -> Iterator[Line]:
    head = Head(torch.randn(8, 2048) / 50, torch.zeros(8))

    def record(count: int) -> Features:
        features = torch.rand(count, 2048)
        return Features(features, features @ head.weight.T, torch.randn(count, 384), torch.arange(count) % 8, head)

    with peak_memory() as growth:
        train, val, tuning, queries = map(record, (165_000, 2000, 1000, 50_000))
        suite = Suite([name for name in DEFAULT_NAMES if not name.startswith("layered")])
        taken = seconds(lambda: suite.fit(train, val, tuning)) + seconds(lambda: suite.score(queries))
    peak, bank = max(growth), train.features.nbytes
    detail = f"{peak / 1e9:.2f} GB, inputs included, for a bank of {bank / 1e9:.2f} GB; {taken:.0f} s"
    yield Line("Peak memory at Tissue's size, over the bank", peak / bank, "≤ 3", detail)
