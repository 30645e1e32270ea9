"""`dfc`, `lightning` and `python -m dfc`. A command's libraries are imported only when it is called."""

import codecs
import gc
import importlib
import importlib.util
import io
import logging
import os
import sys
from collections.abc import Sequence
from types import ModuleType

import dfc
from dfc.common.job import run_as_rank
from dfc.errors import DfcError, UsageError, suggestion

_TRAINER_COMMANDS = {
    "fit": "train, then evaluate the best checkpoint",
    "validate": "validation accuracy and OOD curves of a checkpoint",
    "test": "evaluate a checkpoint on the test data",
    "predict": "verdicts for images, from a run's guard",
}
_OTHER_COMMANDS = {
    "evaluate": "score finished runs again, from their stored features",
    "data": "list, fetch, check or audit datasets",
    "guard": "fit a guard, score with it, find new classes and add them",
    "sweep": "run a grid of configs, methods and seeds",
    "report": "tables and an HTML page from run folders",
    "dashboard": "create the W&B workspace that compares seeds",
    "check": "check this machine's GPUs, W&B account and folders",
}
_PLAIN_SIGNS = {"↓": "v", "↑": "^", "→": "->", "±": "+/-", "×": "x", "–": "-", "−": "-", "≤": "<=", "≥": ">="}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    command, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
    _show_messages()
    _print_in_any_encoding()
    if command in _TRAINER_COMMANDS:
        return run_as_rank(lambda: _run(command, arguments))
    if command in _OTHER_COMMANDS:
        return _run(command, arguments)
    return _answer_without_command(command)


def _run(command: str, arguments: list[str]) -> int:
    try:
        if command in _TRAINER_COMMANDS:
            return _imported("dfc.cli.trainer").main(command, arguments)
        return _imported(f"dfc.cli.{command}").main(arguments)
    except UsageError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(2) from None  # as argparse ends
    except (DfcError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:  # as where only the runtime for exported guards is installed
        if importlib.util.find_spec("torch") is not None:
            raise
        print(
            f"Error: this command needs {error.name}. The runtime only scores exported guards (.onnx). Install all "
            "of dfc for the rest: `pip install .` in its folder.",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        return 130


def _imported(name: str) -> ModuleType:
    """With the garbage collector paused, which would spend a fifth of the start on objects that all last."""
    if name in sys.modules or "torch" in sys.modules:  # a program that calls `main` keeps its own collector
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _answer_without_command(command: str) -> int:
    if command == "--version":
        print(dfc.__version__)
        return 0
    lines = [f"  {name:<10} {purpose}" for name, purpose in (_TRAINER_COMMANDS | _OTHER_COMMANDS).items()]
    usage = "\n".join(["usage: dfc COMMAND [--help]    (`lightning` is the same program)", "", *lines])
    if command in ("-h", "--help"):
        print(usage)
        return 0
    hint = suggestion(command, [*_TRAINER_COMMANDS, *_OTHER_COMMANDS]) or f"\n{usage}"
    print(f"Error: there is no command {command!r}.{hint}" if command else usage, file=sys.stderr)
    return 2


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def _show_messages() -> None:
    """Once, not once for each rank."""
    is_first = all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))
    logger = logging.getLogger("dfc")
    logger.handlers, logger.propagate = [_Messages()], False
    logger.setLevel(logging.INFO if is_first else logging.ERROR)


def _print_in_any_encoding() -> None:
    """Redirected output on Windows, and a batch job in an old locale, lack the tables' signs and many class names."""
    codecs.register_error("dfc", _spell_out)
    if isinstance(sys.stdout, io.TextIOWrapper) and (sys.stdout.errors == "strict" or sys.stdout.encoding != "utf-8"):
        sys.stdout.reconfigure(errors="dfc")


def _spell_out(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    sign = error.object[error.start]
    return _PLAIN_SIGNS.get(sign, sign.encode("ascii", "backslashreplace").decode()), error.start + 1
