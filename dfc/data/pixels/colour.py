"""torchvision's ColorJitter and RandomGrayscale on a whole batch, with a separate draw for each image."""

import torch
from torch import Tensor

from dfc.common.devices import sent_to

_LUMA = (0.2989, 0.587, 0.114)  # ITU-R 601, as in torchvision
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)


def jitter_(images: Tensor, order: Tensor, amounts: Tensor) -> None:
    """In place. Image i gets the operations `order[i]` in turn (-1 is none), operation j by `amounts[i, j]`.

    `order` and `amounts` are [B, 4] and on the CPU, so that choosing images never waits for a GPU.
    """
    for step in order.T:
        for operation, adjust in enumerate((_brightness, _contrast, _saturation, _hue)):
            chosen = torch.nonzero(step == operation)[:, 0]
            if len(chosen):
                amount = sent_to(amounts[chosen, operation], images.device).view(-1, 1, 1, 1)
                chosen = sent_to(chosen, images.device)
                images.index_copy_(0, chosen, adjust(images.index_select(0, chosen), amount))


def greyscale_(images: Tensor, chosen: Tensor) -> None:
    """In place, for the images that `chosen` marks."""
    chosen = sent_to(torch.nonzero(chosen)[:, 0], images.device)
    images.index_copy_(0, chosen, _grey(images.index_select(0, chosen)).expand(-1, 3, -1, -1))


def _grey(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return (red * _LUMA[0]).add_(green, alpha=_LUMA[1]).add_(blue, alpha=_LUMA[2])


def _brightness(images: Tensor, factor: Tensor) -> Tensor:
    return images.mul_(factor).clamp_(0, 1)


def _contrast(images: Tensor, factor: Tensor) -> Tensor:
    mean = _grey(images.mean(dim=(2, 3), keepdim=True))
    return images.mul_(factor).add_(mean * (1 - factor)).clamp_(0, 1)


def _saturation(images: Tensor, factor: Tensor) -> Tensor:
    grey = _grey(images).mul_(1 - factor)
    return images.mul_(factor).add_(grey).clamp_(0, 1)


def _hue(images: Tensor, shift: Tensor) -> Tensor:
    """An exact HSV rotation in plain arithmetic; masks and remainders are several times slower on a CPU."""
    red, green, blue = images.split(1, dim=1)
    value = torch.maximum(torch.maximum(red, green), blue)
    chroma = value - torch.minimum(torch.minimum(red, green), blue)
    # The hue in sixths of a turn, from -3 to 3: its distance from red along the colour hexagon, then its side.
    hue = _hexagon_distance(red, green, blue, value, chroma).copysign_(green - blue).add_(6 * shift)
    peaks = torch.arange(0, 6, 2, device=images.device).view(1, 3, 1, 1)  # red, green, blue
    offset = hue - peaks
    offset.sub_((offset / 6).round_(), alpha=6)
    return torch.addcmul(value, chroma, offset.abs_().sub_(1).clamp_(0, 1), value=-1)


def _hexagon_distance(red: Tensor, green: Tensor, blue: Tensor, value: Tensor, chroma: Tensor) -> Tensor:
    """From red: the larger of green and blue rises (0 to 1), red falls (to 2), the smaller rises (to 3)."""
    minimum = value - chroma
    return (green + blue).sub_(minimum, alpha=2).add_(value).sub_(red).div_(chroma.clamp_min(1e-12)).clamp_(0, 3)
