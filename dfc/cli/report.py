"""`dfc report`: from run folders to tables and a page."""

import sys
from pathlib import Path

from dfc.cli.parsing import Parser


def main(argv: list[str]) -> int:
    """Run the command, and return its exit status."""
    parser = Parser(
        prog="dfc report",
        description="Turn finished runs into tables (Markdown, CSV, LaTeX) and one self-contained index.html.",
    )
    add = parser.add_argument
    add("runs", nargs="*", type=Path, default=[Path("runs")], help="folders with runs at any depth (default: runs)")
    add("--out", type=Path, default=Path("report"), metavar="DIR", help="default: report")
    add("--title", default="Results across seeds", help="the page's heading")
    args = parser.parse_args(argv)

    # Imported late, so that --help need not wait for pandas and matplotlib.
    from dfc.experiments.report import write_report
    from dfc.experiments.study import load_study

    study = load_study(args.runs)
    for note in study.notes:
        print(f"Note: {note}", file=sys.stderr)
    tables = write_report(study, args.out, args.title)
    print(f"Runs: {len(study.runs)}. Tables: {', '.join(table.name for table in tables)}.")
    print(args.out / "index.html")
    return 0
