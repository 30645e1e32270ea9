"""`dfc evaluate`: finished runs, scored again from their stored features."""

import sys
from itertools import islice
from pathlib import Path

from dfc.cli.parsing import Parser
from dfc.errors import DfcError, UsageError

_OWN_FLAGS = ("-h", "--help", "--device", "--data.path", "--data.image_root")


def main(argv: list[str]) -> int:
    """Run the command, and return its exit status."""
    parser = Parser(
        prog="dfc evaluate",
        usage="dfc evaluate RUNS... [--ood.* VALUE]... [--config FILE]",
        description="Score finished runs again, in place, from their stored features. The earlier result is kept.",
        epilog="Each run keeps its own settings, except those given: any --ood.* flag of `lightning fit --help`, or "
        "the `ood` section of a --config file.",
        allow_abbrev=False,
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUNS", help="runs, or folders with runs at any depth")
    parser.add_argument("--device", help="default: cuda if there is one, else cpu")
    parser.add_argument("--data.path", metavar="PATH", help="where the dataset is now, if features must be computed")
    parser.add_argument("--data.image_root", metavar="DIR", help="where the images of a CSV or a list are now")
    ours, theirs = _split(argv)
    arguments = parser.parse_args(ours)
    _refuse_spaced_lists(argv, arguments.runs)

    from dfc.evaluation.flags import with_flags
    from dfc.experiments.evaluating import evaluate_again, trained_runs
    from dfc.training.layering import join_flags, split_flags
    from dfc.training.wandb_session import upload_command

    flags = join_flags(split_flags(theirs))
    moved = {key: value for key, value in vars(arguments).items() if key.startswith("data.") and value}
    folders, failed = trained_runs(arguments.runs), 0
    for folder in folders:
        print(f"Evaluating {folder}", flush=True)
        try:
            evaluate_again(folder, with_flags(folder.required_settings(), flags), arguments.device, moved).print()
        except DfcError as error:
            if len(folders) == 1 or isinstance(error, UsageError):
                raise
            print(f"Error: {error}", file=sys.stderr)
            failed += 1
    if len(folders) > 1 and (upload := upload_command({folder.path.parent for folder in folders})):
        print(f"W&B was offline. To upload these runs: {upload}")
    if failed:
        raise DfcError(f"{failed} of {len(folders)} runs could not be evaluated, and keep their earlier results.")
    return 0


def _refuse_spaced_lists(argv: list[str], runs: list[Path]) -> None:
    """Other commands take lists with spaces, but here a second value would pass for a folder of runs."""
    for flag, value, word in zip(argv, argv[1:], argv[2:], strict=False):
        if flag.startswith("--ood.") and "=" not in flag and Path(word) in runs[1:] and not Path(word).exists():
            raise DfcError(
                f"{word} is not a folder. If it belongs to {flag}, write a list: {flag} '[{value}, {word}]'."
            )


def _split(argv: list[str]) -> tuple[list[str], list[str]]:
    """This command's own arguments, and the evaluation's flags, each of which has one value."""
    ours, theirs, words = [], [], iter(argv)
    for word in words:
        if word.startswith("-") and word.partition("=")[0] not in _OWN_FLAGS:
            theirs += [word] if "=" in word else [word, *islice(words, 1)]
        else:
            ours.append(word)
    return ours, theirs
