"""`dfc report`: from run folders to tables and a page."""

import sys
from pathlib import Path

from dfc.cli.parsing import Parser
from dfc.common.outputs import check_folder
from dfc.experiments.report.choices import Choices
from dfc.experiments.report.found import find_runs
from dfc.experiments.report.labels import METRICS


def main(argv: list[str]) -> int:
    """Run the command, and return its exit status."""
    parser = Parser(
        prog="dfc report",
        description="Turn finished runs into tables (Markdown, CSV, LaTeX), PDF figures and one page.",
    )
    add = parser.add_argument
    add("runs", nargs="*", type=Path, default=[Path("runs")], help="folders with runs at any depth (default: runs)")
    add("--out", type=Path, default=Path("report"), metavar="DIR", help="default: report")
    add("--title", default=Choices.title, help="the page's heading")
    add("--baseline", metavar="METHOD", help="what the other methods are compared with (default: ce_resnet, or erm)")
    add("--detectors", nargs="+", default=[], metavar="NAME", help="show only these (default: all that the runs have)")
    chosen = f"print only these, of {', '.join(METRICS)} (default for the comparison: fpr95 accuracy)"
    add("--metrics", nargs="+", default=[], choices=list(METRICS), metavar="NAME", help=chosen)
    add("--no-published", action="store_true", help="leave the papers' figures out of the tables and the charts")
    args = parser.parse_args(argv)
    found = find_runs(args.runs)
    check_folder(args.out, "a report", [])

    # Imported late, so that a mistake need not wait for pandas and matplotlib.
    from dfc.experiments.report.findings import as_lines, findings
    from dfc.experiments.report.study import read_study
    from dfc.experiments.report.writing import study_tables, write_report

    study = read_study(found)
    for note in study.notes:
        print(f"Note: {note}", file=sys.stderr)
    choices = Choices(args.title, args.baseline, args.detectors, args.metrics, shows_published=not args.no_published)
    tables = study_tables(study, choices)
    if study.runs["variant"].nunique() > 1 and not any(table.name == "comparison" for table in tables):
        print(
            "Note: No comparison was made: no run shares its dataset, seed and splits with the baseline.",
            file=sys.stderr,
        )
    answers = findings(study.with_only(choices.detectors), tables)
    write_report(study, tables, answers, choices, args.out)
    print(*as_lines(answers), sep="\n", end="\n" * bool(answers))
    print(f"Runs: {len(study.runs)}. Tables: {', '.join(table.name for table in tables)}.")
    print(args.out / "index.html")
    return 0
