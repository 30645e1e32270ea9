"""Reading a vision transformer at several depths, in its one forward pass."""

import math
from typing import Any

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

_DEPTHS = 4


def has_layers(model: nn.Module) -> bool:
    """Whether `read_layers` can read this model."""
    return type(model) is VisionTransformer and model.cls_token is not None


def read_layers(model: VisionTransformer, images: Tensor) -> tuple[Tensor, Tensor]:
    """The model's own output, and [N, vectors × width]: the class token and the patches' mean after each quarter."""
    blocks = sorted({math.ceil(len(model.blocks) * step / _DEPTHS) - 1 for step in range(1, _DEPTHS + 1)})
    read: Any = model.forward_intermediates(images, blocks, return_prefix_tokens=True, norm=True, output_fmt="NLC")
    last, taken = read
    vectors = []
    for patches, prefixes in taken:
        vectors += [prefixes[:, 0], patches.mean(dim=1)]
    return model.forward_head(last), torch.cat(vectors, dim=1)


def read_patches(model: VisionTransformer, images: Tensor) -> Tensor:
    """[N, rows, columns, width] after the last block."""
    taken: Any = model.forward_intermediates(images, 1, norm=True, intermediates_only=True)
    return taken[0].movedim(1, 3)
