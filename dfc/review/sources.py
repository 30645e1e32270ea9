"""Classes that can be told from their files' size or format alone, and so probably came from another camera."""

from collections import Counter
from pathlib import PurePath

import numpy as np

from dfc.data.collection import Collection, positions_by_key

_FEWEST_IMAGES = 10
_NEARLY_ALL = 0.9
_VARIOUS = "various"
_SAME_FORMAT = {"JPG": "JPEG", "JFIF": "JPEG", "TIF": "TIFF", "HEIF": "HEIC", "DICOM": "DCM"}


def classes_from_other_sources(found: Collection) -> list[tuple[int, float, str]]:
    """For each such class: one of its images, the share of them that give the class away, and the finding in words."""
    suffixes = [PurePath(name).suffix[1:].upper() for name in found.images.names]
    traits = {  # a camera that is turned on its side is the same camera
        "size": [f"{max(size)} × {min(size)}" for size in found.images.sizes.tolist()],
        "format": [_SAME_FORMAT.get(suffix, suffix) or "unnamed" for suffix in suffixes],
    }
    classes = {name: rows for name, rows in positions_by_key(found.labels).items() if len(rows) >= _FEWEST_IMAGES}
    differences: dict[object, list[tuple[float, str]]] = {}
    for trait, values in traits.items() if len(classes) > 1 else ():
        counts = {name: Counter(np.array(values)[rows].tolist()) for name, rows in classes.items()}
        for name, share, own, usual in _set_apart(counts):
            differences.setdefault(name, []).append((share, f"its {trait} is {own}, and the others' is {usual}"))
    findings = []
    for name, own_differences in differences.items():
        shares, words = zip(*own_differences, strict=True)
        detail = f"the class {name} probably came from another camera or source: {'; '.join(words)}"
        findings.append((int(classes[name][0]), max(shares), detail))
    return findings


def _set_apart(counts: dict[object, Counter[str]]) -> list[tuple[object, float, str, str]]:
    """The classes whose values hardly occur in those that have the commonest one; with that share, and both values."""
    typical = {name: _typical(own) for name, own in counts.items()}
    usual = max(typical.values(), key=lambda value: sum(own == value for own in typical.values()))
    pooled = sum((counts[name] for name in counts if typical[name] == usual), Counter())
    apart = []
    for name, own in counts.items():
        overlap = sum(min(count / own.total(), pooled[value] / pooled.total()) for value, count in own.items())
        if typical[name] != usual and 1 - overlap >= _NEARLY_ALL:
            apart.append((name, 1 - overlap, typical[name], usual))
    return apart


def _typical(counts: Counter[str]) -> str:
    value, count = counts.most_common(1)[0]
    return value if count >= _NEARLY_ALL * counts.total() else _VARIOUS
