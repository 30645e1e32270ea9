"""The training images that a flagged image is shown beside: features and names, and pixels only on request."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dfc.data.collection import fixed_sample
from dfc.data.images import FileImages, Images
from dfc.data.pixels.decoding import UnreadableImage, read_image
from dfc.data.pixels.preprocessing import Preprocessing
from dfc.data.pixels.store import Pixels
from dfc.ood.neighbours import unit

_MOST_IMAGES = 20_000
_THUMBNAIL = Preprocessing(64)


@dataclass
class Gallery:
    names: list[str]
    labels: list[str]
    features: Tensor  # [N, E] unit domain features, in float16
    root: str | None = None  # the folder that the names start from
    thumbnails: Tensor | None = None  # uint8 [N, 3, 64, 64]

    @classmethod
    def of(cls, images: Images, labels: np.ndarray, domain_features: Tensor, *, thumbnails: bool = False) -> Self:
        chosen = fixed_sample(len(images), _MOST_IMAGES)
        root = None
        if isinstance(images, FileImages):  # a name may hold leading folders that its location leaves to the root
            extra = images.names[0].count("/") - images.locations[0].count("/")
            root = str(images.root.parents[extra - 1] if extra else images.root)
        pixels = Pixels(images, _THUMBNAIL)[chosen] if thumbnails else None
        return cls(
            list(images.names[chosen]), list(labels[chosen]), unit(domain_features.cpu()[chosen]).half(), root, pixels
        )

    def nearest(self, domain_features: Tensor, count: int) -> list[list[int]]:
        cosines = unit(domain_features.cpu()) @ self.features.float().T
        return torch.topk(cosines, min(count, len(self.names))).indices.tolist()

    def picture(self, row: int) -> Image.Image | None:
        if self.root is not None:
            with contextlib.suppress(UnreadableImage):
                return read_image(Path(self.root, self.names[row]))
        return None if self.thumbnails is None else Image.fromarray(self.thumbnails[row].permute(1, 2, 0).numpy())
