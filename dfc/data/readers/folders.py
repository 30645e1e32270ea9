"""Folders of class folders, however they are wrapped, and folders of domains."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from dfc.data.collection import Collection, positions_by_key
from dfc.data.images import texts
from dfc.data.readers.listing import as_text, list_images
from dfc.data.readers.scan import scan_files
from dfc.errors import DfcError

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}

Tree = dict[str, tuple[str, ...]]  # file -> its folders below the level now looked at


def read_class_folders(root: Path, *, flat_label: str | None = None, nested: bool = False) -> Collection:
    """Read `[wrappers/][split/]class/**/image`.

    `flat_label` labels the images of a folder that has no class folders, in place of an error.
    With `nested`, the class is the image's own folder, at any depth.
    """
    listed = _list_tree(root)
    tree = _unwrap(listed)
    splits = _given_splits(tree)
    if splits is not None:
        # An archive of one split often unpacks to train/train/.
        tree = {file: tree[file][2 if tree[file][1:2] == tree[file][:1] else 1 :] for file in splits}
    labels = {file: folders[-1 if nested else 0] for file, folders in tree.items() if folders}
    if flat_label is not None and len(set(labels.values())) < 2:
        labels, splits = dict.fromkeys(listed, flat_label), None
    if not labels:
        raise DfcError(f"{root} has images but no class folders. Put each class in a folder of its own.")
    collection = read_files(root, list(labels), list(labels.values()), splits and [splits[file] for file in labels])
    return _noting_strays(collection, [file for file in listed if file not in labels], "a class folder")


def read_domain_folders(root: Path, *, without: frozenset[str] = frozenset()) -> Collection:
    """Read `[wrappers/]domain/class/**/image`, less the `domain/class/file` entries in `without`."""
    listed = _list_tree(root)
    tree = {file: folders for file, folders in _unwrap(listed, depth=2).items() if len(folders) >= 2}
    if not tree:
        raise DfcError(f"{root} is not laid out as <domain>/<class>/<image>.")
    rows = [
        (folders[0], folders[1], file)
        for file, folders in tree.items()
        if "/".join(file.split("/")[-3:]) not in without
    ]
    return _noting_strays(read_domain_rows(root, rows), [f for f in listed if f not in tree], "<domain>/<class>/")


def read_domain_rows(root: Path, rows: Sequence[tuple[str, str, str]]) -> Collection:
    """Rows are (domain, class, file), in DomainBed's order."""
    domains, labels, files = zip(*rows, strict=True)
    places = np.empty((len(rows), 2), dtype=np.int64)
    for members in positions_by_key(domains).values():
        places[members] = np.column_stack([np.arange(len(members)), np.full(len(members), len(members))])
    images, kept, skipped = scan_files(root, files)
    return Collection(
        images, texts(labels)[kept], domains=texts(domains)[kept], domain_places=places[kept], skipped=skipped
    )


def read_files(
    root: Path,
    files: Sequence[str],
    labels: Sequence[str],
    splits: Sequence[str] | dict[str, str] | None = None,
    groups: Sequence[str] | None = None,
) -> Collection:
    images, kept, skipped = scan_files(root, files)
    collection = Collection(
        images,
        labels=texts([as_text(label) for label in labels])[kept],
        given_splits=texts(splits)[kept] if splits else None,
        groups=texts(groups)[kept] if groups else None,
        skipped=skipped,
    )
    # Splits follow this order, so it must not depend on how a table's rows happen to be sorted.
    return collection.take(np.argsort(images.names, kind="stable"))


def _list_tree(root: Path) -> Tree:
    tree = {file: tuple(as_text(file).split("/")[:-1]) for file in list_images(root)}
    if not tree:
        raise DfcError(f"{root} holds no images. Check the path, and unpack any archive first.")
    return tree


def _unwrap(tree: Tree, depth: int = 1) -> Tree:
    """Step into lone wrapper folders while `depth` levels of folders remain below them."""
    while True:
        tree = _without_nested_copy(tree)
        tops = {folders[0] for folders in tree.values() if folders}
        if len(tops) != 1 or all(len(folders) <= depth for folders in tree.values()):
            return tree
        tree = {file: folders[1:] for file, folders in tree.items() if folders}


def _without_nested_copy(tree: Tree) -> Tree:
    """Drop a folder that only repeats everything beside it, as an archive unpacked twice leaves."""
    files = [file for file, folders in tree.items() if folders]
    for members in positions_by_key(tree[file][0] for file in files).values():
        if 2 * len(members) == len(files):
            inside = {files[member] for member in members}
            beside = {(tree[file], Path(file).name) for file in files if file not in inside}
            if {(tree[file][1:], Path(file).name) for file in inside} == beside:
                return {file: folders for file, folders in tree.items() if file not in inside}
    return tree


def _given_splits(tree: Tree) -> dict[str, str] | None:
    """A class may be called "train", so a split folder must hold folders and stand beside another split."""
    splits = {
        file: SPLIT_NAMES[folders[0].lower()]
        for file, folders in tree.items()
        if folders and folders[0].lower() in SPLIT_NAMES
    }
    train_has_folders = any(split == "train" and len(tree[file]) > 1 for file, split in splits.items())
    return splits if train_has_folders and len(set(splits.values())) > 1 else None


def _noting_strays(collection: Collection, strays: list[str], place: str) -> Collection:
    reason = f"not in {place}, or in a second copy of the dataset"
    return replace(collection, skipped=collection.skipped | {as_text(file): reason for file in strays})
