"""The one interface between networks and everything after them: images in, named spaces out."""

import hashlib
import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, Self, cast

import torch
from torch import Tensor, nn

from dfc.data.images import content_hash
from dfc.data.pixels.mapping import PixelMapping
from dfc.data.pixels.preprocessing import Preprocessing
from dfc.errors import DfcError
from dfc.features.cache import FeatureCache
from dfc.networks.backbone import Backbone
from dfc.networks.classifier import Classifier
from dfc.networks.layers import Readout, has_layers, read_layers
from dfc.networks.weights import find_weights
from dfc.ood.features import Features, Head, Spaces
from dfc.ood.matmul import use_fast_products

log = logging.getLogger(__name__)

Device = str | torch.device | None
Precision = Literal["float32", "float16"]


class Encoder(nn.Module):
    """A network with its preprocessing. `forward` maps RGB floats in [0, 1] to float32 spaces."""

    cache: FeatureCache | None = None  # for a network that never changes
    images_forwarded = 0  # by the indexed driver, on all ranks together

    def __init__(self, network: nn.Module, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.network, self.preprocessing = network, preprocessing

    @property
    def offers(self) -> set[str]:
        """The names of its spaces, and `head` if it has one."""
        raise NotImplementedError

    @property
    def head(self) -> Head | None:
        """The layer that makes its logits."""
        return None

    def fingerprint(self) -> str:
        """Equal for two encoders that give equal features."""
        if self.cache is not None:
            return self.cache.key
        return content_hash(f"{weights_digest(self.network)} {self.preprocessing}".encode()).hexdigest()

    def forward(self, images: Tensor) -> Spaces:
        raise NotImplementedError

    def patches(self, images: Tensor) -> Tensor:
        """[N, rows, columns, width] after the last block, if it offers `layers`."""
        raise NotImplementedError


class DomainEncoder(Encoder):
    """The frozen network behind the domain filter. With its cache, it sees each image once, ever."""

    network: Backbone

    def __init__(self, network: Backbone, preprocessing: Preprocessing, precision: Precision = "float32") -> None:
        super().__init__(network, preprocessing)
        self.precision = precision
        use_fast_products(network)

    @classmethod
    def pretrained(
        cls,
        name: str,
        image_size: int,
        weights: str | None = None,
        *,
        whole: bool = False,
        precision: Precision = "float32",
    ) -> Self:
        """With the publisher's preprocessing or, if `whole`, with no crop."""
        file = find_weights(name, weights)
        with torch.random.fork_rng(devices=[]):  # construction draws numbers that training would miss
            network = Backbone(name, image_size, file).eval().requires_grad_(False)
        published = network.preprocessing
        encoder = cls(network, replace(published, fit="squash", crop_fraction=1.0) if whole else published, precision)
        # From the file, since the network's resampled position embedding may differ by machine in its last bit.
        with file.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        architecture = json.dumps(network.architecture, sort_keys=True)
        identity = f"{name} {architecture} {digest} {encoder.preprocessing} {precision}"
        if "layers" not in encoder.offers:
            log.info(f"{name} gives only its final features. A timm ViT also gives inner layers, which detect more.")
        identity += f" {sorted(encoder.offers)}"
        encoder.cache = FeatureCache(content_hash(identity.encode()).hexdigest())
        return encoder

    @property
    def offers(self) -> set[str]:
        return {"domain", "layers"} if has_layers(self.network.model) else {"domain"}

    def forward(self, images: Tensor) -> Spaces:
        if self.precision == "float32":
            return self._spaces(images)
        with torch.autocast(images.device.type, torch.float16):
            return {name: values.float() for name, values in self._spaces(images).items()}

    def patches(self, images: Tensor) -> Tensor:
        return self.readout(images).patches

    def readout(self, images: Tensor) -> Readout:
        """All that one pass gives, if it offers `layers`."""
        return read_layers(self.network.model, self.network.normalise(images))  # type: ignore[arg-type]

    def _spaces(self, images: Tensor) -> Spaces:
        if "layers" not in self.offers:
            return {"domain": self.network(images)}
        domain, layers, _ = self.readout(images)
        return {"domain": domain, "layers": layers}


class ClassifierEncoder(Encoder):
    """A trained network: its features, its logits if it has a head, and any variants."""

    network: Classifier

    def __init__(self, network: Classifier, preprocessing: Preprocessing) -> None:
        super().__init__(network, preprocessing)
        network.probe(preprocessing.size)

    @property
    def offers(self) -> set[str]:
        return self.network.offers()

    @property
    def head(self) -> Head | None:
        return Head.of(self.network.linear_head()) if "head" in self.offers else None

    def forward(self, images: Tensor) -> Spaces:
        encoding = self.network(images)
        logits = {} if encoding.logits is None else {"logits": encoding.logits}
        return {"features": encoding.features, **logits, **(encoding.variants or {})}


class Encoders(nn.Module):
    """The encoders that make one Features together, by role: `classifier`, `domain`, or both."""

    def __init__(self, **roles: Encoder | None) -> None:
        super().__init__()
        self.by_role = nn.ModuleDict({role: encoder for role, encoder in roles.items() if encoder is not None})

    @property
    def roles(self) -> dict[str, Encoder]:
        """The encoders that are present."""
        return cast("dict[str, Encoder]", dict(self.by_role.items()))

    @property
    def offers(self) -> set[str]:
        """What their Features will offer to detectors."""
        return {name for encoder in self.roles.values() for name in encoder.offers}

    @property
    def head(self) -> Head | None:
        """The classifier's."""
        return self.roles["classifier"].head if "classifier" in self.roles else None

    @property
    def draft_side(self) -> int | None:
        """Images are decoded once for all of them, so they must agree."""
        (side,) = {encoder.preprocessing.draft_side for encoder in self.roles.values()}
        return side

    @property
    def mapping(self) -> PixelMapping | None:
        """The pixel mapping that any of them was fitted with. It serves them all."""
        return next(filter(None, (encoder.preprocessing.mapping for encoder in self.roles.values())), None)

    def forward(self, images: Mapping[str, Tensor]) -> Features:
        """`images` holds each role's own view of one batch."""
        spaces: Spaces = {}
        for role, encoder in self.roles.items():
            spaces |= encoder(images[role])
        return Features.of(spaces, head=self.head)


def batch_size_for(image_size: int, device: torch.device) -> int:
    """On a CPU, activations that fit the processor's cache are faster than large batches."""
    pixels = 1 << 18 if device.type == "cpu" else 1 << 23
    return min(512, max(4, pixels // image_size**2))


def choose_device(device: Device, own_module: nn.Module | None = None) -> torch.device:
    """The one asked for; else where the user's module is; else a GPU if there is one."""
    if device is None and own_module is not None and (parameter := next(own_module.parameters(), None)) is not None:
        return parameter.device
    try:
        probe = torch.ones(1, device=device or ("cuda" if torch.cuda.is_available() else "cpu"))
        probe.cpu()  # fails on a device that holds no values
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise DfcError(f"The device {device} cannot be used: {str(error).splitlines()[0]}") from error


def weights_digest(network: nn.Module) -> str:
    """SHA-256 of the state's tensors in order. Stored guards hold it, so it must not change."""
    digest = hashlib.sha256()
    for tensor in network.state_dict().values():
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
