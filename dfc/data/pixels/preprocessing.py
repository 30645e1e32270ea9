"""How an image of any size becomes a network's square input."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
from PIL import Image

from dfc.data.pixels.mapping import PixelMapping


@dataclass(frozen=True)
class Preprocessing:
    """A crop and a resize, and how the image is read before them. Guards store it, and caches are keyed by its repr."""

    size: int
    fit: Literal["crop", "squash"] = "crop"  # the central square, or the whole image whatever its shape
    crop_fraction: float = 1.0  # the central square's side over the image's shorter side
    interpolation: str = "bilinear"
    draft_side: int | None = field(default=None, repr=False)  # for `read_image`, which may then decode less
    mapping: PixelMapping | None = field(default=None, repr=False)  # for `read_image` too; `Images` hold their own

    def __post_init__(self) -> None:
        if isinstance(self.mapping, dict):
            object.__setattr__(self, "mapping", PixelMapping(**self.mapping))

    def as_dict(self) -> dict[str, Any]:
        """The arguments that make it again. With no mapping, they are those that deployed runtimes know."""
        return {name: value for name, value in asdict(self).items() if name != "mapping" or value}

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
