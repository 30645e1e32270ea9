"""INSURE's network (Yu et al., arXiv 2309.04063): a Gaussian bottleneck, split by a learnt mask."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from dfc.networks.backbone import Backbone
from dfc.networks.classifier import BackboneClassifier, Encoding

MaskKind = Literal["hard", "soft"]

_DEVIATION_OFFSET = 5  # softplus(-5) ≈ 0.007: training starts with almost no noise


class Mask(nn.Module):
    """A learnt gate on each coordinate."""

    def __init__(self, width: int, initial_logit: float) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.full((width,), float(initial_logit)))

    def forward(self, kind: MaskKind) -> Tensor:
        soft = self.logits.sigmoid()
        if kind == "soft":
            return soft
        return (self.logits >= 0).to(soft.dtype) + (soft - soft.detach())  # straight-through

    def share_on(self) -> Tensor:
        return (self.logits >= 0).float().mean()


class InsureNetwork(BackboneClassifier):
    """Its features are z*; `z` and `z_prime` are variants. With one source domain there is no domain head."""

    variant_names = ("z", "z_prime")

    def __init__(
        self, backbone: Backbone, classes: int, domains: int, initial_logit: float, inference_mask: MaskKind
    ) -> None:
        super().__init__(
            backbone, classes=classes, domains=domains, initial_logit=initial_logit, inference_mask=inference_mask
        )
        width = backbone.width
        self.inference_mask = inference_mask
        self.to_mean = nn.Linear(width, width)
        self.to_deviation = nn.Linear(width, width)
        # z starts as the pretrained feature itself, so that INSURE and ERM set out from the same representation.
        nn.init.eye_(self.to_mean.weight)
        for parameter in (self.to_mean.bias, self.to_deviation.weight, self.to_deviation.bias):
            nn.init.zeros_(parameter)
        self.mask = Mask(width, initial_logit)
        self.class_head = nn.Linear(width, classes)
        self.domain_head = nn.Linear(width, domains) if domains > 1 else None

    def linear_head(self) -> nn.Linear:
        return self.class_head

    def posterior(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of z."""
        pooled = self.backbone(images)
        return self.to_mean(pooled).float(), functional.softplus(self.to_deviation(pooled).float() - _DEVIATION_OFFSET)

    def forward(self, images: Tensor) -> Encoding:
        z = self.to_mean(self.backbone(images))
        mask = self.mask(self.inference_mask)
        z_star = mask * z
        return Encoding(z_star, self.class_head(z_star), {"z": z, "z_prime": (1 - mask) * z})
