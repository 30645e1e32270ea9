"""A dataset as read from disk, before any split."""

from dataclasses import dataclass, field

import numpy as np

from dfc.data.images import Images


@dataclass(frozen=True)
class Collection:
    """Every array has one str object per image."""

    images: Images
    labels: np.ndarray
    given_splits: np.ndarray | None = None  # "train", "val" or "test", where the data's own split is to be kept
    groups: np.ndarray | None = None
    domains: np.ndarray | None = None
    skipped: dict[str, str] = field(default_factory=dict)  # unreadable file -> why

    @property
    def classes(self) -> list[str]:
        return sorted(set(self.labels))
