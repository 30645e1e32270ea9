"""Folders of class folders, however they are wrapped, and folders of domains."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dfc.data.collection import Collection, describe_skipped, positions_by_key
from dfc.data.images import texts
from dfc.data.readers.listing import as_text, describe_ignored, is_hidden, list_images
from dfc.data.readers.scan import scan_files
from dfc.data.readers.split_names import SPLIT_NAMES, UNLABELLED, mentions_split, split_folders
from dfc.errors import DfcError

log = logging.getLogger(__name__)

_ANNOTATIONS = {"masks", "labels", "annotations"}
_CVAT_UNTAGGED = "no_label"
_STRAY = "not in {}, or in a second copy of the dataset"

Tree = dict[str, tuple[str, ...]]  # file -> its folders below the level now looked at


def read_class_folders(root: Path, *, flat_label: str | None = None, nested: bool = False) -> Collection:
    """Read `[wrappers/][split/]class/**/image`.

    `flat_label` labels the images of a folder that has no class folders, in place of an error.
    With `nested`, the class is the image's own folder, at any depth.
    """
    listed, broken_links = _list_tree(root)
    tree = _unwrap(listed)
    tops = {folders[0] for folders in tree.values() if folders}
    splits = _given_splits(tree) or _renamed_splits(root, tree, tops)
    if splits is not None:
        # An archive of one split often unpacks to train/train/.
        tree = {file: tree[file][2 if tree[file][1:2] == tree[file][:1] else 1 :] for file in splits}
    labels = {file: folders[-1 if nested else 0] for file, folders in tree.items() if folders}
    untagged = {file for file, label in labels.items() if label == _CVAT_UNTAGGED}
    labels = {file: label for file, label in labels.items() if file not in untagged}
    _refuse_annotations(root, set(labels.values()))
    if not labels and splits is not None:
        _refuse_flat_splits(root, splits, may_pool=flat_label is not None and all(map(mentions_split, tops)))
    empty = _folders_without_images(root, listed, {file: tree[file] for file in labels})
    if flat_label is not None and len(set(labels.values())) < 2:
        labels, splits = {file: flat_label for file in listed if not labels or file not in untagged}, None
    if not labels:
        raise DfcError(
            f"{root} has images but no class folders. Put each class in a folder of its own, and give the folder that "
            "holds those, even if there is only one."
        )
    given = [splits[file] for file in labels] if splits else None
    collection = read_files(root, list(labels), list(labels.values()), given)
    unlabelled = {as_text(file): "it has no label" for file in sorted(untagged - labels.keys())}
    strays = {as_text(file): _STRAY.format("a class folder") for file in listed if file not in labels}
    return collection.skipping(broken_links | empty | strays | unlabelled)


def read_domain_folders(root: Path, *, without: frozenset[str] = frozenset()) -> Collection:
    """Read `[wrappers/]domain/class/**/image`, less the `domain/class/file` entries in `without`."""
    listed, broken_links = _list_tree(root)
    tree = {file: folders for file, folders in _unwrap(listed, depth=2).items() if len(folders) >= 2}
    if not tree:
        raise DfcError(f"{root} is not laid out as <domain>/<class>/<image>.")
    rows = [
        (folders[0], folders[1], file)
        for file, folders in tree.items()
        if "/".join(file.split("/")[-3:]) not in without
    ]
    strays = {as_text(file): _STRAY.format("<domain>/<class>/") for file in listed if file not in tree}
    return read_domain_rows(root, rows).skipping(broken_links | strays)


def read_domain_rows(root: Path, rows: Sequence[tuple[str, str, str]]) -> Collection:
    """Rows are (domain, class, file), in DomainBed's order."""
    domains, labels, files = zip(*rows, strict=True)
    places = np.empty((len(rows), 2), dtype=np.int64)
    for positions in positions_by_key(domains).values():
        places[positions] = [(place, len(positions)) for place in range(len(positions))]
    images, kept, skipped = scan_files(root, files)
    return Collection(
        images, texts(labels)[kept], domains=texts(domains)[kept], domain_places=places[kept], skipped=skipped
    )


