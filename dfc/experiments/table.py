"""A table as tidy numbers, and its arrangement into panes of printable cells."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import pandas as pd

from dfc.experiments.labels import label, rank

PRINTED_METRICS = ["fpr95", "auroc"]
Row = dict[str, Any]


@dataclass(frozen=True)
class Cell:
    """What is printed for one figure."""

    value: str = "–"
    spread: str = ""
    note: str = ""
    published: str = ""
    bold: bool = False


@dataclass(frozen=True)
class Pane:
    """One printed grid of a table."""

    choice: list[str]  # a label for each of the table's pane keys
    header: list[list[tuple[str, int]]]  # a line per column key: labels and the columns that each spans
    rows: list[tuple[list[str], list[Cell]]]
    n: int  # seeds in a cell that does not say otherwise

    @cached_property
    def quotes_published(self) -> bool:
        return any(cell.published for _, cells in self.rows for cell in cells)


def mean_cell(row: Row, digits: int = 1, spread: str = "sd") -> Cell:
    """A mean with its spread, and any published figure."""
    published = row.get("published")
    return Cell(
        value=f"{row['mean']:.{digits}f}",
        spread=f"±{row[spread]:.{digits}f}" if pd.notna(row[spread]) else "",
        note=row.get("note", ""),
        published=f"{published:.1f}" if pd.notna(published) else "",
        bold=row.get("best", False),
    )


@dataclass(frozen=True)
class Table:
    """Each row of `data` is one cell, placed by its values under `pane_keys`, `rows` and `columns`."""

    name: str
    title: str
    caption: str
    data: pd.DataFrame
    rows: list[str]
    columns: list[str]
    pane_keys: list[str] = field(default_factory=list)
    cell: Callable[[Row], Cell] = mean_cell

    @cached_property
    def panes(self) -> list[Pane]:
        shown = self.data[self.data["metric"].isin(PRINTED_METRICS)] if "ood_kind" in self.data else self.data
        groups: dict[tuple[str, ...], list[Row]] = {}
        for row in shown.to_dict("records"):
            groups.setdefault(_pick(row, self.pane_keys), []).append(row)
        return [self._pane(choice, groups[choice]) for choice in _ordered(self.pane_keys, set(groups))]

    def _pane(self, choice: tuple[str, ...], records: list[Row]) -> Pane:
        most = max(row["n"] for row in records)
        cells = {}
        for row in records:
            cell = self.cell(row)
            note = ", ".join(filter(None, [cell.note, f"n={row['n']}" if row["n"] != most else ""]))
            cells[_pick(row, self.rows), _pick(row, self.columns)] = replace(cell, note=note)
        rows = _ordered(self.rows, {row for row, _ in cells})
        columns = _ordered(self.columns, {column for _, column in cells})
        header = [
            [(label(key, path[-1]), len(list(span))) for path, span in groupby(path[:depth] for path in columns)]
            for depth, key in enumerate(self.columns, start=1)
        ]
        body = [(list(map(label, self.rows, row)), [cells.get((row, at), Cell()) for at in columns]) for row in rows]
        return Pane(list(map(label, self.pane_keys, choice)), header, body, most)


def _pick(row: Row, keys: list[str]) -> tuple[str, ...]:
    return tuple(row[key] for key in keys)


def _ordered(keys: list[str], paths: set[tuple[str, ...]]) -> list[tuple[str, ...]]:
    return sorted(paths, key=lambda path: list(map(rank, keys, path)))
