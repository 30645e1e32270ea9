"""The manifest: a row for each image, with its label, scene, split and flag. `dfc.prepare` makes it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from dfc.data.collection import Collection
from dfc.data.images import content_hash, texts
from dfc.data.splits.scenes import scene_numbers
from dfc.errors import DfcError

PARTS = ("train", "val", "calibration", "test", "adjacent_val", "adjacent", "unused")

# A guard does not learn a flagged image. An image has one flag at most, which is the first of these that applies.
BLANK = "blank"  # nearly constant
JUNK = "junk"  # foreign, and beyond a gap
FOREIGN = "foreign"  # as remote as another domain, which the end of a heavy tail is too
DOUBTFUL = "doubtful_label"
NO_FLAG = ""


@dataclass(frozen=True, eq=False)
class Manifest:
    """A collection, with the part that each image is in and what the checks found."""

    collection: Collection
    parts: np.ndarray  # [N] one of PARTS
    held_out: list[str] = field(default_factory=list)
    target_domains: tuple[str, ...] = ()
    flags: np.ndarray = field(default_factory=lambda: texts([]), kw_only=True)  # [N]; by default none
    has_related: bool = field(default=False, kw_only=True)  # the search for scenes joined some images

    def __post_init__(self) -> None:
        if not len(self.flags):
            object.__setattr__(self, "flags", texts([NO_FLAG] * len(self.parts)))

    @classmethod
    def unsplit(cls, collection: Collection) -> Self:
        """With every image in `train`."""
        return cls(collection, texts(["train"] * len(collection.images)))

    @cached_property
    def scenes(self) -> np.ndarray:
        """[N] for each image, the position of the first image of its scene."""
        return scene_numbers(self.collection)

    def take(self, rows: np.ndarray) -> Self:
        """Those images alone."""
        return replace(self, collection=self.collection.take(rows), parts=self.parts[rows], flags=self.flags[rows])

    def flagging(self, rows: np.ndarray, flag: str) -> Self:
        """With that flag on those of the `rows` that have none yet."""
        flags = self.flags.copy()
        flags[rows[flags[rows] == NO_FLAG]] = flag
        return replace(self, flags=flags)

    @cached_property
    def classes(self) -> list[str]:
        """The classes that the model learns; a label is a position in this list."""
        return [name for name in self.collection.classes if name not in self.held_out]

    @cached_property
    def labels(self) -> np.ndarray:
        """[N], with -1 for held-out classes."""
        numbers = {name: number for number, name in enumerate(self.classes)}
        return np.array([numbers.get(name, -1) for name in self.collection.labels])

    @cached_property
    def fingerprint(self) -> str:
        assignment = "\0".join([*self.collection.labels, *self.parts])
        return content_hash((self.collection.images.fingerprint + assignment).encode()).hexdigest()

    def indices(self, part: str) -> np.ndarray:
        return np.flatnonzero(self.parts == part)

    def in_target(self, indices: np.ndarray) -> np.ndarray:
        if self.collection.domains is None:
            return np.zeros(len(indices), dtype=bool)
        return np.isin(self.collection.domains[indices], self.target_domains)

    def describe(self) -> str:
        counts = Counter(self.parts)
        sizes = ", ".join(f"{counts[part]:,} {part}" for part in PARTS if counts[part])
        held_out = f" Held out: {', '.join(self.held_out)}." if self.held_out else ""
        return f"{len(self.classes)} classes; {sizes}.{held_out}"

    def require(self, parts: Sequence[str]) -> None:
        """Refuse splits that cannot train a classifier, or that leave one of `parts` empty."""
        if len(self.classes) < 2:
            raise DfcError(
                f"Training needs at least two classes, but there is only {self.classes}. Add a class or hold out "
                "fewer; for a single class, `dfc guard fit` makes a domain filter with no training."
            )
        for part in parts:
            if not len(self.indices(part)):
                raise DfcError(
                    f"Too few images for the splits: `{part}` would be empty ({len(self.parts)} images in all). Give "
                    "each class at least ten distinct images, or ten groups if images are grouped. "
                    "Related images count as one group, unless --data.group_near_duplicates is false."
                )
        trained = set(self.collection.labels[self.indices("train")])
        if untrained := [name for name in self.classes if name not in trained]:
            raise DfcError(
                f"The classes {untrained} have no training image. Add some, or hold them out with "
                "--data.held_out_classes."
            )


def are_junk(flags: np.ndarray) -> np.ndarray:
    """[N] which images a guard must always raise an alarm for."""
    return (flags == BLANK) | (flags == JUNK)
