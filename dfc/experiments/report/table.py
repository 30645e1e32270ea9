"""A table as tidy numbers, and its arrangement into panes of printable cells."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import pandas as pd

from dfc.experiments.report.labels import label, rank

_NOISE = 1e-9  # of floating point, which must not pass for a change
PRINTED_METRICS = ("fpr95", "auroc", "oscr", "accuracy", "false_alarms", "shift_auroc")
PAIRED = "Changes are paired by seed, with 95% t intervals; bold ones exclude zero."
NOT_SET = "not set"
_CHOSEN = "† marks the variant with the highest validation accuracy."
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
    rows: list[tuple[list[str], list[Cell]]]  # a row's name, after its group's if there are groups; and its cells
    n: int  # seeds in a cell that does not say otherwise

    @property
    def seeds(self) -> str:
        """In words."""
        return f"n = {self.n} seed{'s' * (self.n != 1)}" if self.n else "not run"

    @cached_property
    def quotes_published(self) -> bool:
        return any(cell.published for _, cells in self.rows for cell in cells)


class Difference(NamedTuple):
    """A setting in which the two sides of a comparison differ, as it is printed."""

    comparison: str
    setting: str
    own: str
    baseline: str

    def __str__(self) -> str:
        if NOT_SET in (self.own, self.baseline):
            side, value = ("baseline", self.baseline) if self.own == NOT_SET else ("method", self.own)
            return f"only the {side} has {self.setting} ({value})"
        return f"{self.setting} is {self.own}, against {self.baseline}"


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


def figure_cell(column: str) -> Callable[[Row], Cell]:
    """Prints one column of a row."""
    return lambda row: Cell(f"{row[column]:.1f}") if pd.notna(row[column]) else Cell()


def change_cell(row: Row, digits: int = 1) -> Cell:
    """A paired difference with its interval."""
    if pd.isna(row["mean"]):
        return Cell()
    mean, low, high = (signed(row[key], digits) for key in ("mean", "low", "high"))
    if row["n"] < 2:
        return Cell(mean, note="no interval")
    return Cell(mean, f"[{low}, {high}]", bold=excludes_zero(row))


def signed(change: float, digits: int = 1) -> str:
    """With a plus or a true minus."""
    return f"{change:+z.{digits}f}".replace("-", "−")


def excludes_zero(row: Row) -> bool:
    """Whether a change has an interval, and that lies to one side of zero."""
    return row["low"] > _NOISE or row["high"] < -_NOISE


@dataclass(frozen=True)
class Table:
    """Each row of `data` is one cell, placed by its values under `pane_keys`, `rows` and `columns`.

    With `parts`, it is several cells side by side, each under its own heading. A true `chosen` gets a dagger.
    """

    name: str
    title: str
    caption: str
    data: pd.DataFrame
    rows: list[str]
    columns: list[str]
    pane_keys: list[str] = field(default_factory=list)
    cell: Callable[[Row], Cell] = mean_cell
    parts: Mapping[str, Callable[[Row], Cell]] = field(default_factory=dict)
    source: str = ""  # of the published figures
    metrics: Collection[str] = PRINTED_METRICS  # the CSV file has all
    is_printed: pd.Series | None = None  # for each row of `data`, where that has more than the table prints
    differences: Sequence[Difference] = ()

    @cached_property
    def printed(self) -> pd.DataFrame:
        """The rows of `data` that the panes show."""
        rows = self.data if self.is_printed is None else self.data[self.is_printed]
        return rows[rows["metric"].isin(self.metrics)] if "metric" in rows else rows

    def caption_of(self, panes: list[Pane]) -> str:
        """It explains only the marks that those panes have."""
        has_dagger = any(cell.value.endswith("†") for pane in panes for _, cells in pane.rows for cell in cells)
        quotes = any(pane.quotes_published for pane in panes)
        return self.caption + f" {_CHOSEN}" * has_dagger + f" Published: {self.source}" * quotes

    @cached_property
    def panes(self) -> list[Pane]:
        groups: dict[tuple[str, ...], list[Row]] = {}
        for row in self.printed.to_dict("records"):
            groups.setdefault(_pick(row, self.pane_keys), []).append(row)
        return [self._pane(choice, groups[choice]) for choice in _ordered(self.pane_keys, set(groups))]

    def _pane(self, choice: tuple[str, ...], records: list[Row]) -> Pane:
        most = int(max(row["n"] for row in records))
        makers = list(self.parts.values()) or [self.cell]
        cells = {}
        for row in records:
            made = [make(row) for make in makers]
            if row.get("chosen") is True:
                made[0] = replace(made[0], value=f"{made[0].value}†")
            *others, last = made
            note = ", ".join(filter(None, [last.note, f"n={row['n']:.0f}" if row["n"] not in (0, most) else ""]))
            cells[_pick(row, self.rows), _pick(row, self.columns)] = [*others, replace(last, note=note)]
        rows = _ordered(self.rows, {row for row, _ in cells})
        columns = _ordered(self.columns, {column for _, column in cells})
        header = []
        for depth, key in enumerate(self.columns, start=1):
            spans = groupby(path[:depth] for path in columns)
            header.append([(label(key, path[-1]), len(makers) * len(list(span))) for path, span in spans])
        if self.parts:
            header.append([(name, 1) for _ in columns for name in self.parts])
        blank = [Cell()] * len(makers)
        body = [(self._names(row), [cell for at in columns for cell in cells.get((row, at), blank)]) for row in rows]
        return Pane(list(map(label, self.pane_keys, choice)), header, body, most)

    def _names(self, row: tuple[str, ...]) -> list[str]:
        """Of more than two keys, the last that has a value names the row, and those before it name its group."""
        names = list(map(label, self.rows, row))
        if len(names) <= 2:
            return names
        *group, name = filter(None, names)
        return [", ".join(group), name]


def _pick(row: Row, keys: list[str]) -> tuple[str, ...]:
    return tuple(row[key] for key in keys)


def _ordered(keys: list[str], paths: set[tuple[str, ...]]) -> list[tuple[str, ...]]:
    return sorted(paths, key=lambda path: list(map(rank, keys, path)))
