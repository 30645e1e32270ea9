"""The papers' training transforms, on whole batches, with a separate draw for each image.

Random numbers come from torch's global CPU generator, whichever device holds the images.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from dfc.common.devices import sent_to
from dfc.data.pixels import colour
from dfc.data.pixels.changes import TOLERANCES, varied
from dfc.data.pixels.preprocessing import Preprocessing

AugmentationName = Literal["flip_crop", "flip_zoom", "flip_zoom_vary", "supcon", "domainbed", "none"]

_PADDING = 4
_SMALLEST_ZOOM = 0.75
_RATIOS = (3 / 4, 4 / 3)
_CROP_ATTEMPTS = 10  # as in torchvision's RandomResizedCrop
_CPU_CHUNK_BYTES = 6 << 20  # keeps the many elementwise passes inside the processor's cache


def to_float(images: Tensor) -> Tensor:
    """Bytes as floats in [0, 1]."""
    return images.float().div_(255)


@dataclass(frozen=True)
class Augmentation:
    """The base changes nothing."""

    views: int = 1
    evaluation_fit: Literal["crop", "squash"] = "crop"

    def stored_as(self, size: int, native_side: int) -> Preprocessing:
        """The decoded form that training draws from, for images whose longest side is `native_side`."""
        return Preprocessing(size, self.evaluation_fit)

    def __call__(self, images: Tensor, aspects: Tensor, size: int) -> Tensor:
        """uint8 [B, 3, S, S] to floats [B, 3, size, size] in [0, 1]."""
        return to_float(images)


@dataclass(frozen=True)
class FlipCrop(Augmentation):
    """OpenOOD's base preprocessor: flip, pad with black, crop."""

    def __call__(self, images: Tensor, aspects: Tensor, size: int) -> Tensor:
        count = len(images)
        flipped, top, left = (
            sent_to(torch.randint(choices, (count,)), images.device)
            for choices in (2, 2 * _PADDING + 1, 2 * _PADDING + 1)
        )
        padded = functional.pad(torch.stack([images, images.flip(-1)]), [_PADDING] * 4)
        windows = padded.unfold(3, size, 1).unfold(4, size, 1)  # [flip, B, 3, top, left, size, size], a view
        return to_float(windows[flipped, torch.arange(count, device=images.device), :, top, left])


@dataclass(frozen=True)
class FlipZoom(Augmentation):
    """Flip, and enlarge a square of 75 to 100% of the side."""

    def __call__(self, images: Tensor, aspects: Tensor, size: int) -> Tensor:
        count = len(images)
        extent = torch.empty(count, 1).uniform_(_SMALLEST_ZOOM, 1).expand(-1, 2)
        boxes = torch.cat([(1 - extent) * torch.rand(count, 2), extent], dim=1)
        return resized_crop(images, boxes, torch.rand(count) < 0.5, size)


@dataclass(frozen=True)
class FlipZoomVary(FlipZoom):
    """The same, after the small changes that a guard tolerates. Those are made on the CPU."""

    def __call__(self, images: Tensor, aspects: Tensor, size: int) -> Tensor:
        random = np.random.default_rng(int(torch.randint(2**62, ())))
        pictures = map(Image.fromarray, images.permute(0, 2, 3, 1).cpu().numpy())
        changed = torch.from_numpy(np.stack([varied(picture, TOLERANCES, random) for picture in pictures]))
        return super().__call__(sent_to(changed.permute(0, 3, 1, 2).contiguous(), images.device), aspects, size)


