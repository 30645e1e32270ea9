"""Datasets described by a CSV file or by OpenOOD image lists."""

import csv
import io
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dfc.data.collection import Collection
from dfc.data.readers.folders import SPLIT_NAMES, read_files
from dfc.errors import DfcError

# Header names in order of preference, after `_plain`.
_FILE_COLUMNS = ("file", "path", "filepath", "filepaths", "filename", "imagepath", "image")
_LABEL_COLUMNS = ("label", "labels", "class", "classname", "category")
_SPLIT_COLUMNS = ("split", "dataset", "subset", "set")


class _Row(NamedTuple):
    place: str  # for messages
    file: str
    label: str
    split: str = ""
    group: str = ""


def read_csv(table: Path, image_root: Path | None = None, group_column: str | None = None) -> Collection:
    header, records = _read_records(table)
    columns = [_plain(name) for name in header]
    file, label, split, group = (
        next((columns.index(name) for name in names if name in columns), None)
        for names in (_FILE_COLUMNS, _LABEL_COLUMNS, _SPLIT_COLUMNS, [_plain(group_column or "group")])
    )
    if file is None or label is None:
        raise DfcError(
            f"{table} must start with a header that names a `file` and a `label` column, but its first row is "
            f"{header}. Delete any title above the header. One column per class (multi-label) is not supported."
        )
    if group_column and group is None:
        raise DfcError(f"{table} has no column {group_column!r} to group by; its columns are {header}.")
    rows = []
    for line, cells in records:
        if any(cells[len(header) :]):
            raise DfcError(f"{table}, line {line}: more cells than the header has. Quote names that hold a separator.")
        values = (cells[at] if at is not None and at < len(cells) else "" for at in (file, label, split, group))
        rows.append(_Row(f"{table}, line {line}", *values))
    if split is not None and columns[split] != "split" and not any(row.split.lower() in SPLIT_NAMES for row in rows):
        rows = [row._replace(split="") for row in rows]  # a "dataset" column that names a source, not a split
    return _collect(table, rows, image_root)


def read_image_list(listing: Path, image_root: Path | None = None) -> Collection:
    """Lines are `path label`. OpenOOD's train_X.txt brings val_X.txt and test_X.txt with it, where they exist."""
    lists = {"": listing}
    if listing.name.startswith("train_"):
        named = {split: listing.with_name(split + listing.name[5:]) for split in ("train", "val", "test")}
        lists = {split: path for split, path in named.items() if path.exists()}
    rows = []
    for split, path in lists.items():
        for number, line in enumerate(_read_text(path).splitlines(), start=1):
            if match := re.fullmatch(r"\s*(\S.*?)\s+(-?\d+)\s*", line):
                label = "" if int(match[2]) < 0 else str(int(match[2]))  # -1 marks an OOD image
                rows.append(_Row(f"{path}, line {number}", match[1], label, split))
            elif line.strip():
                raise DfcError(f"{path}, line {number}: expected a path, a space and a class number, not {line!r}.")
    return _collect(listing, rows, image_root)


def _plain(column: str) -> str:
    return re.sub(r"[\s_-]", "", column).lower()


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DfcError(f'{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, "CSV UTF-8").') from None


def _read_records(table: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    text = _read_text(table)
    first_line = next((line for line in text.splitlines() if line.strip(' ,;\t|"')), "")
    delimiter = max(",;\t|", key=first_line.count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        records = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader if "".join(cells).strip()]
    except csv.Error as error:
        raise DfcError(f"{table}, line {reader.line_num}: {error}. Look for a quote that is not closed.") from error
    if not records:
        raise DfcError(f"{table} is empty.")
    return records[0][1], records[1:]


def _collect(source: Path, rows: list[_Row], image_root: Path | None) -> Collection:
    root = image_root or source.parent
    has_splits = any(row.split for row in rows)
    by_file: dict[str, _Row] = {}
    unlabelled = {}
    for row in rows:
        file = row.file.replace("\\", "/").removeprefix("./")
        if not file:
            raise DfcError(f"{row.place}: the file name is empty.")
        if not row.label:
            unlabelled[file] = "it has no label"
            continue
        if has_splits and row.split.lower() not in SPLIT_NAMES:
            raise DfcError(f"{row.place}: the split {row.split!r} is not train, val or test.")
        earlier = by_file.setdefault(file, row)
        if earlier.label != row.label or "|" in row.label:
            raise DfcError(f"{row.place}: {file} has several labels. Multi-label data is not supported; keep one.")
        if (earlier.split, earlier.group) != (row.split, row.group):
            raise DfcError(f"{row.place}: {file} is listed before with another split or group. Keep one row.")
    if not by_file:
        raise DfcError(f"{source} lists no labelled image.")
    if not any((root / file).exists() for file in by_file):
        raise DfcError(
            f"None of the files in {source} exists; the first would be {root / next(iter(by_file))}. Name the folder "
            "that the paths start from with --data.image_root (--image-root in `dfc data check`)."
        )
    kept = by_file.values()
    splits = [SPLIT_NAMES[row.split.lower()] for row in kept] if has_splits else None
    groups = [row.group for row in kept] if any(row.group for row in kept) else None
    collection = read_files(root, list(by_file), [row.label for row in kept], splits, groups)
    return replace(collection, skipped=collection.skipped | unlabelled)
