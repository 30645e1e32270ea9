"""Datasets described by a table, by a Hugging Face folder's metadata or by OpenOOD image lists."""

import logging
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dfc.common.csv_cells import from_cell
from dfc.common.files import check_exists
from dfc.data.collection import Collection
from dfc.data.images import texts
from dfc.data.readers.class_names import first_multi_label
from dfc.data.readers.folders import read_files
from dfc.data.readers.listing import as_text, is_hidden, is_image_name, list_images
from dfc.data.readers.records import Record, has_header, read_records, read_text
from dfc.data.readers.split_names import SPLIT_NAMES
from dfc.data.readers.table_files import FOLDER_ID, locate_files, remembered_folder
from dfc.errors import DfcError

log = logging.getLogger(__name__)

# Header names in order of preference, after `_plain`. New ones go last, so that no table changes its meaning.
_FILE_COLUMNS = (
    *("file", "path", "filepath", "filepaths", "filename", "imagepath", "image"),
    *("imagename", "imagefile", "filenames", "images", "img", "imgpath", "imgname", "imageid", "idcode", "id"),
)
_LABEL_COLUMNS = (
    *("label", "labels", "class", "classname", "category"),
    *("choice", "target", "diagnosis", "dx", "species", "breed", "classid", "categoryid"),
)
_SPLIT_COLUMNS = ("split", "dataset", "subset", "set")
_OWN_OUTPUTS = ({"verdict", "pvalue"}, {"issue", "score", "detail"})  # columns of the tables that dfc writes
_TICKS = {"0": False, "0.0": False, "1": True, "1.0": True}
_NAMES_BOTH = 2  # the rating of a header with a file column and a label column
_DITTO_MARKS = {'"', "''", "〃", "”", "″"}
_LIST_SEPARATORS = " \t,;"
_CELL_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!"}
_MULTI_LABEL = "Multi-label data is not supported; keep one label for each image."


class _Row(NamedTuple):
    place: str  # for messages
    file: str
    label: str
    split: str = ""
    group: str = ""
    folder_id: str = ""


def read_csv(
    table: Path, image_root: Path | None = None, group_column: str | None = None, flat_label: str | None = None
) -> Collection:
    """A header, then a row for each image, with its label in one column or as a 1 in its class's column."""
    rows = _read_rows(table, group_column)
    folders = {key: remembered_folder(key) for key in {row.folder_id for row in rows if image_root is None}}
    rows = [row._replace(file=folders.get(row.folder_id, "") + row.file) if row.file else row for row in rows]
    if flat_label is not None and rows and not any(row.label for row in rows):  # as the audit of a flat folder saves
        found = _collect(table, [row._replace(label="images") for row in rows], image_root)
        return replace(found, labels=texts([flat_label] * len(found.labels)))
    return _collect(table, rows, image_root)


def is_text_table(path: Path) -> bool:
    """Whether a .txt file is a table, as Excel's "Unicode Text" is, and not a list."""
    return has_header(path, _rate_as_header)


def find_metadata(root: Path) -> list[Path]:
    """The tables that label a Hugging Face image folder: in it, in its splits, or in `data/<split>`."""
    tables = []
    for table in sorted(table for depth in range(3) for table in root.glob("*/" * depth + "metadata.*")):
        is_table = table.suffix in (".csv", ".jsonl") and not any(map(is_hidden, table.relative_to(root).parts))
        if is_table and "file_name" in read_text(table):
            if _rate_as_header(read_records(table, _rate_as_header)[0]) == _NAMES_BOTH:
                tables.append(table)
            else:
                log.warning(f"{table} has no `label` column, so it gives no labels.")
    return tables


def read_metadata(root: Path, tables: Sequence[Path], group_column: str | None = None) -> Collection:
    """Paths start from each table's folder, and folders give the splits unless a column does."""
    log.info(f"{root}: the labels are read from {', '.join(table.relative_to(root).as_posix() for table in tables)}.")
    rows = []
    for table in tables:
        folder = table.parent.relative_to(root)
        for row in _read_rows(table, group_column):
            rows.append(row._replace(file=row.file and (folder / row.file.replace("\\", "/")).as_posix()))
    if {row.label for row in rows} != {"-1", "1"}:  # otherwise -1 marks a label that is withheld
        rows = [row._replace(label="") if row.label == "-1" else row for row in rows]
    splits = [next((name for name in row.file.split("/")[:-1] if name.lower() in SPLIT_NAMES), "") for row in rows]
    if all(splits) and len(set(splits)) > 1 and not any(row.split for row in rows):
        rows = [row._replace(split=split) for row, split in zip(rows, splits, strict=True)]
    collection = _collect(tables[0], rows, root)
    unlisted = sorted(set(map(as_text, list_images(root))) - set(collection.images.names))
    return collection.skipping(dict.fromkeys(unlisted, f"not in {tables[0].name}"))


