"""Which images form each batch. The global batches are the same on any number of devices."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from torch.utils.data import DistributedSampler, SequentialSampler

from dfc.errors import DfcError
from dfc.features import ranks


class GlobalBatches(DistributedSampler):
    """Yields this rank's slice of each global batch. Being a DistributedSampler stops Lightning adding its own."""

    def __init__(self, indices: np.ndarray, batch_size: int) -> None:
        super().__init__(indices, num_replicas=ranks.world_size(), rank=ranks.rank())  # type: ignore[arg-type]
        self.indices, self.batch_size = indices, batch_size

    def __len__(self) -> int:
        return math.ceil(len(self.indices) / self.batch_size)

    def order(self) -> np.ndarray:
        return self.indices

    def __iter__(self) -> Iterator[np.ndarray]:
        order = self.order()
        for step in range(len(self)):
            batch = order[step * self.batch_size : (step + 1) * self.batch_size]
            # Collectives need equal shapes, so a batch that does not divide repeats its first images.
            padded = np.resize(batch, math.ceil(len(batch) / self.num_replicas) * self.num_replicas)
            yield padded[self.rank :: self.num_replicas]


class ShuffledBatches(GlobalBatches):
    """An epoch is every image once. The last, partial batch is kept unless BatchNorm could not train on it."""

    def __init__(self, indices: np.ndarray, batch_size: int, seed: int) -> None:
        super().__init__(indices, batch_size)
        self.seed = seed
        if min(batch_size, len(indices)) < 2 * self.num_replicas:
            raise DfcError(
                f"The global batch of {min(batch_size, len(indices))} gives fewer than two images to each of "
                f"{self.num_replicas} device(s). Raise --data.batch_size or use fewer devices."
            )

    def __len__(self) -> int:
        whole, rest = divmod(len(self.indices), self.batch_size)
        return whole + (rest >= 2 * self.num_replicas)

    def order(self) -> np.ndarray:
        return np.random.RandomState([self.seed, self.epoch]).permutation(self.indices)


class RepeatedBatches(GlobalBatches, SequentialSampler):  # type: ignore[misc]
    """The first epoch's batches in every epoch, for `overfit_batches`. Lightning replaces a sampler of another kind."""

    def __init__(self, batches: GlobalBatches) -> None:
        super().__init__(batches.order()[: len(batches) * batches.batch_size], batches.batch_size)


class DomainBatches(ShuffledBatches):
    """DomainBed's batches: `per_domain` images from each source, drawn with replacement."""

    def __init__(self, domains: Sequence[np.ndarray], per_domain: int, steps: int, seed: int) -> None:
        super().__init__(np.concatenate(domains), per_domain * len(domains), seed)
        self.domains, self.per_domain, self.steps = domains, per_domain, steps

    def __len__(self) -> int:
        return self.steps

    def order(self) -> np.ndarray:
        random = np.random.RandomState([self.seed, self.epoch])
        return np.hstack([random.choice(rows, (self.steps, self.per_domain)) for rows in self.domains]).ravel()
