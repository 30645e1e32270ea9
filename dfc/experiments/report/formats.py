"""Tables as Markdown and LaTeX. Every name is escaped, since users choose them."""

import re
from collections.abc import Callable

from dfc.experiments.report.table import Cell, Pane, Table

_ROWS_ON_A_PAGE = 36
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
        heads = [escape_markdown(", ".join(path)) for path in zip(*levels, strict=True)]
        lines += ["", f"**{escape_markdown(_legend(pane))}**", "", line([""] * len(table.rows) + heads)]
        lines.append(line([":--"] * len(table.rows) + ["--:"] * len(heads)))
        for names, cells in pane.rows:
            lines.append(line([*map(escape_markdown, names), *(_cell(c, escape_markdown, "**%s**") for c in cells)]))
    return "\n".join(lines) + "\n"


def to_latex(table: Table) -> str:
    """A float for each pane, labelled by the table's name and the pane's choices."""

    def line(cells: list[str]) -> str:
        return " & ".join(cells) + r" \\"

    lines = [r"% Needs \usepackage{booktabs,graphicx}"]
    labels: list[str] = []
    starts = [(pane, start) for pane in table.panes for start in range(0, len(pane.rows), _ROWS_ON_A_PAGE)]
    for number, (pane, start) in enumerate(starts, start=1):
        rows = pane.rows[start : start + _ROWS_ON_A_PAGE]
        name = re.sub(r"[^a-z0-9]+", "-", " ".join(pane.choice).lower()).strip("-")
        labels.append(f"{name}-{number}" if name in labels else name)
        caption = f"{table.title}{', continued' * bool(start)}: {_legend(pane)} {table.caption_of([pane])}"
        lines += [
            r"\begin{table}[htbp]\centering",
            rf"\caption{{{escape_latex(caption)}}}",
            rf"\label{{{':'.join(filter(None, ['tab', table.name, labels[-1]]))}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{'l' * len(table.rows)}{'r' * len(pane.rows[0][1])}}}\toprule",
            *(
                line(
                    [""] * len(table.rows)
                    + [rf"\multicolumn{{{span}}}{{c}}{{{escape_latex(text)}}}" for text, span in level]
                )
                for level in pane.header
            ),
            r"\midrule",
            *(
                line([*map(escape_latex, names), *(_cell(cell, escape_latex, r"\textbf{%s}") for cell in cells)])
                for names, cells in rows
            ),
            r"\bottomrule\end{tabular}}\end{table}",
            r"\clearpage" if number % 12 == 0 else "",  # LaTeX can hold back only so many floats
        ]
    return "\n".join(lines)