def _read_rows(table: Path, group_column: str | None) -> list[_Row]:
    header, records = read_records(table, _rate_as_header)
    columns = [_plain(name) for name in header]
    if any(marks <= set(columns) for marks in _OWN_OUTPUTS):
        raise DfcError(
            f"{table} is dfc's own output (its columns are {header}), so it holds predictions or findings, not true "
            "labels. Once you have checked the labels, save a copy with only the `path` and `label` columns."
        )
    wanted = (_FILE_COLUMNS, _LABEL_COLUMNS, _SPLIT_COLUMNS, [_plain(group_column or "group")], [_plain(FOLDER_ID)])
    file, label, split, group, folder_id = (_find_column(table, columns, records, names) for names in wanted)
    class_columns = _class_columns(header, records, besides=(file, split, group)) if label is None else {}
    if file is None or (label is None and not class_columns):
        raise DfcError(
            f"{table} needs a header that names a `file` and a `label` column, but the best candidate is "
            f"{textwrap.shorten(str(header), 300)}. Rename the columns."
        )
    if group_column and group is None:
        raise DfcError(f"{table} has no column {group_column!r} to group by; its columns are {header}.")
    if (columns[file], label is not None and columns[label]) not in (("file", "label"), ("path", "label")):
        source = f"the columns {list(class_columns.values())}" if label is None else repr(header[label])
        log.info(f"{table}: the files are read from {header[file]!r} and the labels from {source}.")

    rows = []
    for line, cells in records:
        place = f"{table}, line {line}"
        if any(cells[len(header) :]):
            raise DfcError(f"{place}: more cells than the header has. Quote names that hold a separator.")
        if [_plain(cell) for cell in cells] == columns:
            continue  # the header again, where tables were joined
        row = _Row(place, *(from_cell(_cell(cells, at)) for at in (file, label, split, group, folder_id)))
        if class_columns:
            row = row._replace(label="|".join(name for at, name in class_columns.items() if _TICKS[cells[at]]))
        rows.append(row)
    if split is not None and columns[split] != "split" and not any(row.split.lower() in SPLIT_NAMES for row in rows):
        rows = [row._replace(split="") for row in rows]  # a "dataset" column that names a source, not a split
    if group is not None:
        _check_groups([row for row in rows if row.file and row.label], header[group], is_requested=bool(group_column))
    return rows


def _check_groups(rows: list[_Row], column: str, *, is_requested: bool) -> None:
    """An image that lost its group could leave the others' split. A column that nobody asked for may have gaps."""
    named = [row.group for row in rows if row.group]
    # Merged cells, saved as text, name each group in its first row alone.
    was_merged = bool(named and rows[0].group) and len(set(named)) == len(named)
    lacking = [row for row in rows if row.group in _CELL_ERRORS or (not row.group and (is_requested or was_merged))]
    if lacking:
        first = lacking[0]
        raise DfcError(
            f"{first.place}: the group column {column!r} {f'holds {first.group}' if first.group else 'is empty'} for "
            f"{first.file}, and {len(lacking):,} row(s) in all have no group. Write the group in every row, with a "
            "name of its own for an image that stands alone. Merged cells are kept only in .xlsx, and a formula "
            "counts only once a spreadsheet has saved its value."
        )


def read_image_list(listing: Path, image_root: Path | None = None) -> Collection:
    """Lines are `path label`. OpenOOD's train_X.txt brings val_X.txt and test_X.txt with it, where they exist."""
    lists = {"": listing}
    if listing.name.startswith("train_"):
        lists = {split: listing.with_name(split + listing.name[5:]) for split in ("train", "val", "test")}
    rows = [row for split, path in lists.items() if path.exists() for row in _list_rows(path, split)]
    return _collect(listing, rows, image_root)


def read_ood_list(listing: Path) -> tuple[Path, list[str]]:
    """The folder and the paths of OpenOOD's list of an out-of-domain set, whose labels mean nothing.

    That folder is the list's own or, as OpenOOD lays them out, one of its image folders beside `benchmark_imglist`.
    """
    check_exists(listing)
    files = list(dict.fromkeys(row.file for row in _list_rows(listing)))
    if not files:
        raise DfcError(f"{listing} lists no image.")
    own = listing.absolute().parent
    roots = [own, *(own.parent.parent / f"images_{name}" for name in ("classic", "largescale", "medical"))]
    for root in roots:
        if any((root / file).is_file() for file in files):
            return root, files
    raise DfcError(f"No image of {listing}, such as {files[0]}, is in any of {', '.join(map(str, roots))}.")


