"""Why an image is unusual: a heat map of where, and faults of the picture that an operator can act on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dfc.data.pixels.augmentation import to_float
from dfc.features.encoder import Encoder
from dfc.networks.modes import evaluating
from dfc.ood.neighbours import unit
from dfc.ood.precision import full_precision

_GLOW = (255, 60, 0)
_STRONGEST_GLOW = 0.8
_SIDE = 96
_LEAST_CONTRAST = 1.0  # grey levels
_CLEARLY = 2.0  # times less than in any of the known pictures


class HeatMaps:
    """How far each patch of an image lies from every patch of some known ones, for an encoder that offers `layers`."""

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


class _Exposure(NamedTuple):
    light: float
    shade: float  # the way left to white
    sharpness: float  # steps between neighbouring pixels, for its contrast


def visible_fault(picture: Image.Image, known: Sequence[Image.Image]) -> str | None:
    """A sentence, if the picture plainly differs from all of the `known` ones."""
    own = _exposure(picture)
    least = _Exposure(*np.min([_exposure(other) for other in known], axis=0)) if known else _Exposure(0, 0, 0)
    if _CLEARLY * own.light < least.light:
        return "It is much darker than the known images beside it: check the light."
    if _CLEARLY * own.shade < least.shade:
        return "It is much brighter than the known images beside it: check the exposure."
    if _CLEARLY * own.sharpness < least.sharpness:
        return "It is much less sharp than the known images beside it: check the focus."
    return None


def _exposure(picture: Image.Image) -> _Exposure:
    grey = np.asarray(picture.convert("L").resize((_SIDE, _SIDE), Image.Resampling.BILINEAR), dtype=float)
    steps = np.hypot(np.diff(grey, axis=0).std(), np.diff(grey, axis=1).std())
    return _Exposure(grey.mean(), 255 - grey.mean(), steps / max(grey.std(), _LEAST_CONTRAST))
