"""What evaluation and the guard ask of a classifier, and the two simplest networks that give it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from dfc.errors import DfcError
from dfc.networks.backbone import Backbone
from dfc.networks.foreign_head import FoundHead, find_head, last_registered
from dfc.networks.foreign_input import Feed, find_feed
from dfc.networks.modes import evaluating as evaluating
from dfc.networks.modes import trying_out


class Encoding(NamedTuple):
    """What a classifier returns for a batch. An encoder names its parts as spaces."""

    features: Tensor  # [B, D] what the head reads
    logits: Tensor | None = None  # [B, C]
    variants: dict[str, Tensor] | None = None  # other features that detectors may read, as `knn@name`


class Classifier(nn.Module):
    """Maps RGB floats in [0, 1] to an Encoding."""

    variant_names: tuple[str, ...] = ()

    def probe(self, image_size: int) -> None:
        """Called once before use, for a classifier that has to find out its own structure."""

    def linear_head(self) -> nn.Linear | None:
        """The layer that maps the features to the logits, if there are any."""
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
    """A backbone and a linear head."""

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
    """Any module that maps images to logits. Its features are the input of the nn.Linear that makes them."""

    mean: Tensor
    std: Tensor
    is_as_in_version_1 = False  # set for a guard that was stored then, whose detectors were fitted on that head

    def __init__(self, module: nn.Module, mean: Sequence[float] = (0, 0, 0), std: Sequence[float] = (1, 1, 1)) -> None:
        super().__init__()
        self.module = module
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(1, -1, 1, 1))
        if not {self.mean.numel(), self.std.numel()} <= {1, 3} or not (self.std > 0).all():
            raise DfcError(f"mean and std need one value or three, and std must be positive, not {mean} and {std}.")
        if not any(isinstance(layer, nn.Linear) for layer in module.modules()):
            raise DfcError(f"{type(module).__name__} has no nn.Linear layer whose input could serve as its features.")
        self._found: tuple[Feed, FoundHead] | None = None

    def probe(self, image_size: int) -> None:
        """Find out, from a few passes, what input the module takes and which layer is its head."""
        self._found = self._found or self._probe(image_size, image_size)

    def linear_head(self) -> nn.Linear:
        """A float32 layer from the features to the logits. Before `probe` it is only a guess."""
        if self._found is None:
            return [layer for layer in self.module.modules() if isinstance(layer, nn.Linear)][-1]
        return self._found[1].as_linear(self.module)

    def forward(self, images: Tensor) -> Encoding:
        feed, head = self._found or self._probe(*images.shape[2:])
        return Encoding(*head.read(self.module, feed.prepare(images, self.mean, self.std)))

    def _probe(self, height: int, width: int) -> tuple[Feed, FoundHead]:
        device = next(self.module.parameters()).device
        # Noise on four tints, from a generator that is no one else's.
        generator = torch.Generator().manual_seed(0)
        noise, tints = (torch.rand(4, 3, *size, generator=generator) for size in [(height, width), (1, 1)])
        images = ((noise + 3 * tints) / 4).to(device)
        with trying_out(self.module, device):
            feed = find_feed(self.module, images, self.mean, self.std)
            inputs = feed.prepare(images, self.mean, self.std)
            head = last_registered(self.module) if self.is_as_in_version_1 else find_head(self.module, inputs)
        self._found = feed, head
        return self._found


def as_classifier(module: nn.Module) -> Classifier:
    """The module itself, its `network`, or an adapter around it."""
    network = getattr(module, "network", module)
    return network if isinstance(network, Classifier) else ForeignClassifier(module)
