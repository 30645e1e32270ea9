"""Single-domain splits: a pure function of the data and the seed."""

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dfc.data.collection import Collection, positions_by_key
from dfc.data.images import content_hash, texts
from dfc.data.splits.scenes import scene_numbers
from dfc.errors import DfcError

SHARES = {"train": 0.65, "val": 0.10, "calibration": 0.10, "test": 0.15}
PARTS = (*SHARES, "adjacent_val", "adjacent", "unused")


@dataclass(frozen=True, eq=False)
class Splits:
    """A collection, with the part that each image is in."""

    collection: Collection
    parts: np.ndarray  # [N] one of PARTS
    held_out: list[str]
    target_domains: tuple[str, ...] = ()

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


def choose_held_out(classes: list[str], seed: int, fraction: float, named: Sequence[str] | None = None) -> list[str]:
    """The classes in `named` or, without it, the seed's choice of a `fraction` of them."""
    if named is not None:
        if unknown := sorted(set(named) - set(classes)):
            raise DfcError(f"Cannot hold out {unknown}: the classes are {classes}.")
        return sorted(set(named))
    if not 0 <= fraction < 1:
        raise DfcError(f"The held-out fraction must be at least 0 and below 1, not {fraction}.")
    _check_seed(seed)
    order = np.random.RandomState(seed).permutation(len(classes))
    return sorted(classes[position] for position in order[: round(fraction * len(classes))])


def split_collection(
    collection: Collection, seed: int, held_out: Sequence[str] = (), shares: dict[str, float] = SHARES
) -> Splits:
    """Stratify by class, keeping copies and groups whole and any given `val` and `test` as they are."""
    _check_seed(seed)
    units = scene_numbers(collection)
    parts = np.full(len(units), "train", dtype=object)
    given = collection.given_splits
    kept = [] if given is None else [part for part in ("val", "test") if part in shares and (given == part).any()]
    for part in kept:
        # A unit that straddles the given splits stays in the later one; its other images are left out.
        parts[np.isin(units, units[given == part])] = "unused"
        parts[given == part] = part
    free = np.flatnonzero(parts == "train")
    parts[free] = _split(units[free], collection.labels[free], {p: s for p, s in shares.items() if p not in kept}, seed)

    unknown = np.isin(collection.labels, texts(held_out))
    digests = collection.images.digests
    known_digests = set(digests[~unknown])
    mislabelled = np.array([digest in known_digests for digest in digests])
    # A held-out image is tested unless its group is trained on, or the given test set may come from another source.
    spare = ~np.isin(units, units[~unknown]) & ("test" not in kept)
    adjacent = np.select(
        [mislabelled | (parts == "unused"), parts == "val", (parts == "test") | spare],
        ["unused", "adjacent_val", "adjacent"],
        "unused",
    )
    parts[unknown] = adjacent[unknown].tolist()
    return Splits(collection, parts, sorted(held_out))


def _check_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise DfcError(f"The seed must be a whole number from 0 to {2**32 - 1}, not {seed}.")


def _split(units: np.ndarray, labels: np.ndarray, shares: dict[str, float], seed: int) -> np.ndarray:
    """Give each unit in random order to the part that lags most in its classes (Sainte-Laguë apportionment)."""
    unit_rows = list(positions_by_key(units.tolist()).values())
    parts = np.empty(len(units), dtype=object)
    assigned: dict[str, Counter[str]] = {part: Counter() for part in shares}
    totals = Counter(labels)
    for label, positions in sorted(positions_by_key(labels[unit[0]] for unit in unit_rows).items(), key=str):
        # A stream per class: more images in one class leave the others' splits alone.
        random = np.random.RandomState([seed, zlib.crc32(str(label).encode())])
        for position in random.permutation(positions):
            sizes = Counter(labels[unit_rows[position]])
            lag = {
                part: sum(size * (assigned[part][name] + size / 2) / totals[name] ** 2 for name, size in sizes.items())
                / share
                for part, share in shares.items()
            }
            chosen = min(lag, key=lag.__getitem__)
            assigned[chosen].update(sizes)
            parts[unit_rows[position]] = chosen
    return parts
