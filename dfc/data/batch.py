"""What every DataModule yields."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor


@dataclass
class Batch:
    """The images of one step, with what is known of them.

    With an augmentation that gives two views, the second half of the batch repeats the first in every field.

    Attributes:
        images: [B, 3, S, S]. They are uint8 in the loader, and floats from 0 to 1 once they are on the device.
        labels: [B] class numbers.
        domains: [B] positions among the source domains.
        indices: [B] positions in the dataset, or -1 where that is not known.
        aspects: [B] each original's width over its height, which random crops need.

    Example:
        images, labels = batch  # it unpacks as plain Lightning modules expect
    """

    images: Tensor
    labels: Tensor
    domains: Tensor
    indices: Tensor
    aspects: Tensor

    def __iter__(self) -> Iterator[Tensor]:
        """The images, and then the labels."""
        return iter((self.images, self.labels))

    def __getitem__(self, position: int | slice) -> Tensor | tuple[Tensor, ...]:
        """Index it as the pair of images and labels."""
        return (self.images, self.labels)[position]

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """A copy with `function` applied to every field."""
        return replace(self, **{name: function(value) for name, value in vars(self).items()})

    def pin_memory(self) -> Self:
        """Called by the DataLoader."""
        return self.map(Tensor.pin_memory)
