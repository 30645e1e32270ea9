"""`dfc check`: whether this machine is fit for runs."""

from collections import Counter

from dfc.cli.parsing import Parser
from dfc.errors import UsageError, suggestion


def main(argv: list[str]) -> int:
    """Run the command, and return its exit status."""
    parser = Parser(
        prog="dfc check",
        description="Check this machine's GPUs, shared memory, process groups, weights, W&B account and folders, "
        "and print a result for each. The exit status is 1 if any check has FAILED.",
    )
    parser.add_argument(
        "checks",
        nargs="*",
        help="any of devices shm collective scores throughput weights wandb data cache (default: all)",
    )
    names = parser.parse_args(argv).checks
    from dfc.experiments.checkup import CHECKS, run_checks

    for name in names:
        if name not in CHECKS:
            raise UsageError(f"There is no check {name!r}.{suggestion(name, CHECKS)} They are {', '.join(CHECKS)}.")
    verdicts: Counter[str] = Counter()
    for name, result in run_checks(names or list(CHECKS)):
        verdicts[result.verdict] += 1
        print(f"{result.verdict:<8} {name:<11} {' '.join(result.detail.splitlines())}", flush=True)
    print("In all:", ", ".join(f"{verdict} {count}" for verdict, count in verdicts.items()))
    return int("FAILED" in verdicts)
