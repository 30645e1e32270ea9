"""A guard's one or two networks, each with its own preprocessing."""

import threading
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from dfc.data.pixels.augmentation import to_float
from dfc.data.pixels.preprocessing import Preprocessing
from dfc.errors import DfcError
from dfc.features.extraction import batch_size_for
from dfc.features.precision import full_precision
from dfc.networks.backbone import Backbone
from dfc.networks.classifier import Classifier, evaluating
from dfc.ood.record import Features, Head

Device = str | torch.device | None

_ONE_THREAD = threading.Lock()  # a pass switches the layers' modes and back, which another pass must not see


def choose_device(device: Device, classifier: nn.Module | None) -> torch.device:
    if device is None and classifier is not None:  # the user's module stays where it is
        return next(classifier.parameters()).device
    try:
        return torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise DfcError(f"The device {device} cannot be used: {str(error).splitlines()[0]}") from error


class Networks(nn.Module):
    def __init__(self, domain: Backbone, classifier: Classifier | None, views: Sequence[Preprocessing]) -> None:
        """`views` has the domain network's preprocessing, then the classifier's."""
        super().__init__()
        self.domain, self.classifier, self.views = domain, classifier, list(views)

    @property
    def device(self) -> torch.device:
        return self.domain.mean.device

    def prepare(self, image: Image.Image) -> list[np.ndarray]:
        return [view(image) for view in self.views]

    def forward(self, domain_images: Tensor, images: Tensor | None = None) -> Features:
        return self._record(self.domain(domain_images), images)

    def read(self, prepared: Sequence[list[np.ndarray]]) -> Features:
        """The record of prepared images, on the networks' device."""
        domain_images, *images = (
            to_float(torch.from_numpy(np.stack(v)).to(self.device)) for v in zip(*prepared, strict=True)
        )
        step = batch_size_for(self.views[0].size, self.device)
        with _ONE_THREAD, full_precision(self.device), evaluating(self):
            return self._record(torch.cat([self.domain(part) for part in domain_images.split(step)]), *images)

    def _record(self, domain_features: Tensor, images: Tensor | None = None) -> Features:
        if self.classifier is None:
            return Features(domain_features, domain_features=domain_features)
        encoding = self.classifier(images)
        return Features(
            encoding.features, encoding.logits, domain_features, head=Head.of(self.classifier.linear_head())
        )
