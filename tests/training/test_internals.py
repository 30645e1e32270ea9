"""Lightning's private names are used in one file, and the installed Lightning has them."""

import ast
import importlib
import inspect
import tomllib
from pathlib import Path

import lightning
from lightning.pytorch import Trainer
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[2]
INTERNALS = ROOT / "dfc/training/internals.py"


def private_names(source):
    """Those that it defines, imports, or reaches for on any object."""
    fields = {ast.Attribute: "attr", ast.FunctionDef: "name", ast.alias: "name"}
    names = {getattr(node, fields[type(node)]) for node in ast.walk(ast.parse(source)) if type(node) in fields}
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


def lightnings_names(module):
    """The private names of the Trainer and its loops, and of those classes of Lightning that the module extends."""
    trainer = Trainer(logger=False, accelerator="cpu")
    names = {name for part in (trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop) for name in dir(part)}
    for _, own in inspect.getmembers(module, inspect.isclass):
        for base in own.__mro__ if own.__module__ == module.__name__ else []:
            if base.__module__.startswith("lightning."):
                names |= private_names(inspect.getsource(base))
    return names


def test_no_other_file_uses_them():
    users = [file for file in ROOT.glob("dfc/**/*.py") if "from lightning.pytorch" in file.read_text("utf-8")]
    found = {}
    for file in users:
        module = importlib.import_module(".".join(file.relative_to(ROOT).with_suffix("").parts))
        if used := private_names(file.read_text("utf-8")) & lightnings_names(module):
            found[file] = used
    assert found == {INTERNALS: private_names(INTERNALS.read_text("utf-8"))}


def test_the_next_minor_release_is_kept_out():
    declared = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"])
    (allowed,) = (requirement.specifier for requirement in declared if requirement.name == "lightning")
    tested = Version(lightning.__version__)
    assert tested in allowed and f"{tested.major}.{tested.minor + 1}" not in allowed
