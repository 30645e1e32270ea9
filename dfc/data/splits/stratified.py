"""Single-domain splits: a pure function of the data and the seed."""

import zlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from dfc.data.collection import Collection, positions_by_key
from dfc.data.images import texts
from dfc.data.manifest import Manifest
from dfc.data.splits.scenes import scene_numbers
from dfc.errors import DfcError

SHARES = {"train": 0.65, "val": 0.10, "calibration": 0.10, "test": 0.15}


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
) -> Manifest:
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
    return Manifest(collection, parts, sorted(held_out))


def split_scenes(collection: Collection, seed: int, shares: dict[str, float]) -> Manifest:
    """Stratify the scenes by class, whatever their sizes, so that each part is a fair sample of them.

    Shares of images would not do: a small part fills up with single images, and never has room for a larger scene.
    """
    _check_seed(seed)
    scenes = scene_numbers(collection)
    rows = np.array([own[0] for own in positions_by_key(zip(scenes.tolist(), collection.labels, strict=True)).values()])
    part_of = dict(zip(scenes[rows], _split(scenes[rows], collection.labels[rows], shares, seed), strict=True))
    return Manifest(collection, texts([part_of[scene] for scene in scenes]))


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
