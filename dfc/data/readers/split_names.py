"""Telling the folders and cells that name a split from those that name a class."""

import re
from collections.abc import Collection

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
UNLABELLED = "unlabelled"

_ROLES = {
    **SPLIT_NAMES,
    **{f"{name}{ending}": split for name, split in SPLIT_NAMES.items() for ending in ("set", "data")},
    **dict.fromkeys(["dev", "validate"], "val"),
    **dict.fromkeys(["eval", "evaluation", "holdout"], "test"),
    **dict.fromkeys(["pred", "predict", "prediction", "inference", "unlabeled", "unlabelled"], UNLABELLED),
}
_FILLERS = {"set", "split", "data", "dataset", "image", "images", "img", "imgs", "jpg", "png"}


def split_folders(names: Collection[str]) -> dict[str, str]:
    """The names that differ only in a word for a split, as `seg_train` and `seg_test` do, each with its split.

    `bullet_train` and `test_tube` differ in more, and `train` alone may be a class, so neither gives any.
    """
    families: dict[tuple[str, ...], dict[str, str]] = {}
    for name in sorted(names):
        words = _words(name)
        if role := next((_ROLES[word] for word in words if word in _ROLES), None):
            rest = tuple(word for word in words if word not in _ROLES and word not in _FILLERS)
            families.setdefault(rest, {})[name] = role
    return max((family for family in families.values() if len(set(family.values())) > 1), key=len, default={})


def mentions_split(name: str) -> bool:
    """Whether a word of `name` is one for a split."""
    return any(word in _ROLES for word in _words(name))


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
