"""The publisher's DINOv2 ViT-S/14 weights, in timm's architecture."""

import math

import torch
from torch import Tensor
from torch.nn import functional

NAME = "facebook/dinov2-small"
TIMM_ARCHITECTURE = "vit_small_patch14_dinov2"
PATCH = 14
CROP_FRACTION = 224 / 256  # the publisher's evaluation transform
PUBLISHER_KEY = "embeddings.cls_token"  # timm's layout has no such tensor

_RENAMES = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
    "layernorm": "norm",
}


def is_publisher_layout(state: dict[str, Tensor]) -> bool:
    """Whether the keys are those of transformers."""
    return PUBLISHER_KEY in state


def to_timm_layout(state: dict[str, Tensor], image_size: int) -> dict[str, Tensor]:
    """The same weights under timm's keys, for that image size."""
    renamed = {}
    for key, tensor in state.items():
        for old, new in _RENAMES.items():
            key = key.replace(old, new)
        renamed[key] = tensor.float()
    renamed.pop("embeddings.mask_token", None)
    for query in [key for key in renamed if ".attention.attention.query." in key]:
        parts = [renamed.pop(query.replace("query", part)) for part in ("query", "key", "value")]
        renamed[query.replace("attention.attention.query", "attn.qkv")] = torch.cat(parts)
    renamed["pos_embed"] = _resample(renamed["pos_embed"], image_size // PATCH)
    return renamed


def _resample(positions: Tensor, side: int) -> Tensor:
    """Without antialiasing, as the publisher does it; timm's own resampling would shift the features."""
    class_token, patches = positions[:, :1], positions[:, 1:]
    old_side = math.isqrt(patches.shape[1])
    grid = patches.mT.unflatten(2, (old_side, old_side))
    resampled = functional.interpolate(grid, size=(side, side), mode="bicubic")
    return torch.cat([class_token, resampled.flatten(2).mT], dim=1)
