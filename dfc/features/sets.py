"""A named set of images: what is known of each, with or without a way to its pixels."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dfc.data.collection import fixed_sample
from dfc.data.images import FileImages, Images, content_hash
from dfc.data.pixels.preprocessing import Preprocessing
from dfc.data.pixels.store import Pixels


@dataclass(frozen=True, eq=False, kw_only=True)
class Listing:
    """Every array has one entry for each image."""

    name: str
    samples: np.ndarray  # names
    digests: np.ndarray
    labels: np.ndarray | None = None  # positions among the known classes, or -1
    domains: np.ndarray | None = None
    scenes: np.ndarray | None = None  # equal for copies, near-duplicates and members of one group
    flags: np.ndarray | None = None  # the manifest's
    root: str | None = None  # the folder that the names start from
    site_fingerprint: str | None = None  # of all the images and labels at another site, whichever classes are known

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def fingerprint(self) -> str:
        """Of the images' contents, in order."""
        return content_hash("".join(self.digests).encode()).hexdigest()

    def take(self, rows: np.ndarray) -> Self:
        """Those images alone."""
        return replace(self, **{key: value[rows] for key, value in vars(self).items() if isinstance(value, np.ndarray)})

    def at_most(self, limit: int) -> Self:
        """The fixed sample of that size."""
        return self.take(fixed_sample(len(self), limit))


@dataclass(frozen=True, eq=False, kw_only=True)
class ImageSet(Listing):
    """A listing whose images can be opened: they are `source` at `indices`."""

    source: Images
    indices: np.ndarray
    decoded: Pixels | None = None  # of `source`, at one preprocessing

    @classmethod
    def of(cls, name: str, source: Images, decoded: Pixels | None = None, **columns: np.ndarray | None) -> Self:
        """All of `source`; `columns` are any of `labels`, `domains`, `scenes` and `flags`."""
        listed = {"samples": source.names, "digests": source.digests, "indices": np.arange(len(source)), **columns}
        return cls(name=name, source=source, decoded=decoded, root=_root_of(source), **listed)  # type: ignore[arg-type]

    def pixels(self, preprocessing: Preprocessing) -> Pixels:
        """`source` as a network sees it; `indices` index it."""
        if self.decoded is not None and self.decoded.preprocessing == preprocessing:
            return self.decoded
        return Pixels(self.source, preprocessing)


def _root_of(images: Images) -> str | None:
    if not isinstance(images, FileImages):
        return None
    extra = images.names[0].count("/") - images.locations[0].count("/")  # leading folders that only the name holds
    return str(images.root.parents[extra - 1] if extra else images.root)
