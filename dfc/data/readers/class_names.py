"""Class names that are probably not what was meant."""

import logging
import re
from collections.abc import Sequence

log = logging.getLogger(__name__)

_NO_LABEL = {"nolabel", "unlabeled", "unlabelled", "nan", "null", "#n/a", "n/a", "?", "#ref!", "#value!"}


def first_multi_label(classes: Sequence[str]) -> str | None:
    """The first of a table's labels that holds several. `Pepper, bell` is one, unless both are labels too."""
    known = set(classes)
    # Camera-trap tools write one lineage in every cell, as `mammalia;carnivora;felidae`.
    are_lineages = all(";" in name for name in known)
    for name in classes:
        is_list = name.startswith(("[", "{")) and "," in name
        if is_list or "|" in name or (";" in name and not are_lineages) or _joins_classes(name, r"[,;]", known):
            return name
    return None


def warn_of_odd_classes(classes: Sequence[str]) -> None:
    """Say what is doubtful and go on, since each of these can be meant."""
    if blanks := [name for name in classes if re.sub(r"[\s_]+", "", name).casefold() in _NO_LABEL]:
        log.warning(f"{blanks} is read as a class. If it marks images with no label, remove those images.")
    known = set(classes)
    if joined := [name for name in classes if ";" in name or _joins_classes(name, r"[\s,+&/]", known)]:
        log.warning(f"Each of {joined[:5]} is read as one class. Several labels for one image are not supported.")


def _joins_classes(name: str, separator: str, known: set[str]) -> bool:
    pieces = [piece.strip() for piece in re.split(separator, name) if piece.strip()]
    return len(pieces) > 1 and known.issuperset(pieces)
