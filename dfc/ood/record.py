"""The one record that every detector reads."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from torch import Tensor, nn

from dfc.errors import DfcError


class Head(NamedTuple):
    weight: Tensor  # [C, D]
    bias: Tensor  # [C]

    @classmethod
    def of(cls, layer: nn.Linear | None) -> "Head | None":
        if layer is None:
            return None
        weight = layer.weight.detach()
        return cls(weight, weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach())


@dataclass(frozen=True, eq=False)
class Features:
    features: Tensor  # [N, D] the classifier's penultimate layer
    logits: Tensor | None = None  # [N, C]
    domain_features: Tensor | None = None  # [N, E] the frozen network's
    labels: Tensor | None = None  # [N]; detectors may rely on it in `fit` only
    head: Head | None = None
    variants: dict[str, Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.features.shape[0]

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return self._map(lambda tensor: tensor[rows])

    def to(self, device: object) -> Self:
        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device)  # type: ignore[call-overload]

        return replace(self._map(move), head=self.head and Head(*map(move, self.head)))

    def reading(self, space: str) -> Self:
        """The record with `domain`, or one of the variants, in the place of the features."""
        if space == "domain":
            return replace(self, features=required(self.domain_features, "domain features"), logits=None, head=None)
        features = required(self.variants.get(space), f"the features {space!r}")
        return replace(self, features=features, logits=self.head and features @ self.head.weight.T + self.head.bias)

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        tensors: dict = {name: function(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **tensors, variants={name: function(value) for name, value in self.variants.items()})


def required(value: Tensor | None, what: str) -> Tensor:
    if value is None:
        raise DfcError(f"A detector needs {what}, which this classifier does not give.")
    return value


def head_of(record: Features) -> Head:
    if record.head is None:
        raise DfcError("A detector needs a linear head, which this classifier does not have.")
    return record.head
