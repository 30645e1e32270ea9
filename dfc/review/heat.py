"""Where an image is unusual: how far each of its patches lies from every patch of some known images."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dfc.data.pixels.augmentation import to_float
from dfc.features.encoder import Encoder
from dfc.networks.classifier import evaluating
from dfc.ood.neighbours import unit
from dfc.ood.precision import full_precision

_GLOW = (255, 60, 0)
_STRONGEST_GLOW = 0.8


class HeatMaps:
    """For an encoder that offers `layers`. The known images are read once, for all maps."""

    def __init__(self, encoder: Encoder, known: Sequence[Image.Image], device: torch.device) -> None:
        self._encoder, self._device = encoder, device
        self._known = torch.cat([unit(self._patches(image).flatten(0, 1)) for image in known])

    def distances(self, image: Image.Image) -> Tensor:
        """[rows, columns] over the part of the image that the network sees."""
        patches = self._patches(image)
        return (1 - (unit(patches.flatten(0, 1)) @ self._known.T).amax(dim=1)).view(patches.shape[:2]).cpu()

    def drawn(self, image: Image.Image, side: int) -> Image.Image:
        """That part in grey, at most `side` across, glowing over its more unusual half."""
        distances = self.distances(image)
        excess = (distances - distances.median()).clamp(min=0)
        glow = (255 * _STRONGEST_GLOW * excess / excess.max().clamp(min=1e-6)).to(torch.uint8).numpy()
        view = self._encoder.preprocessing
        seen = Image.fromarray(np.moveaxis(view(image), 0, 2))
        if view.fit == "squash":
            seen = image.copy()
        seen.thumbnail((side, side))
        mask = Image.fromarray(glow).resize(seen.size, Image.Resampling.BILINEAR)
        return Image.composite(Image.new("RGB", seen.size, _GLOW), seen.convert("L").convert("RGB"), mask)

    def _patches(self, image: Image.Image) -> Tensor:
        pixels = to_float(torch.tensor(self._encoder.preprocessing(image))[None].to(self._device))
        with full_precision(self._device), evaluating(self._encoder):
            return self._encoder.patches(pixels)[0]
