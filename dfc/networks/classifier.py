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
from dfc.networks.modes import trying_out

_RESERVED_SPACES = {"features", "logits", "head", "domain", "layers"}


class Encoding(NamedTuple):
    """What a network returns for a batch.

    Attributes:
        features: [B, D], the input of the head, which detectors read too.
        logits: [B, C]. Without them, detectors that need logits are listed as not applicable.
        variants: Other features by name, each [B, width]. A detector reads them as in `knn@name`.

    Example:
        return Encoding(features, self.head(features), {"projection": self.projection(features)})
    """

    features: Tensor
    logits: Tensor | None = None
    variants: dict[str, Tensor] | None = None


class Classifier(nn.Module):
    """Maps RGB floats in [0, 1] to an Encoding."""

    variant_names: tuple[str, ...] = ()

    def probe(self, image_size: int) -> None:
        """Called once before use, for a classifier that has to find out its own structure."""

    def linear_head(self) -> nn.Linear | None:
        """The layer that maps the features to the logits, if there are any."""
        return None

    def offers(self) -> set[str]:
        """The names of its spaces, and `head` if detectors may use `linear_head`. Call `probe` first."""
        return {"features", *self.variant_names, *(["logits", "head"] if self.linear_head() else [])}

    def forward(self, images: Tensor) -> Encoding:
        """Encode a batch of [N, 3, height, width] RGB floats in [0, 1]."""
        raise NotImplementedError


class BackboneClassifier(Classifier):
    """The base of a method's network. Its `forward` maps RGB floats in [0, 1] to an `Encoding`.

    Args:
        backbone: The one that `build_network` was given.
        **options: The other arguments of one of dfc's own networks, by which a guard builds it again.

    Example:
        class Wide(BackboneClassifier):
            def __init__(self, backbone, classes):
                super().__init__(backbone)
                self.head = nn.Linear(backbone.width, classes)

            def forward(self, images):
                features = self.backbone(images).relu()
                return Encoding(features, self.head(features))
    """

    is_custom = False  # a user's code built it, and may have changed anything in it

    def __init__(self, backbone: Backbone, **options: Any) -> None:
        super().__init__()
        self.backbone = backbone
        self.options = options
        self._found_offers: set[str] | None = None

    def linear_head(self) -> nn.Linear | None:
        """The layer named `head`, if it is linear. Detectors use it only if it makes the logits from the features."""
        head = getattr(self, "head", None)
        return head if isinstance(head, nn.Linear) else None

    def offers(self) -> set[str]:
        """The names of the spaces that `probe` found, or else those that the class declares."""
        return self._found_offers or super().offers()

    def probe(self, image_size: int) -> None:
        """A user's network shows what it offers in a pass, so that it need declare nothing."""
        if not self.is_custom:
            return
        images = _probe_images(image_size, image_size, self.backbone.mean.device)
        with trying_out(self, images.device):
            encoding = _checked(self(images), len(images), type(self).__name__)
            found = {"features", *(encoding.variants or {})}
            if encoding.logits is not None:
                found |= {"logits", "head"} if _makes_logits(self.linear_head(), encoding) else {"logits"}
        self._found_offers = found


class LinearClassifier(BackboneClassifier):
    """A backbone and a linear head."""

    def __init__(self, backbone: Backbone, classes: int) -> None:
        super().__init__(backbone, classes=classes)
        self.head = nn.Linear(backbone.width, classes)

    def forward(self, images: Tensor) -> Encoding:
        """Return the backbone's features and their logits."""
        features = self.backbone(images)
        return Encoding(features, self.head(features))


class ContrastiveEncoder(BackboneClassifier):
    """Detectors read the encoder's output; only the loss and validation see the projection (as in SSD)."""

    def __init__(self, backbone: Backbone, projection_width: int) -> None:
        super().__init__(backbone, projection_width=projection_width)
        width = backbone.width
        self.projection = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, projection_width))

    def project(self, images: Tensor) -> Tensor:
        """Return the unit-length projections that the loss contrasts."""
        return functional.normalize(self.projection(self.backbone(images)).float())

    def forward(self, images: Tensor) -> Encoding:
        """Return the backbone's features, and no logits."""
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
        """Call the module, and return the input and the output of its head."""
        feed, head = self._found or self._probe(*images.shape[2:])
        return Encoding(*head.read(self.module, feed.prepare(images, self.mean, self.std)))

    def _probe(self, height: int, width: int) -> tuple[Feed, FoundHead]:
        device = next(self.module.parameters()).device
        images = _probe_images(height, width, device)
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


def _probe_images(height: int, width: int, device: torch.device) -> Tensor:
    """Noise on four tints, from a generator that is no one else's."""
    generator = torch.Generator().manual_seed(0)
    noise, tints = (torch.rand(4, 3, *size, generator=generator) for size in [(height, width), (1, 1)])
    return ((noise + 3 * tints) / 4).to(device)


def _checked(encoding: object, rows: int, network: str) -> Encoding:
    if not isinstance(encoding, Encoding):
        raise DfcError(f"{network}.forward must return Encoding(features, logits), not {type(encoding).__name__}.")
    if taken := sorted(_RESERVED_SPACES & set(encoding.variants or {})):
        raise DfcError(f"{network} has a variant called {taken[0]!r}, a name that dfc uses. Give it another.")
    logits = {} if encoding.logits is None else {"logits": encoding.logits}
    for name, values in {"features": encoding.features, **logits, **(encoding.variants or {})}.items():
        if not isinstance(values, Tensor) or values.ndim != 2 or len(values) != rows:
            given = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise DfcError(f"{network}'s {name} must have one row an image, but {rows} images gave {given}.")
    return encoding


def _makes_logits(head: nn.Linear | None, encoding: Encoding) -> bool:
    """Whether its weights do so as a plain linear map, which is how detectors apply them."""
    features, logits, _ = encoding
    if head is None or logits is None or head.weight.shape != (logits.shape[1], features.shape[1]):
        return False
    error = functional.linear(features, head.weight, head.bias) - logits
    return bool(error.norm() <= 1e-2 * logits.norm())  # TF32 rounds to 1e-3
