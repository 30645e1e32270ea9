"""Reading a vision transformer at several depths, in its one forward pass."""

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
    blocks = sorted({math.ceil(len(model.blocks) * step / _DEPTHS) - 1 for step in range(1, _DEPTHS + 1)})
    read: Any = model.forward_intermediates(images, blocks, return_prefix_tokens=True, norm=True, output_fmt="NLC")
    last, taken = read
    vectors = []
    for patches, prefixes in taken:
        vectors += [prefixes[:, 0], patches.mean(dim=1)]
    grid = model.patch_embed.dynamic_feat_size(images.shape[2:])
    return Readout(model.forward_head(last), torch.cat(vectors, dim=1), patches.unflatten(1, grid))
