"""Tables as Markdown and LaTeX. Every name is escaped, since users choose them."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from dfc.experiments.report.table import Cell, Pane, Table

_LINES_ON_A_PAGE, _LETTERS_ON_A_LINE = 40, 80  # at 9 pt, in the article class and beside a caption
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # after \\ these would start an option
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "→": r"$\to$", "′": "$'$", "√": r"$\surd$"}
    | {"…": r"\ldots{}", "−": "$-$", "↓": r"$\downarrow$", "↑": r"$\uparrow$", "†": r"$^\dagger$"}
    | {"–": "--", "\n": " ", "\r": " "}
)


def escape_markdown(text: str) -> str:
    """One line that renders as that text."""
    # An underscore inside a word is plain text, and names are full of them.
    return re.sub(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def escape_latex(text: str) -> str:
    """Text that typesets as it is."""
    return text.translate(_LATEX)


def _cell(cell: Cell, escape: Callable[[str], str], bold: str) -> str:
    value = bold % escape(cell.value) if cell.bold else escape(cell.value)
    extras = [cell.spread, cell.published and f"({cell.published})", cell.note and f"[{cell.note}]"]
    return " ".join([value, *map(escape, filter(None, extras))])


def _legend(pane: Pane) -> str:
    return f"{', '.join([*pane.choice, pane.seeds])}{'; published figures in parentheses' * pane.quotes_published}."


def to_markdown(table: Table) -> str:
    """A heading, then a table for each pane."""

    def line(cells: list[str]) -> str:
        return f"| {' | '.join(cells)} |"

    lines = [f"## {table.title}", "", escape_markdown(table.caption_of(table.panes))]
    for pane in table.panes:
        levels = [[text for text, span in level for _ in range(span)] for level in pane.header]
        heads = [escape_markdown(", ".join(filter(None, path))) for path in zip(*levels, strict=True)]
        stubs = len(pane.rows[0][0])
        lines += ["", f"**{escape_markdown(_legend(pane))}**", "", line([""] * stubs + heads)]
        lines.append(line([":--"] * stubs + ["--:"] * len(heads)))
        for names, cells in pane.rows:
            lines.append(line([*map(escape_markdown, names), *(_cell(c, escape_markdown, "**%s**") for c in cells)]))
    if table.differences:
        lines += [
            "",
            "**The settings that differ.**",
            "",
            line(["", "Setting", "Method", "Baseline"]),
            line([":--"] * 4),
        ]
        lines += [line(list(map(escape_markdown, difference))) for difference in table.differences]
    return "\n".join(lines) + "\n"


def to_latex(table: Table) -> str:
    """A float for each pane, at 9 pt, labelled by the table's name and the pane's choices. A long one is continued."""
    lines = [r"% Needs \usepackage{booktabs,graphicx}"]
    labels: list[str] = []
    floats = [(pane, page, part) for pane in table.panes for page, part in enumerate(_floats(table, pane))]
    for number, (pane, page, part) in enumerate(floats, start=1):
        name = re.sub(r"[^a-z0-9]+", "-", " ".join(pane.choice).lower()).strip("-")
        labels.append(f"{name}-{number}" if name in labels else name)
        caption = f"{table.title}{', continued' * bool(page)}: {_legend(pane)} {table.caption_of([pane])}"
        headings = [
            [rf"\multicolumn{{{span}}}{{c}}{{{escape_latex(text)}}}" for text, span in row] for row in pane.header
        ]
        lines += [
            r"\begin{table}[htbp]\centering",
            rf"\caption{{{escape_latex(caption)}}}",
            rf"\label{{{':'.join(filter(None, ['tab', table.name, labels[-1]]))}}}",
            r"\fontsize{9}{10}\selectfont",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'r' * len(pane.rows[0][1])}}}\toprule",
            *(_latex_row(["", *row]) for row in headings),
            r"\midrule",
            *part.rows,
            r"\bottomrule\end{tabular}}",
            *(rf"\par\smallskip\raggedright {escape_latex(note)}" for note in part.notes),
            r"\end{table}",
            r"\clearpage" if number % 12 == 0 else "",  # LaTeX can hold back only so many floats
        ]
    return "\n".join(lines)


@dataclass
class _Float:
    """As much of a pane as fits a page."""

    rows: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    group: str = ""  # the latest row's

    def adding(self, group: str, row: list[str], note: str) -> "_Float":
        heading = rf"\multicolumn{{{len(row)}}}{{l}}{{\emph{{{escape_latex(group)}}}}}"
        rows = [_latex_row([heading])] if group != self.group and group else []
        notes = [note] if note and note not in self.notes else []
        return _Float([*self.rows, *rows, _latex_row(row)], self.notes + notes, group)

    @property
    def lines(self) -> int:
        return len(self.rows) + sum(1 + len(note) // _LETTERS_ON_A_LINE for note in self.notes)


def _floats(table: Table, pane: Pane) -> Iterator[_Float]:
    current = _Float()
    for (*groups, name), cells in pane.rows:
        group = "".join(groups)
        row = [
            r"\quad " * bool(group) + escape_latex(name),
            *(_cell(one, escape_latex, r"\textbf{%s}") for one in cells),
        ]
        entry = (group, row, _settings_note(table, group))
        if current.rows and current.adding(*entry).lines > _LINES_ON_A_PAGE:
            yield current
            current = _Float()
        current = current.adding(*entry)
    yield current


def _settings_note(table: Table, group: str) -> str:
    """How the two sides of a group of rows differ."""
    is_named = "comparison" in table.rows  # several comparisons share the table
    own = [one for one in table.differences if not is_named or group.startswith(f"{one.comparison}, ")]
    return f"{own[0].comparison}: {'; '.join(map(str, own))}." if own else ""


def _latex_row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"
