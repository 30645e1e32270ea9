"""What evaluation and the guard ask of a classifier, and the two simplest networks that give it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from dfc.errors import DfcError
from dfc.networks.backbone import Backbone


class Encoding(NamedTuple):
    features: Tensor  # [B, D] what the head reads
    logits: Tensor | None = None  # [B, C]
    variants: dict[str, Tensor] | None = None  # other features that detectors may read, as `knn@name`


class Classifier(nn.Module):
    """Maps RGB floats in [0, 1] to an Encoding."""

    variant_names: tuple[str, ...] = ()

    def linear_head(self) -> nn.Linear | None:
        return None

    def forward(self, images: Tensor) -> Encoding:
        raise NotImplementedError


class BackboneClassifier(Classifier):
    """One of this package's networks, which can be built again from `options` and the backbone's name and size."""

    def __init__(self, backbone: Backbone, **options: Any) -> None:
        super().__init__()
        self.backbone = backbone
        self.options = options


class LinearClassifier(BackboneClassifier):
    def __init__(self, backbone: Backbone, classes: int) -> None:
        super().__init__(backbone, classes=classes)
        self.head = nn.Linear(backbone.width, classes)

    def linear_head(self) -> nn.Linear:
        return self.head

    def forward(self, images: Tensor) -> Encoding:
        features = self.backbone(images)
        return Encoding(features, self.head(features))


class ContrastiveEncoder(BackboneClassifier):
    """Detectors read the encoder's output; only the loss and validation see the projection (as in SSD)."""

    def __init__(self, backbone: Backbone, projection_width: int) -> None:
        super().__init__(backbone, projection_width=projection_width)
        width = backbone.width
        self.projection = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, projection_width))

    def project(self, images: Tensor) -> Tensor:
        return functional.normalize(self.projection(self.backbone(images)).float())

    def forward(self, images: Tensor) -> Encoding:
        return Encoding(self.backbone(images))


class ForeignClassifier(Classifier):
    """Any module that maps images to logits. Its features are the input of its last nn.Linear."""

    mean: Tensor
    std: Tensor

    def __init__(self, module: nn.Module, mean: Sequence[float] = (0, 0, 0), std: Sequence[float] = (1, 1, 1)) -> None:
        super().__init__()
        self.module = module
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(1, -1, 1, 1))
        if not any(isinstance(layer, nn.Linear) for layer in module.modules()):
            raise DfcError(f"{type(module).__name__} has no nn.Linear layer whose input could serve as its features.")

    def linear_head(self) -> nn.Linear:
        return [layer for layer in self.module.modules() if isinstance(layer, nn.Linear)][-1]

    def forward(self, images: Tensor) -> Encoding:
        inputs: list[Tensor] = []
        with self.linear_head().register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
            logits = self.module((images - self.mean) / self.std)
        if not isinstance(logits, Tensor) or not inputs or inputs[-1].ndim != 2:
            raise DfcError(f"{type(self.module).__name__} must return logits, and make them with its last nn.Linear.")
        return Encoding(inputs[-1], logits)


def as_classifier(module: nn.Module) -> Classifier:
    """The module itself, its `network`, or an adapter around it."""
    network = getattr(module, "network", module)
    return network if isinstance(network, Classifier) else ForeignClassifier(module)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode, and afterwards each layer's own mode again, since `train()` would thaw frozen layers."""
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode
