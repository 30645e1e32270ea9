"""The training images that a flagged image is shown beside: features and names, and pixels only on request."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from PIL import Image
from torch import Tensor

from dfc.data.collection import fixed_sample
from dfc.data.pixels.decoding import UnreadableImage, read_image
from dfc.data.pixels.preprocessing import Preprocessing
from dfc.features.sets import ImageSet, Listing
from dfc.ood.neighbours import unit

_MOST_IMAGES = 20_000
_ROWS = 256  # compared with another gallery at a time
_THUMBNAIL = Preprocessing(64)


@dataclass
class Gallery:
    """A fixed sample of the training images."""

    names: list[str]
    labels: list[str]
    features: Tensor  # [N, E] unit domain features, in float16
    root: str | None = None  # the folder that the names start from
    thumbnails: Tensor | None = None  # uint8 [N, 3, 64, 64]

    @classmethod
    def of(cls, train: Listing, domain_features: Tensor, classes: list[str], *, thumbnails: bool = False) -> Self:
        """`thumbnails` needs a listing whose images can be opened."""
        rows = fixed_sample(len(train), _MOST_IMAGES)
        chosen = train.take(rows)
        pixels = chosen.pixels(_THUMBNAIL)[chosen.indices] if thumbnails and isinstance(chosen, ImageSet) else None
        assert chosen.labels is not None
        labels = [classes[label] if classes else "" for label in chosen.labels]
        return cls(list(chosen.samples), labels, unit(domain_features.cpu()[rows]).half(), train.root, pixels)

    def followed_by(self, other: Self) -> Self:
        """These images and then those, which are from the same folder."""
        names, labels = self.names + other.names, self.labels + other.labels
        pixels = [part.thumbnails for part in (self, other) if part.thumbnails is not None]
        features = torch.cat([self.features, other.features])
        return type(self)(names, labels, features, self.root, torch.cat(pixels) if pixels else None)

    def updated_by(self, other: Self) -> Self:
        """With those images too, which may be from another folder, in the place of any equal ones."""
        kept = torch.nonzero(~torch.cat([other.holds(rows) for rows in self.features.split(_ROWS)]))[:, 0]
        names, labels = ([column[row] for row in kept] for column in (self.names, self.labels))
        pixels = None if self.thumbnails is None else self.thumbnails[kept]
        own = replace(self, names=names, labels=labels, features=self.features[kept], thumbnails=pixels)
        return own.followed_by(replace(other, names=[str(Path(other.root or "", name)) for name in other.names]))

    @property
    def is_sample(self) -> bool:
        """Whether there may be training images that it lacks."""
        return len(self.names) >= _MOST_IMAGES

    def holds(self, domain_features: Tensor) -> Tensor:
        """[N] whether each image is one of these, to within float16's rounding."""
        distances = torch.cdist(unit(domain_features.cpu()).double(), self.features.double())
        return distances.amin(dim=1) < torch.finfo(torch.float16).eps / 2

    def nearest(self, domain_features: Tensor, count: int) -> list[list[int]]:
        """For each image, the rows of its most similar ones."""
        cosines = unit(domain_features.cpu()) @ self.features.float().T
        return torch.topk(cosines, min(count, len(self.names))).indices.tolist()

    def picture(self, row: int) -> Image.Image | None:
        """The image itself if it is still there, or else its thumbnail if one was stored."""
        if self.root is not None or Path(self.names[row]).is_absolute():
            with contextlib.suppress(UnreadableImage):
                return read_image(Path(self.root or "", self.names[row]))
        return None if self.thumbnails is None else Image.fromarray(self.thumbnails[row].permute(1, 2, 0).numpy())
