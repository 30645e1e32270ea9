"""The one record that every detector reads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from dfc.errors import DfcError

Spaces = dict[str, Tensor]  # each [N, width]

FROZEN_SPACES = ("domain", "layers")  # the frozen network's output, and what it holds at several depths
_FIELD_OF_SPACE = {"features": "features", "logits": "logits", "domain": "domain_features"}


class Head(NamedTuple):
    """The linear layer that turns the features into logits."""

    weight: Tensor  # [C, D]
    bias: Tensor  # [C]

    @classmethod
    def of(cls, layer: nn.Linear | None) -> "Head | None":
        """A layer's parameters in float32, apart from the graph."""
        if layer is None:
            return None
        weight = layer.weight.detach().float()
        return cls(weight, weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach().float())


@dataclass(frozen=True, eq=False)
class Features:
    """Some images as networks see them: a row for each image in each named space.

    The spaces are `features`, `logits`, `domain` and the keys of `variants`. NumPy arrays become tensors.

    Attributes:
        features: [N, D] the classifier's penultimate layer.
        logits: [N, C] the classifier's outputs.
        domain_features: [N, E] the frozen network's output, which is the space `domain`.
        labels: [N] class numbers. Detectors may rely on them in `fit` only.
        head: The weight and the bias of the layer that makes the logits.
        variants: Any further spaces, by name.
        samples: [N] each image's name.

    Example:
        train = Features(embeddings, labels=labels)
        first = train[:10].space("features")
    """

    features: Tensor
    logits: Tensor | None = None
    domain_features: Tensor | None = None
    labels: Tensor | None = None
    head: Head | None = None
    variants: dict[str, Tensor] = field(default_factory=dict)
    samples: np.ndarray | None = None

    def __post_init__(self) -> None:
        converted = {name: as_tensor(getattr(self, name)) for name in (*_FIELD_OF_SPACE.values(), "labels")}
        converted["variants"] = {name: as_tensor(value) for name, value in self.variants.items()}
        converted["head"] = None if self.head is None else Head(*map(as_tensor, self.head))
        converted["samples"] = None if self.samples is None else np.asarray(self.samples, dtype=object)
        for name, value in converted.items():
            object.__setattr__(self, name, value)

    @classmethod
    def of(cls, spaces: Mapping[str, Tensor], **others: Any) -> Self:
        """From named spaces. With no classifier, the frozen network's features stand in for its own."""
        features = spaces["features"] if "features" in spaces else spaces["domain"]
        variants = {name: value for name, value in spaces.items() if name not in _FIELD_OF_SPACE}
        return cls(features, spaces.get("logits"), spaces.get("domain"), variants=variants, **others)

    @property
    def spaces(self) -> Spaces:
        """Every space that is present, by name."""
        standard = {name: getattr(self, attribute) for name, attribute in _FIELD_OF_SPACE.items()}
        return {name: value for name, value in standard.items() if value is not None} | self.variants

    @property
    def offers(self) -> set[str]:
        """What a detector may name in `reads`: the spaces, and `head` if there is one."""
        return {*self.spaces, *(["head"] if self.head else [])}

    def space(self, name: str) -> Tensor:
        """[N, width]."""
        if name not in self.spaces:
            raise DfcError(f"A detector reads the space {name!r}, but there are only {list(self.spaces)}.")
        return self.spaces[name]

    def __len__(self) -> int:
        return self.features.shape[0]

    def __getitem__(self, rows: slice | Tensor | np.ndarray) -> Self:
        on_host = rows.cpu().numpy() if isinstance(rows, Tensor) else rows
        samples = None if self.samples is None else self.samples[on_host]
        return replace(self._map(lambda tensor: tensor[rows]), samples=samples)

    def to(self, device: object) -> Self:
        """The same on another device."""

        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device)  # type: ignore[call-overload]

        return replace(self._map(move), head=self.head and Head(*map(move, self.head)))

    def reading(self, space: str) -> Self:
        """The record with a named space in the place of the features. The head applies to any that it fits."""
        features = self.space(space)
        if space in FROZEN_SPACES or self.head is None or self.head.weight.shape[1] != features.shape[1]:
            return replace(self, features=features, logits=None, head=None)
        return replace(self, features=features, logits=features @ self.head.weight.T + self.head.bias)

    def finite_rows(self) -> Tensor:
        """[N] whether an image is free of NaN and infinity in every space."""
        return torch.stack([values.sum(dim=1).isfinite() for values in self.spaces.values()]).all(dim=0)

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        tensors: dict = {name: function(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **tensors, variants={name: function(value) for name, value in self.variants.items()})


def as_tensor(values: Any) -> Any:
    """An array, a list or a table of numbers as a tensor. Tensors and None pass as they are."""
    if values is None or isinstance(values, Tensor):
        return values
    try:
        array = np.asarray(values)
        return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))
    except (TypeError, ValueError) as error:
        raise DfcError(
            f"Features take arrays of numbers, with rows of one length, and this {type(values).__name__} is not one. "
            "Give class names as numbers: numpy.unique(names, return_inverse=True)[1]."
        ) from error


def required(value: Tensor | None, what: str) -> Tensor:
    """`value`, which a detector cannot do without."""
    if value is None:
        raise DfcError(f"A detector needs {what}, which these features do not have.")
    return value


def head_of(record: Features) -> Head:
    """The record's head, which a detector cannot do without."""
    if record.head is None:
        raise DfcError("A detector needs a linear head, which this classifier does not have.")
    return record.head
