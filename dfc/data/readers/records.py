"""From a text file to rows of cells, losing none."""

import csv
import io
from pathlib import Path
from typing import NamedTuple

from dfc.data.readers.listing import is_image_name
from dfc.errors import DfcError

_DELIMITERS = ",;\t|"


class Record(NamedTuple):
    """A row's cells, and the line on which it starts."""

    line: int
    cells: list[str]


def read_text(path: Path) -> str:
    """The text of a UTF-8 file."""
    if not path.is_file():  # opening a pipe would wait for ever
        raise DfcError(f"{path} is not a regular file. Save the table as one.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DfcError(f'{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, "CSV UTF-8").') from None


def read_records(table: Path) -> tuple[list[str], list[Record]]:
    """The header and the rows that are not empty."""
    text = read_text(table)
    first_line = next((line for line in text.splitlines() if line.strip(f' "{_DELIMITERS}')), "")
    delimiter = max(_DELIMITERS, key=first_line.count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    records: list[Record] = []
    line = 1
    try:
        for cells in reader:
            record = Record(line, [cell.strip() for cell in cells])
            if any(record.cells):
                records.append(record)
                _check_swallows_no_row(table, record, delimiter, width=len(records[0].cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise DfcError(f"{table}, line {line}: {error}. Look for a quote that is not closed.") from error
    if not records:
        raise DfcError(f"{table} is empty.")
    return records[0].cells, records[1:]


def _check_swallows_no_row(table: Path, record: Record, delimiter: str, width: int) -> None:
    """A quoted note may span lines, but lines that look like rows mean a stray quote, even if a later one closes it."""
    inner_rows = [line.split(delimiter) for cell in record.cells for line in cell.split("\n")[1:]]
    names_an_image = any(is_image_name(cell) for cell in record.cells)
    for cells in inner_rows:
        if names_an_image:
            is_row = len(cells) > 1 and any(is_image_name(cell.strip(' "')) for cell in cells)
        else:
            is_row = len(cells) >= width
        if is_row:
            raise DfcError(
                f"{table}, line {record.line}: a quote is not closed, so the rows below would be lost in its cell. "
                "Close it or delete it."
            )
