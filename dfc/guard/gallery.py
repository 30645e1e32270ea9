"""The record of the training images: digests and features, and pixels only on request.

A guard is handed on, so it names no file. Where the images lie is noted in the cache of the machine that fitted it.
"""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dfc.common.files import write_file
from dfc.common.locations import cache_root
from dfc.data.collection import fixed_sample
from dfc.data.images import content_hash
from dfc.data.pixels.preprocessing import Preprocessing
from dfc.data.readers.listing import list_images
from dfc.features.sets import ImageSet, Listing
from dfc.ood.neighbours import unit

_MOST_IMAGES = 20_000
_THUMBNAIL = Preprocessing(64)


def file_digest(path: str | Path) -> str:
    """The digest that a dataset gives this file, or nothing if it cannot be read."""
    with contextlib.suppress(OSError, ValueError), Path(path).open("rb") as content:
        return hashlib.file_digest(content, content_hash).hexdigest()
    return ""


@dataclass(frozen=True)
class Gallery:
    """A fixed sample of the training images, which a flagged image is shown beside."""

    digests: list[str]  # empty texts in a guard from before digests
    labels: list[str]
    features: Tensor  # [N, E] unit domain features, in float16
    thumbnails: Tensor | None = None  # uint8 [N, 3, 64, 64]
    given_paths: list[str] = field(default_factory=list)  # never stored; none for a guard that was loaded

    @classmethod
    def of(cls, train: Listing, domain_features: Tensor, classes: list[str], *, thumbnails: bool = False) -> Self:
        """`thumbnails` needs a listing whose images can be opened."""
        rows = fixed_sample(len(train), _MOST_IMAGES)
        chosen = train.take(rows)
        pixels = chosen.pixels(_THUMBNAIL)[chosen.indices] if thumbnails and isinstance(chosen, ImageSet) else None
        assert chosen.labels is not None
        labels = [classes[label] if classes else "" for label in chosen.labels]
        paths = [str(Path(train.root, name)) if train.root else "" for name in chosen.samples]
        return cls(list(chosen.digests), labels, unit(domain_features.cpu()[rows]).half(), pixels, paths)

    @property
    def is_sample(self) -> bool:
        """Whether there may be training images that it lacks."""
        return len(self.labels) >= _MOST_IMAGES

    @cached_property
    def paths(self) -> list[str]:
        """Where each image was last seen, or an empty text."""
        with contextlib.suppress(OSError, ValueError):
            return self.given_paths or json.loads(self._note.read_bytes())
        return [""] * len(self.labels)

    def note_paths(self) -> None:
        """Note in the cache where the images lie."""
        if any(self.paths):
            write_file(self._note, json.dumps(self.paths))

    def with_digests(self) -> Self:
        """A guard from before digests gains those of the files that are still there."""
        return replace(self, digests=[known or file_digest(self.paths[row]) for row, known in enumerate(self.digests)])

    def found_in(self, folder: Path) -> Self:
        """With the images looked for below that folder: by digest, or else by their own and their folder's name."""
        files = [folder / name for name in list_images(folder)]
        by_digest = {file_digest(file): str(file) for file in files} if any(self.digests) else {}
        by_name = {parts: str(file) for file in files for parts in (file.parts[-2:], file.parts[-1:])}

        def find(digest: str, old: Path) -> str:
            return by_digest.get(digest, "") if digest else by_name.get(old.parts[-2:], by_name.get((old.name,), ""))

        return replace(self, given_paths=list(map(find, self.digests, map(Path, self.paths))))

    def without(self, digests: Sequence[str] | np.ndarray) -> Self:
        """Without the images that have those digests."""
        kept = np.flatnonzero(~np.isin(self.digests, list(digests)))
        own, labels, paths = ([column[row] for row in kept] for column in (self.digests, self.labels, self.paths))
        return type(self)(
            own, labels, self.features[kept], None if self.thumbnails is None else self.thumbnails[kept], paths
        )

    def updated_by(self, other: Self) -> Self:
        """With those images too, in the place of any equal ones."""
        own = self.without(other.digests)
        pixels = (
            None
            if own.thumbnails is None or other.thumbnails is None
            else torch.cat([own.thumbnails, other.thumbnails])
        )
        features = torch.cat([own.features, other.features])
        return type(self)(
            own.digests + other.digests, own.labels + other.labels, features, pixels, own.paths + other.paths
        )

    def nearest(self, domain_features: Tensor, count: int) -> list[int]:
        """The rows of the images that are most like this one."""
        cosines = self.features.float() @ unit(domain_features.cpu()[None])[0]
        return cosines.topk(min(count, len(cosines))).indices.tolist()

    def file(self, row: int) -> Path | None:
        """The image's file, if it is still there and unchanged."""
        found = file_digest(self.paths[row])
        return Path(self.paths[row]) if found and self.digests[row] in (found, "") else None

    @property
    def _note(self) -> Path:
        return cache_root() / "galleries" / f"{content_hash(' '.join(self.digests).encode()).hexdigest()}.json"
