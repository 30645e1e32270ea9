"""Whatever a flag is given, a command works or says what is wrong: it never ends in a traceback.

Each flag gets a few values, drawn by its name. ODD_VALUES=all gives it every one.
"""

import os
import random
import shutil
import warnings
from pathlib import Path

import pytest
from huggingface_hub import constants

from dfc.cli import parsing
from dfc.cli.main import main
from dfc.errors import UsageError
from dfc.training.command import Command
from dfc.training.layering import split_flags

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

ODD = ["-1", "0", "33", "0.5", "1e-25", "nan", ".inf", "", "x", ".", "[]", "{a: 1}", "null"]
MULTIPLY_THE_WORK = ("devices", "num_nodes", "num_workers", "max_epochs", "min_epochs")  # rightly, given 33
DRAWN = 2


@pytest.fixture(autouse=True)
def _no_hub(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def faults(arguments, flags, capsys):
    found = []
    capsys.readouterr()
    for flag in flags:
        values = [value for value in ODD if value != "33" or not flag.endswith(MULTIPLY_THE_WORK)]
        for value in values if os.environ.get("ODD_VALUES") == "all" else random.Random(flag).sample(values, DRAWN):
            try:
                with warnings.catch_warnings():
                    status = main([*map(str, arguments), f"{flag}={value}"])
            except SystemExit as ending:
                status = ending.code
            except Exception as error:
                status = repr(error)[:200]
            if (status, "Error: " in capsys.readouterr().err) not in ((0, False), (1, True), (2, True)):
                found.append(f"{flag}={value}: {status}")
    assert flags
    return found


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
def test_fit(program, capsys, section, options):
    brief = ["--trainer.limit_train_batches=1", "--ood.detectors=[df_knn]", f"--ood.enabled={section == 'ood'}"]
    flags = program.flags(*brief, *(["--data.target_domain=fog"] if "dataset" in options else []), **options)
    keys = keys_of(flags, section)
    if options:
        keys = sorted(set(keys) - set(keys_of(program.flags(), section)))
    if not section:
        keys += ["--trainer", "--model", "--data", "--ood", "--config", "--ckpt_path", "--resume", "--run_name"]
    assert not faults(["fit", *flags], keys, capsys)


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
        "guard calibrate run images --out=new --overwrite",
        "guard export run --false-alarm-rate=0.001",
        "data check images",
        "report run",
        "evaluate run",
        "sweep --datasets eurosat --dry-run",
        "dashboard --dry-run",
    ],
)
def test_the_other_commands(program, finished_run, capsys, monkeypatch, line):
    Path("images").symlink_to(program.shared / "shapes")
    shutil.copytree(finished_run, "run")
    command = line.split()
    flags = flags_of(command, monkeypatch)
    if line.startswith(("guard fit", "data audit")):
        command += [f"--{name.replace('_', '-')}={value}" for name, value in program.filter.items()]
    assert not faults(command, flags, capsys)


@pytest.mark.parametrize(
    "flag",
    [
        *("--trainer.val_check_interval=0", "--trainer.val_check_interval=33", "--trainer.accumulate_grad_batches=0"),
        *("--trainer.check_val_every_n_epoch=0", "--model.backbone=null", "--model.temperature=null"),
        *("--data.batch_size=null", "--model.base_temperature=0", "--model.projection_width=-1"),
    ],
)
def test_a_refusal_names_its_setting(program, refused, flag):
    message = refused("fit", *program.flags("--ood.enabled=false", flag, method="supcon"))
    assert flag.partition(".")[2].partition("=")[0] in message
