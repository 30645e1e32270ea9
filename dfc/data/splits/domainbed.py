"""Leave-one-domain-out splits, identical to DomainBed's."""

import hashlib
from collections.abc import Sequence

import numpy as np

from dfc.data.collection import Collection
from dfc.data.images import texts
from dfc.data.manifest import Manifest
from dfc.data.splits.stratified import split_collection
from dfc.errors import DfcError

_OUT_SHARE = 0.2


def split_domains(
    collection: Collection,
    seed: int,
    *,
    target: str | None,
    sources: Sequence[str] | None = None,
    held_out: Sequence[str] = (),
    held_back_fraction: float = 0,
) -> Manifest:
    """Sources give `train` (DomainBed's "in") and `val` ("out"); a target's "in" part is `test`.

    `held_back_fraction` of the sources' "in" images become `calibration` and `test` for OOD evaluation.
    """
    assert collection.domains is not None and collection.domain_places is not None
    names = sorted(set(collection.domains))
    sources, targets = _resolve(names, target, sources)
    parts = np.full(len(collection.images), "unused", dtype=object)
    for number, name in enumerate(names):
        rows = np.flatnonzero(collection.domains == name)
        places, listed = collection.domain_places[rows].T
        is_out = np.isin(places, _out_places(seed, number, listed[0]))
        if name in sources:
            parts[rows[is_out]], parts[rows[~is_out]] = "val", "train"
        elif name in targets:
            parts[rows[~is_out]] = "test"

    unknown = np.isin(collection.labels, texts(held_out))
    renamed = {"train": "adjacent", "val": "adjacent_val"}
    parts[unknown] = [renamed.get(part, "unused") for part in parts[unknown]]
    if not 0 <= held_back_fraction < 1:
        raise DfcError(f"The held-back fraction must be at least 0 and below 1, not {held_back_fraction}.")
    if held_back_fraction:
        train = np.flatnonzero(parts == "train")
        half = held_back_fraction / 2
        shares = {"train": 1 - held_back_fraction, "calibration": half, "test": half}
        parts[train] = split_collection(collection.take(train), seed, shares=shares).parts
    return Manifest(collection, parts, sorted(held_out), tuple(targets))


def _out_places(seed: int, domain_number: int, count: int) -> np.ndarray:
    # DomainBed's seed_hash(trial_seed, env_i) and split_dataset.
    digest = hashlib.md5(f"({seed}, {domain_number})".encode(), usedforsecurity=False).hexdigest()
    return np.random.RandomState(int(digest, 16) % 2**31).permutation(count)[: int(count * _OUT_SHARE)]


def _resolve(names: list[str], target: str | None, sources: Sequence[str] | None) -> tuple[list[str], list[str]]:
    def spelled(wanted: str) -> str:
        for name in names:
            if name.lower().replace("_", " ") == wanted.lower().replace("_", " "):
                return name
        raise DfcError(f"There is no domain {wanted!r}; the domains are {names}.")

    if target is None and not sources:
        raise DfcError(f"Name the domain to leave out with --data.target_domain; the domains are {names}.")
    targets = [] if target is None else [spelled(target)]
    chosen = sorted(map(spelled, sources)) if sources else [name for name in names if name not in targets]
    targets = targets or [name for name in names if name not in chosen]
    if not chosen or not targets or set(chosen) & set(targets):
        raise DfcError(f"Sources {chosen} and targets {targets} must be different domains, with at least one of each.")
    return chosen, targets
