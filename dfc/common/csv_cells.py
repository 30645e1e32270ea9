"""Keeping users' text as text when a CSV file is opened in a spreadsheet."""

from typing import TypeVar

Cell = TypeVar("Cell")

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def as_cell(value: Cell) -> Cell | str:
    """A leading apostrophe stops text from being run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip("' ").startswith(_FORMULA_STARTS) else value


def from_cell(text: str) -> str:
    """The reverse of `as_cell`."""
    return text[1:] if as_cell(text[1:]) == text != "" else text
