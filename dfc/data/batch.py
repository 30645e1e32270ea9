"""What every DataModule yields."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor


@dataclass
class Batch:
    """It unpacks as `images, labels = batch`, as plain Lightning modules expect."""

    # uint8 [B, 3, S, S] from the loader; floats in [0, 1] after the transfer to the device.
    # With two views, the second B images repeat the first, and so do the fields below.
    images: Tensor
    labels: Tensor  # [B]
    domains: Tensor  # [B] position among the source domains
    indices: Tensor  # [B] position in the dataset, or -1 if that is not known
    aspects: Tensor  # [B] the original's width over its height, which random crops need

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.images, self.labels))

    def __getitem__(self, position: int | slice) -> Tensor | tuple[Tensor, ...]:
        return (self.images, self.labels)[position]

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """With `function` applied to every field."""
        return replace(self, **{name: function(value) for name, value in vars(self).items()})

    def pin_memory(self) -> Self:
        """Called by the DataLoader."""
        return self.map(Tensor.pin_memory)
