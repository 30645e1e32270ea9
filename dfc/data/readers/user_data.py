"""A user's own images, in whichever of the supported forms they come."""

import re
from dataclasses import replace
from pathlib import Path

from dfc.common.files import check_exists
from dfc.data.collection import Collection
from dfc.data.images import texts
from dfc.data.readers.arrays import read_medmnist
from dfc.data.readers.class_names import warn_of_odd_classes
from dfc.data.readers.folders import read_class_folders
from dfc.data.readers.records import TABLE_SUFFIXES
from dfc.data.readers.tables import find_metadata, is_text_table, read_csv, read_image_list, read_metadata
from dfc.errors import DfcError


def read_user_data(
    path: str | Path,
    *,
    image_root: str | Path | None = None,
    group_column: str | None = None,
    group_pattern: str | None = None,
    flat_label: str | None = None,
) -> Collection:
    """Class folders, a table, an image list or an .npz. `flat_label` labels a folder that has no classes.

    Deep and multi-band images are read too, so pass the result through `Collection.mapped` before opening any.
    """
    path = Path(path).expanduser()
    root = Path(image_root).expanduser() if image_root else None
    suffix = "" if path.is_dir() else path.suffix.lower()
    check_exists(path)
    if not path.is_dir() and not path.is_file():
        raise DfcError(f"{path} is a pipe or a device. Give a folder or a regular file.")
    metadata = find_metadata(path) if path.is_dir() else []
    is_table = suffix in TABLE_SUFFIXES or (suffix == ".txt" and is_text_table(path))
    if group_column and (group_pattern or not (metadata or is_table)):
        raise DfcError("A group comes from a column of a table, or from a pattern on the path; give one of them.")
    if metadata:
        collection = read_metadata(path, metadata, group_column)
    elif path.is_dir():
        collection = read_class_folders(path, flat_label=flat_label)
    elif is_table:
        collection = read_csv(path, root, group_column, flat_label)
    elif suffix == ".txt":
        collection = read_image_list(path, root)
    elif suffix == ".npz":
        collection = read_medmnist(path)
    else:
        raise DfcError(f"{path} is not a folder, a table (.csv, .xlsx, .jsonl), a .txt list or a MedMNIST .npz file.")
    warn_of_odd_classes(collection.classes)
    return _grouped(collection, group_pattern) if group_pattern else collection


def _grouped(collection: Collection, pattern: str) -> Collection:
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise DfcError(f"The group pattern {pattern!r} is not a regular expression: {error}.") from error
    groups = []
    for name in collection.images.names:
        match = expression.search(name)
        if match is None or not any(match.groups() or [match[0]]):
            raise DfcError(f"The group pattern {pattern!r} does not match {name}. It must find a group in every path.")
        groups.append("/".join(match.groups("")) if expression.groups else match[0])
    return replace(collection, groups=texts(groups))
