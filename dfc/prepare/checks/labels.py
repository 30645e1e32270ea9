"""The one rule for the spelling of labels, as people type them and as spreadsheets save them."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dfc.data.collection import Collection
from dfc.data.images import texts
from dfc.errors import DfcError

log = logging.getLogger(__name__)


def spelt_alike(collection: Collection, known: Sequence[str] = ()) -> Collection:
    """With the labels that differ only in case, spacing or leading zeros joined to one class.

    That class is the `known` one, or else the commonest spelling. Known classes are never joined to each other.
    """
    return replace(collection, labels=respelt(collection.labels, known))


def respelt(labels: Sequence[str] | np.ndarray, known: Sequence[str]) -> np.ndarray:
    """The same for any names."""
    spellings: dict[tuple[str, ...], list[str]] = {}
    for name in known:
        spellings.setdefault(_key(name), []).append(name)
    joined = {}
    for name, _ in Counter(labels).most_common():
        candidates = spellings.setdefault(_key(name), [name])
        if name not in candidates and len(candidates) > 1:
            raise DfcError(f"The label {name!r} could be any of the classes {candidates}. Spell it as one of them.")
        if name not in candidates:
            joined[name] = candidates[0]
    if joined:
        pairs = ", ".join(f"{name!r} as {known_as!r}" for name, known_as in list(joined.items())[:10])
        log.warning(f"Labels that differ only in case, spacing or leading zeros are one class: read {pairs}.")
    return texts([joined.get(name, name) for name in labels])


def class_named(name: str, known: Sequence[str]) -> str | None:
    """The one known class that this name spells, if there is one."""
    matches = [name] if name in known else [own for own in known if _key(own) == _key(name)]
    return matches[0] if len(matches) == 1 else None


def _key(name: str) -> tuple[str, ...]:
    """A single letter keeps its case, since `a` and `A` are two classes to whoever reads handwriting."""
    text = unicodedata.normalize("NFKC", name).strip()
    tokens = re.findall(r"\d+(?:\.\d+)?|[^\s_]", text if len(text) == 1 else text.casefold())
    return tuple(re.sub(r"^0+(?=\d)|\.0+$", "", token) for token in tokens)