def read_files(
    root: Path,
    files: Sequence[str],
    labels: Sequence[str],
    splits: Sequence[str] | None = None,
    groups: Sequence[str] | None = None,
) -> Collection:
    """The readable ones among `files`, sorted by name."""
    images, kept, skipped = scan_files(root, files)
    collection = Collection(
        images,
        labels=texts([as_text(label) for label in labels])[kept],
        given_splits=texts(splits)[kept] if splits else None,
        groups=texts([as_text(group) for group in groups])[kept] if groups else None,
        skipped=skipped,
    )
    # Splits follow this order, so it must not depend on how a table's rows happen to be sorted.
    return collection.take(np.argsort(images.names, kind="stable"))


def _list_tree(root: Path) -> tuple[Tree, dict[str, str]]:
    """The images, and the links that lead nowhere with their faults."""
    broken_links: dict[str, str] = {}
    ignored: Counter[str] = Counter()
    files = list_images(root, broken_links.__setitem__, ignored=ignored)
    tree = {file: tuple(as_text(file).split("/")[:-1]) for file in files}
    if ignored:
        log.info(describe_ignored(root, ignored))
    if not tree:
        links = describe_skipped(broken_links)
        raise DfcError(f"{root} holds no images. Check the path, and unpack any archive first. {links}".strip())
    return tree, broken_links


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
    for positions in positions_by_key(tree[file][0] for file in files).values():
        if 2 * len(positions) == len(files):
            inside = {files[position] for position in positions}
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


def _renamed_splits(root: Path, tree: Tree, tops: set[str]) -> dict[str, str] | None:
    """Splits under other names than the plain ones, or without class folders."""
    roles = split_folders(tops)
    if not roles:
        return None
    if sum(not mentions_split(name) for name in tops) >= len(roles):
        log.warning(f"{root}: {list(roles)} are read as classes, like the folders beside them, and not as splits.")
        return None
    splits = {name: role for name, role in roles.items() if role != UNLABELLED}
    readings = ", ".join(f"{name}/ as {role}" for name, role in roles.items())
    log.info(f"{root}: these folders are read as splits, not as classes: {readings}.")
    return {file: splits[folders[0]] for file, folders in tree.items() if folders and folders[0] in splits}


def _refuse_flat_splits(root: Path, splits: dict[str, str], *, may_pool: bool) -> None:
    """Images without labels may be pooled where the caller needs none, but not if a table beside them has some."""
    parents = {Path(file).parent for file in splits}
    folders = {root / folder for parent in parents for folder in (parent, *parent.parents)}
    tables = sorted(str(table) for folder in folders for table in folder.glob("[!.]*.[ct]sv"))
    fault = f"{root} is divided into splits, but they hold no class folders."
    if tables:
        raise DfcError(f"{fault} If the labels are in a table, give that in place of the folder: {', '.join(tables)}.")
    if not may_pool:
        raise DfcError(f"{fault} Put each class in a folder of its own, or give a .csv table of file and label.")


def _refuse_annotations(root: Path, classes: set[str]) -> None:
    names = {name.lower() for name in classes}
    if "images" in names and names - {"images"} and names - {"images"} <= _ANNOTATIONS:
        raise DfcError(f"{root} holds images and annotations, {sorted(classes)}, not classes. Give the images' folder.")


def _folders_without_images(root: Path, listed: Tree, labelled: Tree) -> dict[str, str]:
    """Folders beside the class folders that give no image: a class that is empty, or in a format that is not read."""
    levels = {tuple(file.split("/")[: -1 - len(folders)]) for file, folders in labelled.items()}
    filled = {folders[:depth] for folders in set(listed.values()) for depth in range(1, len(folders) + 1)}
    empty = {}
    for level in sorted(levels):
        for entry in sorted(root.joinpath(*level).iterdir()):
            folders = tuple(map(as_text, (*level, entry.name)))
            if folders not in filled and not is_hidden(entry.name) and entry.is_dir():
                empty["/".join(folders)] = "this folder has no images, so it is not a class"
    return empty