@dataclass(frozen=True, kw_only=True)
class ResizedCropJitter(Augmentation):
    """Random resized crop, flip, colour jitter and greyscale."""

    min_area: float
    jitter: tuple[float, float, float, float]  # brightness, contrast, saturation, hue
    jitter_probability: float
    grey_probability: float

    def stored_as(self, size: int, native_side: int) -> Preprocessing:
        # Enough pixels that the smallest crop is not enlarged, unless the originals have no more.
        return Preprocessing(min(native_side, math.ceil(size / math.sqrt(self.min_area))), "squash")

    def __call__(self, images: Tensor, aspects: Tensor, size: int) -> Tensor:
        count = len(images)
        boxes, flipped = draw_boxes(aspects.cpu(), self.min_area), torch.rand(count) < 0.5
        order = torch.rand(count, 4).argsort(dim=1)
        order[torch.rand(count) >= self.jitter_probability] = -1
        amounts = torch.tensor([1.0, 1.0, 1.0, 0.0]) + torch.tensor(self.jitter) * (2 * torch.rand(count, 4) - 1)
        grey = torch.rand(count) < self.grey_probability

        result = torch.empty(count, 3, size, size, device=images.device)
        chunk = max(1, _CPU_CHUNK_BYTES // result[0].nbytes) if images.is_cpu else count
        for start in range(0, count, chunk):
            rows = slice(start, start + chunk)
            crops = resized_crop(images[rows], boxes[rows], flipped[rows], size, out=result[rows])
            colour.jitter_(crops, order[rows], amounts[rows])
            colour.greyscale_(crops, grey[rows])
        return result


def draw_boxes(aspects: Tensor, min_area: float) -> Tensor:
    """[B, 4]: left, top, width and height as shares of the original, drawn as RandomResizedCrop draws them."""
    shape = (len(aspects), _CROP_ATTEMPTS)
    area = torch.empty(shape).uniform_(min_area, 1)
    ratio = torch.empty(shape).uniform_(*map(math.log, _RATIOS)).exp() / aspects[:, None]
    attempts = torch.stack([(area * ratio).sqrt(), (area / ratio).sqrt()], dim=2)
    fits = (attempts <= 1).all(dim=2)
    found = fits.any(dim=1, keepdim=True)
    first = attempts[torch.arange(len(aspects)), fits.byte().argmax(dim=1)]
    central = torch.stack([_RATIOS[1] / aspects, aspects / _RATIOS[0]], dim=1).clamp(max=1)
    extent = torch.where(found, first, central)
    return torch.cat([(1 - extent) * torch.where(found, torch.rand(len(aspects), 2), 0.5), extent], dim=1)


def resized_crop(images: Tensor, boxes: Tensor, flipped: Tensor, size: int, out: Tensor | None = None) -> Tensor:
    """Pillow's antialiased bilinear resize of each image's box, as two matrix products."""
    side = images.shape[-1]
    boxes = sent_to(boxes, images.device) * side
    centres = (torch.arange(size, device=images.device) + 0.5) / size
    mirrored = torch.where(sent_to(flipped, images.device)[:, None], 1 - centres, centres)

    def weights(start: Tensor, extent: Tensor, positions: Tensor) -> Tensor:
        source = (start[:, None] + extent[:, None] * positions)[..., None]  # [B, size, 1]
        support = (extent / size).clamp(min=1)[:, None, None]
        triangle = (source - 0.5 - torch.arange(side, device=images.device)).abs_().neg_().add_(support).relu_()
        return triangle.div_(triangle.sum(dim=2, keepdim=True))  # [B, size, side]

    columns = weights(boxes[:, 0], boxes[:, 2], mirrored)
    rows = weights(boxes[:, 1], boxes[:, 3], centres).div_(255)
    narrowed = torch.bmm(images.flatten(1, 2).float(), columns.mT).unflatten(1, (3, side))
    return torch.matmul(rows[:, None], narrowed, out=out).clamp_(max=1)


AUGMENTATIONS: dict[str, Augmentation] = {
    "none": Augmentation(),
    "flip_crop": FlipCrop(),
    "flip_zoom": FlipZoom(),
    "flip_zoom_vary": FlipZoomVary(),
    "supcon": ResizedCropJitter(
        views=2, min_area=0.2, jitter=(0.4, 0.4, 0.4, 0.1), jitter_probability=0.8, grey_probability=0.2
    ),
    "domainbed": ResizedCropJitter(
        evaluation_fit="squash", min_area=0.7, jitter=(0.3, 0.3, 0.3, 0.3), jitter_probability=1, grey_probability=0.1
    ),
}
