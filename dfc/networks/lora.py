"""A vision transformer that is tuned through adapters alone, under a cosine head."""

from typing import Any

import torch
from timm.layers import PatchDropout
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from dfc.networks.adapters import add_adapters
from dfc.networks.backbone import Backbone
from dfc.networks.classifier import BackboneClassifier, Encoding

_LARGEST_UNFUSED = 224  # pixels; unfused attention keeps a matrix of tokens by tokens for each head


class LoraNetwork(BackboneClassifier):
    """Its features are the last block's class token and patch mean, centred and of unit length.

    The variant `tuned` holds those two at four depths, as the frozen network's `layers` does.
    """

    variant_names = ("tuned",)
    centre: Tensor

    def __init__(self, backbone: Backbone, classes: int, rank: int, scale: float, patch_dropout: float = 0.0) -> None:
        super().__init__(backbone, classes=classes, rank=rank, scale=scale)
        self.scale, width = scale, backbone.layer_width()
        backbone.requires_grad_(False)
        add_adapters(backbone.model.get_submodule("blocks"), rank)
        if isinstance(model := backbone.model, VisionTransformer):  # EVA and BEiT need the whole grid in attention
            model.patch_drop = PatchDropout(patch_dropout, model.num_prefix_tokens)
        self.class_directions = nn.Parameter(torch.randn(classes, width))
        self.register_buffer("centre", torch.zeros(width))
        self._fusable: list[Any] = [layer for layer in backbone.modules() if getattr(layer, "fused_attn", False)]

    @torch.no_grad()
    def start_head(self, tuned: Tensor, labels: Tensor) -> None:
        """Make it the nearest class mean, by cosine, of those images."""
        last = tuned[:, -len(self.centre) :]
        self.centre.copy_(last.mean(dim=0))
        for label in labels.unique().tolist():
            self.class_directions[label].copy_(last[labels == label].mean(dim=0) - last.mean(dim=0))

    def linear_head(self) -> nn.Linear:
        head = nn.Linear(len(self.centre), len(self.class_directions), bias=False, device="meta")
        head.weight = nn.Parameter(self._head_weight().detach())
        return head

    def forward(self, images: Tensor) -> Encoding:
        self._choose_attention(images)
        layers = self.backbone.layers(images).float()
        features = functional.normalize(layers[:, -1] - self.centre)
        with torch.autocast(images.device.type, enabled=False):  # half precision would round the cosines coarsely
            logits = features @ self._head_weight().T
        return Encoding(features, logits, {"tuned": layers.flatten(1)})

    def _choose_attention(self, images: Tensor) -> None:
        """On a CPU in bfloat16, the backward pass of torch's fused attention takes a third of the whole step."""
        is_slow = self.training and images.is_cpu and torch.is_autocast_enabled("cpu")
        for attention in self._fusable:
            attention.fused_attn = not (is_slow and self.backbone.image_size <= _LARGEST_UNFUSED)

    def _head_weight(self) -> Tensor:
        return self.scale * functional.normalize(self.class_directions)
