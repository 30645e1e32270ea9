"""What a publisher does to an image before its network sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from dfc.data.pixels.preprocessing import Preprocessing


@dataclass(frozen=True)
class Inputs:
    """The same at every image size. `mean` and `std` are for pixels in [0, 1], in the network's channel order."""

    mean: Sequence[float]
    std: Sequence[float]
    fit: Literal["crop", "squash"]
    crop_fraction: float
    interpolation: str
    bgr: bool = False

    def at(self, image_size: int) -> Preprocessing:
        """The publisher's evaluation transform, scaled to `image_size`."""
        return Preprocessing(image_size, self.fit, self.crop_fraction, self.interpolation)
