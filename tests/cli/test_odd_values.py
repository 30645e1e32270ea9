"""Whatever a flag is given, a command works or says what is wrong with it, and spares the user's files.

Each command first runs without any odd value and must succeed, so a refusal can only be the odd value's doing. Each
flag then gets a few values, drawn by its name. ODD_VALUES=all gives it every one.
"""

import os
import random
import re
import shutil
import warnings
from pathlib import Path

import pytest
from huggingface_hub import constants

from dfc.cli import parsing
from dfc.cli.main import main
from dfc.errors import DfcError, UsageError
from dfc.training.command import Command
from dfc.training.layering import split_flags
from tests.support import write_classes

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

ODD = ["-1", "0", "33", "0.5", "1e-25", "nan", ".inf", "", "x", ".", "[]", "{a: 1}", "null"]
MULTIPLY_THE_WORK = ("devices", "num_nodes", "num_workers", "max_epochs", "min_epochs")  # rightly, given 33
DRAWN = 2
USERS_FILE = "x"


@pytest.fixture(autouse=True)
def _no_hub(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def run_command(arguments, capsys):
    """The exit status or the exception, and what was printed from `Error: ` on."""
    capsys.readouterr()
    try:
        with warnings.catch_warnings():
            status = main(list(map(str, arguments)))
    except SystemExit as ending:
        status = ending.code
    except Exception as error:
        status = repr(error)[:200]
    return status, "".join(capsys.readouterr().err.partition("Error: ")[1:])


def values_for(flag):
    values = [value for value in ODD if value != "33" or not flag.endswith(MULTIPLY_THE_WORK)]
    if os.environ.get("ODD_VALUES") == "all":
        return values
    return [USERS_FILE, "."] if flag in ("--out", "--html") else random.Random(flag).sample(values, DRAWN)


def names_its_cause(message, flag, value):
    """Whether it has the value, or a word of the flag's name."""
    words = [word for word in re.split(r"[-_]", flag.rpartition(".")[2]) if len(word) > 2] or [flag.rpartition(".")[2]]
    has_value = value and re.search(rf"(?<![\w.]){re.escape(value)}(?!\w)", message)
    return has_value or any(word.removesuffix("s") in message.lower() for word in words)


def faults(arguments, flags, capsys):
    assert flags and run_command(arguments, capsys) == (0, ""), "the control run must succeed"
    found = []
    for flag in flags:
        for value in values_for(flag):
            Path(USERS_FILE).write_text("mine")
            status, message = run_command([*arguments, f"{flag}={value}"], capsys)
            is_refused = status in (1, 2) and message and names_its_cause(message, flag, value)
            if not is_refused and (status, message) != (0, ""):
                found.append(f"{flag}={value}: {status} {message}")
            if Path(USERS_FILE).read_text() != "mine":
                found.append(f"{flag}={value} replaced the user's file")
    return found


def crash(out):
    raise ValueError(out)


def refuse_vaguely(out):
    raise DfcError("Something is wrong")


@pytest.mark.parametrize("write", [crash, refuse_vaguely, lambda out: out.is_file() and out.write_text("dfc's")])
def test_a_traceback_a_vague_error_and_a_replaced_file_are_faults(monkeypatch, capsys, write):
    def command(arguments):
        for argument in arguments:
            write(Path(argument.removeprefix("--out=")))
        return 0

    monkeypatch.setattr("dfc.cli.check.main", command)
    assert faults(["check"], ["--out"], capsys)


def keys_of(flags, section):
    values = Command("fit", split_flags(flags)).settings().values
    return [f"--{key}" for key in values if (key.partition(".")[0] if "." in key else "") == section]


@pytest.mark.parametrize(
    ("section", "options"),
    [
        *((section, {}) for section in ("", "trainer", "model", "data", "ood", "wandb")),
        ("model", {"method": "supcon"}),
        ("model", {"method": "insure"}),
        ("data", {"dataset": "domain_folder", "method": "erm"}),
    ],
)
def test_fit_takes_or_refuses_an_odd_value_for_every_flag(program, capsys, section, options):
    brief = ["--trainer.limit_train_batches=1", "--ood.detectors=[df_knn]", f"--ood.enabled={section == 'ood'}"]
    flags = program.flags(*brief, *(["--data.target_domain=fog"] if "dataset" in options else []), **options)
    keys = keys_of(flags, section)
    if options:
        keys = sorted(set(keys) - set(keys_of(program.flags(), section)))
    if not section:
        keys += ["--trainer", "--model", "--data", "--ood", "--config", "--ckpt_path", "--resume", "--run_name"]
    assert not (found := faults(["fit", *flags], keys, capsys)), "\n".join(found)


def flags_of(command, monkeypatch):
    """Those that take a value, from the parser that the command builds."""
    seen = []

    def note(parser, *_):
        for word in command[1:]:
            choices = [action.choices for action in parser._actions if isinstance(action.choices, dict)]
            parser = choices[0][word] if choices else parser
        seen.extend(
            action.option_strings[-1] for action in parser._actions if action.option_strings and action.nargs != 0
        )
        raise UsageError

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(parsing.Parser, "parse_known_args", note)
        main(list(map(str, command)))
    return seen


@pytest.mark.parametrize(
    "line",
    [
        "guard fit images --out=new --overwrite",
        "guard evaluate run images",
        "guard score run images/class0",
        "guard discover run images/class0",
        "guard update run images --out=new --overwrite",
        "data audit images",
        "guard calibrate run site --out=new --overwrite",
        "guard export run",
        "data check images",
        "report run",
        "evaluate run",
        "sweep --datasets eurosat --dry-run",
        "dashboard --dry-run",
    ],
)
def test_a_command_takes_or_refuses_an_odd_value_for_every_flag(program, finished_run, capsys, monkeypatch, line):
    Path("images").symlink_to(program.shared / "shapes")
    shutil.copytree(finished_run, "run")
    write_classes("site", each=20, seed=7)
    command = line.split()
    flags = flags_of(command, monkeypatch)
    if line.startswith(("guard fit", "data audit")):
        command += [f"--{name.replace('_', '-')}={value}" for name, value in program.filter.items()]
    if line.startswith("sweep"):  # each value that is taken has the networks timed
        command += ["--model.backbone=test_resnet", "--data.image_size=32"]
        command += [f"--ood.{name}={value}" for name, value in program.filter.items()]
    assert not (found := faults(command, flags, capsys)), "\n".join(found)


@pytest.mark.parametrize(
    "flag",
    [
        *("--trainer.val_check_interval=0", "--trainer.val_check_interval=33", "--trainer.accumulate_grad_batches=0"),
        *("--trainer.check_val_every_n_epoch=0", "--model.backbone=null", "--model.temperature=null"),
        *("--data.batch_size=null", "--model.base_temperature=0", "--model.projection_width=-1"),
    ],
)
def test_fit_names_the_setting_that_it_refuses(program, refused, flag):
    message = refused("fit", *program.flags("--ood.enabled=false", flag, method="supcon"))
    assert flag.partition(".")[2].partition("=")[0] in message