def _list_rows(listing: Path, split: str = "") -> Iterator[_Row]:
    for count, line in enumerate(read_text(listing).splitlines(), start=1):
        if not line.strip(_LIST_SEPARATORS).strip():
            continue
        place, (file, number) = f"{listing}, line {count}", _without_number(line)
        if number is None:
            raise DfcError(
                f"{place}: expected a path, a space or a comma, and a class number, not {textwrap.shorten(line, 200)!r}"
                ". For other columns or for class names, add a header, such as `file,label`."
            )
        *starts, last = re.split(f'["{_LIST_SEPARATORS}]+', file)
        if starts and last.isdigit() and ("," in file or any(map(is_image_name, starts))):
            raise DfcError(
                f"{place}: the image has several labels, or the line has more fields than a path and a class number. "
                "Keep one, or add a header that says which is the class, such as `file,label,coarse`."
            )
        yield _Row(place, file, "" if number < 0 else str(number), split)  # -1 marks an OOD image


def _without_number(line: str) -> tuple[str, int | None]:
    """What stands before a line's last field, and that field if it is a whole number."""
    text = line.strip().rstrip(_LIST_SEPARATORS)
    cut = max(map(text.rfind, _LIST_SEPARATORS))
    before, last = (
        text[: max(cut, 0)].rstrip(_LIST_SEPARATORS).strip('"'),
        text[cut + 1 :].strip('"').removesuffix(".0"),
    )
    return before, int(last) if before and re.fullmatch(r"-?\d{1,30}", last) else None


def _rate_as_header(cells: list[str]) -> int:
    names = {_plain(cell) for cell in cells} - {""}
    if names.isdisjoint(_FILE_COLUMNS) or len(names) < 2:
        return 0
    return _NAMES_BOTH - names.isdisjoint(_LABEL_COLUMNS)


def _plain(column: str) -> str:
    return re.sub(r"[\s_-]", "", column).lower()


def _cell(cells: list[str], at: int | None) -> str:
    return cells[at] if at is not None and at < len(cells) else ""


def _find_column(table: Path, columns: list[str], records: list[Record], names: Sequence[str]) -> int | None:
    name = next((name for name in names if name in columns), None)
    places = [at for at, column in enumerate(columns) if column == name]
    for line, cells in records:
        if any(_cell(cells, at) not in ("", _cell(cells, places[0])) for at in places[1:]):
            raise DfcError(f"{table}, line {line}: two columns are called {name!r}, and they differ. Keep one.")
    return places[0] if places else None


def _class_columns(header: list[str], records: list[Record], besides: Sequence[int | None]) -> dict[int, str]:
    """Roboflow and several Kaggle sets give each class a column of 0 and 1, and have no other columns."""
    others = {at: name for at, name in enumerate(header) if name and at not in besides}
    are_ticks = all(_cell(cells, at) in _TICKS for _, cells in records for at in others)
    return others if are_ticks and len(others) > 1 else {}


def _collect(source: Path, rows: list[_Row], image_root: Path | None) -> Collection:
    has_splits = any(row.split for row in rows)
    by_file: dict[str, _Row] = {}
    unlabelled = {}
    for row in rows:
        file = row.file.replace("\\", "/").removeprefix("./")
        if not file:
            raise DfcError(f"{row.place}: the file name is empty.")
        if "\n" in file + row.label:
            raise DfcError(f"{row.place}: a file name or label spans lines. Look for a quote that is not closed.")
        if not _DITTO_MARKS.isdisjoint((row.label, row.group)):
            raise DfcError(f"{row.place}: a cell holds a ditto mark. Write out what it stands for.")
        if not row.label:
            unlabelled[file] = "it has no label"
            continue
        if has_splits and row.split.lower() not in SPLIT_NAMES:
            raise DfcError(f"{row.place}: the split {row.split!r} is not train, val or test.")
        earlier = by_file.setdefault(file, row)
        if earlier.label != row.label:
            raise DfcError(f"{row.place}: {file} has several labels. {_MULTI_LABEL}")
        if (earlier.split, earlier.group) != (row.split, row.group):
            raise DfcError(f"{row.place}: {file} is listed before with another split or group. Keep one row.")
    if not by_file:
        raise DfcError(f"{source} lists no labelled image.")
    kept = by_file.values()
    labels = [row.label for row in kept]
    if several := first_multi_label(list(dict.fromkeys(labels))):
        row = next(row for row in kept if row.label == several)
        raise DfcError(f"{row.place}: {row.file} has several labels, {several!r}. {_MULTI_LABEL}")
    root, files = locate_files(source, list(by_file), image_root)
    splits = [SPLIT_NAMES[row.split.lower()] for row in kept] if has_splits else None
    groups = [row.group for row in kept] if any(row.group for row in kept) else None
    collection = read_files(root, files, labels, splits, groups)
    if lost := {as_text(label) for label in labels} - set(collection.classes):
        row, file = next((row, file) for row, file in zip(kept, files, strict=True) if as_text(row.label) in lost)
        raise DfcError(
            f"{row.place}: every image of the classes {sorted(lost)[:10]} is missing or unreadable, such as "
            f"{root / file} ({collection.skipped[as_text(file)]}). Correct those rows, or delete them."
        )
    return collection.skipping(unlabelled)
