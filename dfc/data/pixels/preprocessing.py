"""How an image of any size becomes a network's square input."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from PIL import Image


@dataclass(frozen=True)
class Preprocessing:
    """A crop and a resize. Guards store these fields, and caches are keyed by them."""

    size: int
    fit: Literal["crop", "squash"] = "crop"  # the central square, or the whole image whatever its shape
    crop_fraction: float = 1.0  # the central square's side over the image's shorter side
    interpolation: str = "bilinear"
    draft_side: int | None = field(default=None, repr=False)  # for `read_image`, which may then decode less

    def __call__(self, image: Image.Image) -> np.ndarray:
        """uint8 [3, size, size]."""
        width, height = image.size
        box = None
        if self.fit == "crop":
            side = min(width, height) * self.crop_fraction
            box = ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)
        resized = image.resize((self.size, self.size), Image.Resampling[self.interpolation.upper()], box)
        return np.asarray(resized).transpose(2, 0, 1)


def shows_whole(sizes: np.ndarray, asked: bool | None) -> bool:
    """Whether to squash images of these [N, 2] sizes rather than crop them: as asked, or else if any is not square."""
    return bool((sizes[:, 0] != sizes[:, 1]).any()) if asked is None else asked
