"""Reading a vision transformer at several depths, in its one forward pass."""

import inspect
import math
from typing import Any, NamedTuple

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

_DEPTHS = 4


class Readout(NamedTuple):
    """What is taken from a vision transformer."""

    domain: Tensor  # [N, width] its own output
    layers: Tensor  # [N, vectors × width] the class token and the patches' mean after each quarter of the blocks
    patches: Tensor  # [N, rows, columns, width] after the last block


def has_layers(model: nn.Module) -> bool:
    """Whether `read_layers` can read this model."""
    return type(model) is VisionTransformer and model.cls_token is not None


def read_layers(model: VisionTransformer, images: Tensor) -> Readout:
    """In one pass."""
    last, layers, patches = read_depths(model, images)
    grid = model.patch_embed.dynamic_feat_size(images.shape[2:])
    return Readout(model.forward_head(last), layers.flatten(1), patches.unflatten(1, grid))


def is_transformer(model: nn.Module) -> bool:
    """Whether `read_depths` can read this model: timm's ViT, DeiT, EVA, BEiT and their like."""
    read = getattr(model, "forward_intermediates", None)
    return (
        read is not None and hasattr(model, "blocks") and "return_prefix_tokens" in inspect.signature(read).parameters
    )


def vectors_a_depth(model: nn.Module) -> int:
    """The patches' mean, after the class token if there is one."""
    return 1 + (getattr(model, "cls_token", None) is not None)


def read_depths(model: Any, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The final tokens; [N, depths, vectors × width] after each quarter of the blocks; and the last patches."""
    blocks = sorted({math.ceil(len(model.blocks) * step / _DEPTHS) - 1 for step in range(1, _DEPTHS + 1)})
    has_class_token = vectors_a_depth(model) == 2
    options = {"return_prefix_tokens": has_class_token, "norm": True, "output_fmt": "NLC"}
    last, taken = model.forward_intermediates(images, blocks, **options)
    depths = []
    for tokens in taken:
        patches, class_token = (tokens[0], [tokens[1][:, 0]]) if has_class_token else (tokens, [])
        depths.append(torch.cat([*class_token, patches.mean(dim=1)], dim=1))
    return last, torch.stack(depths, dim=1), patches
