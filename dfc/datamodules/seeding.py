"""Seeding a block of a user's code, and leaving the process as it was."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch import seed_everything
from lightning.pytorch.utilities.seed import isolate_rng

_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Inside, all is as after `seed_everything`."""
    before = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    try:
        with isolate_rng(include_cuda=False):
            seed_everything(seed, workers=True, verbose=False)
            yield
    finally:
        for name in _VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(before)
