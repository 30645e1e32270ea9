"""Labels as people type them and as spreadsheets save them."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from dfc.data.images import texts
from dfc.errors import DfcError

log = logging.getLogger(__name__)


def spelt_alike(labels: np.ndarray, known: Sequence[str] = ()) -> np.ndarray:
    """The labels, with those that differ only in case, spacing or leading zeros joined to one class.

    That class is the `known` one, or else the commonest spelling. Known classes are never joined to each other.
    """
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


def _key(name: str) -> tuple[str, ...]:
    """A single letter keeps its case, since `a` and `A` are two classes to whoever reads handwriting."""
    text = unicodedata.normalize("NFKC", name).strip()
    tokens = re.findall(r"\d+(?:\.\d+)?|[^\s_]", text if len(text) == 1 else text.casefold())
    return tuple(re.sub(r"^0+(?=\d)|\.0+$", "", token) for token in tokens)
