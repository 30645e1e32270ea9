"""`dfc report`: from run folders to tables and a page."""

import sys
from pathlib import Path

from dfc.cli.parsing import Parser
from dfc.errors import DfcError
from dfc.experiments.found import find_runs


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
    found = find_runs(args.runs)
    nearest = next(path for path in (args.out, *args.out.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise DfcError(f"{nearest} is a file, so the report cannot go in {args.out}. Choose another --out.")

    # Imported late, so that a mistake need not wait for pandas and matplotlib.
    from dfc.experiments.report import write_report
    from dfc.experiments.study import read_study

    study = read_study(found)
    for note in study.notes:
        print(f"Note: {note}", file=sys.stderr)
    tables = write_report(study, args.out, args.title)
    print(f"Runs: {len(study.runs)}. Tables: {', '.join(table.name for table in tables)}.")
    print(args.out / "index.html")
    return 0
