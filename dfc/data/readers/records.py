"""From a CSV file, a workbook or JSON Lines to a header and rows of cells, losing none."""

import bisect
import csv
import io
import itertools
import json
import logging
import operator
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from dfc.data.readers.listing import is_image_name
from dfc.errors import DfcError

log = logging.getLogger(__name__)

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl")
_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 30
_MERGED_RANGE = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")

Rating = Callable[[list[str]], int]  # how much a row looks like the header; 0 if it cannot be


class Record(NamedTuple):
    """A row's cells, and the line on which it starts."""

    line: int
    cells: list[str]


def read_text(path: Path) -> str:
    """The text of a file in UTF-8, in UTF-16 with its byte-order mark, or else in Windows-1252."""
    from bs4 import UnicodeDammit  # it tries encodings in order; those that guess take some valid UTF-8 for another

    if not path.is_file():  # opening a pipe would wait for ever
        raise DfcError(f"{path} is not a regular file. Save the table as one.")
    decoded = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"])
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    if "\0" in text or (text and decoded.contains_replacement_characters) or not encoding.startswith(("utf", "cp1252")):
        raise DfcError(f'{path} is not text in a known encoding. Save it as UTF-8 (in a spreadsheet, "CSV UTF-8").')
    if encoding == "cp1252":
        log.info(f"{path} is read as Windows-1252. If its accents come out wrong, save it as UTF-8.")
    return io.StringIO(text, newline=None).read()


def has_header(path: Path, rate: Rating) -> bool:
    """Whether one of a text file's first lines can be a table's header."""
    lines = [line for line in read_text(path).split("\n") if line.strip(f' "{_DELIMITERS}')][:_MOST_TITLE_ROWS]
    return any(rate([cell.strip(' "') for cell in re.split(f"[{_DELIMITERS}]", line)]) for line in lines)


def read_records(table: Path, rate: Rating) -> tuple[list[str], list[Record]]:
    """The header, which is the first of the rows at the top that `rate` best, and the rows below that are not empty."""
    reader = {".xlsx": _read_workbook, ".jsonl": _read_json_lines}.get(table.suffix.lower(), _read_delimited)
    records = [Record(line, [cell.strip("\0").strip() for cell in cells]) for line, cells in reader(table, rate)]
    records = [record for record in records if any(record.cells)]
    if not records:
        raise DfcError(f"{table} is empty.")
    at = max(range(min(len(records), _MOST_TITLE_ROWS)), key=lambda row: rate(records[row].cells))
    if above := next((record for record in records[:at] if any(map(is_image_name, record.cells))), None):
        raise DfcError(f"{table}, line {above.line}: an image is named above the header. Move the header to the top.")
    return records[at].cells, records[at + 1 :]


def _read_delimited(table: Path, rate: Rating) -> list[Record]:
    lines = list(io.StringIO(read_text(table)))
    line = 1

    def cells_of(start: int, delimiter: str) -> list[str]:
        return next(csv.reader(lines[start : start + 1], delimiter=delimiter, skipinitialspace=True), [])

    try:
        tops = [start for start, text in enumerate(lines) if text.strip(f' "\n{_DELIMITERS}')][:_MOST_TITLE_ROWS]
        start = max(tops, key=lambda at: max(rate(cells_of(at, one)) for one in _DELIMITERS), default=0)
        delimiter = max(_DELIMITERS, key=lambda one: (rate(cells := cells_of(start, one)), len(cells)))
        # Each line of a title is read alone, so that its quotes end with it.
        records = [Record(at + 1, cells_of(at, delimiter)) for at in tops if at < start]
        reader, line = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True), start + 1
        for cells in reader:
            records.append(Record(line, cells))
            _check_swallows_no_row(table, records[-1], delimiter)
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise DfcError(f"{table}, line {line}: {error}. Look for a quote that is not closed.") from error
    return records


def _check_swallows_no_row(table: Path, record: Record, delimiter: str) -> None:
    """A quoted note may span lines, but lines that look like rows mean a stray quote, even if a later one closes it."""
    names_an_image = any(is_image_name(cell.strip()) for cell in record.cells)
    for cell in record.cells:
        pieces = re.split(f"[{delimiter}\n]", cell) if "\n" in cell and delimiter in cell else []
        if pieces and (not names_an_image or any(is_image_name(piece.strip(' "')) for piece in pieces)):
            raise DfcError(
                f"{table}, line {record.line}: a quote is not closed, so the rows below would be lost in its cell. "
                "Close it or delete it, and write out what any ditto marks stand for."
            )


def _read_workbook(table: Path, rate: Rating) -> list[Record]:
    import openpyxl

    try:
        with table.open("rb") as file, warnings.catch_warnings(action="ignore"):  # about styles that it cannot keep
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = {sheet.title: _read_sheet(sheet, rate) for sheet in book.worksheets}
    except Exception as error:  # from zipfile, the XML parser or openpyxl itself
        raise DfcError(f"{table} is damaged, locked or not an Excel workbook ({error}). Save it as CSV.") from error
    ratings = {name: max([0, *(rate(cells) for _, cells in rows[:_MOST_TITLE_ROWS])]) for name, rows in sheets.items()}
    best = [name for name, rating in ratings.items() if rating == max(ratings.values())]
    if len(best) > 1 and ratings[best[0]]:
        raise DfcError(
            f"{table} has labels on several sheets, {best}. Put them on one, with a `split` column if needed."
        )
    return sheets[best[0]] if best else []


def _read_sheet(sheet: Any, rate: Rating) -> list[Record]:
    """Below the header, a cell that is merged over several rows counts for each of them."""
    from openpyxl.utils import range_boundaries

    sheet.reset_dimensions()  # some programs state a wrong size
    records = []
    for line, row in enumerate(sheet.iter_rows(values_only=True), start=1):
        # A row reaches to its last formatted cell, which may be the 16,384th.
        if filled := list(itertools.compress(itertools.count(1), map(operator.is_not, row, itertools.repeat(None)))):
            records.append(Record(line, list(map(_as_text, row[: filled[-1]]))))
    header = max(records[:_MOST_TITLE_ROWS], key=lambda record: rate(record.cells), default=Record(0, []))
    with sheet._get_source() as source:  # openpyxl gives merged ranges only after making an object of every cell
        ranges = [range_boundaries(found.decode()) for found in _MERGED_RANGE.findall(source.read())]
    lines = [record.line for record in records]
    for column, top, _, bottom in ranges:
        covered = records[bisect.bisect_left(lines, top) : bisect.bisect_right(lines, bottom)]
        if top > header.line and covered and covered[0].line == top and column <= len(covered[0].cells):
            for _, cells in covered[1:]:
                cells.extend([""] * (column - len(cells)))
                cells[column - 1] = covered[0].cells[column - 1]
    return records


def _read_json_lines(table: Path, _: Rating) -> list[Record]:
    rows = {}
    for line, text in enumerate(read_text(table).split("\n"), start=1):
        try:
            rows[line] = dict(json.loads(text.strip() or "{}").items())
        except (ValueError, AttributeError, RecursionError) as error:
            raise DfcError(f"{table}, line {line}: each line must be one JSON object ({error}).") from error
    header = list(dict.fromkeys(key for row in rows.values() for key in row))
    return [Record(0, header), *(Record(at, [_as_text(row.get(key)) for key in header]) for at, row in rows.items())]


def _as_text(value: Any) -> str:
    """As it would stand in a CSV file."""
    if isinstance(value, list) and len(value) < 2:
        return _as_text(value[0]) if value else ""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None or value != value else str(value)
