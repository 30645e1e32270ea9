"""Digests of what a config only names: weights files, and the source of the user's own classes."""

import ast
import hashlib
import importlib.util
import json
import subprocess
import sysconfig
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

_NETWORKS = ("model.backbone", "model.teacher", "ood.filter_model")
_WEIGHTS = ("model.weights", "model.teacher_weights", "ood.filter_weights")
_WEIGHTS_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".npy", ".npz")  # in a user's own arguments
_LIBRARIES = ("dfc", "torch", "torchvision", "lightning")  # their versions are recorded instead
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def contents_of(values: Mapping[str, Any]) -> dict[str, str]:
    """For a config by plain key: a digest under each key that names weights or code, if those are at hand."""
    contents = {}
    for key, value in values.items():
        code = [text for path in _own_classes(key, value) for text in _code_of(path)]
        if code:
            contents[key] = _digest(code if isinstance(value, str) else [value, code])
        elif files := _weights_files(key, value):
            contents[key] = _digest([_file_digest(file, file.stat().st_ctime_ns) for file in files])
    return contents


def commits_of(values: Mapping[str, Any]) -> dict[str, str]:
    """The git commit of each class of the user's that has one, with `-dirty` if there are uncommitted changes."""
    commits = {}
    for path in (path for key, value in values.items() for path in _own_classes(key, value)):
        if spec := _source_of(path.rpartition(".")[0]):
            file = Path(str(spec.origin))
            git = ["git", "--no-optional-locks", "-C", str(file.parent)]
            with suppress(OSError, subprocess.CalledProcessError):  # no git, or a file that it does not track
                subprocess.run([*git, "ls-files", "--error-unmatch", file.name], check=True, capture_output=True)
                describe = [*git, "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
                commits[path] = subprocess.run(describe, check=True, capture_output=True, text=True).stdout.strip()
    return commits


def _weights_files(key: str, value: Any) -> list[Path]:
    if not isinstance(value, str) or not key.startswith(("model.", "ood.")):
        return []
    path = Path(value)
    if not (key in _WEIGHTS or path.suffix in _WEIGHTS_SUFFIXES or (key in _NETWORKS and path.is_absolute())):
        return []
    best = path / "checkpoints" / "best.ckpt"  # what a run stands for
    candidates = [best] if best.exists() else [path, *sorted(path.glob("[!.]*"))]
    return [file for file in candidates if file.is_file()]


@cache
def _file_digest(file: Path, changed_at: int) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _own_classes(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, list | dict):
        for inner in value.items() if isinstance(value, dict) else ((key, item) for item in value):
            yield from _own_classes(*inner)
    elif key.endswith("class_path") and isinstance(value, str) and value.partition(".")[0] not in _LIBRARIES:
        yield value


def _code_of(class_path: str) -> list[str]:
    """The statements that a class uses, in its file and in the user's files that it imports.

    Comments, docstrings, layout and the file's other classes do not count, so editing those retrains nothing.
    """
    module, _, name = class_path.rpartition(".")
    code, seen, waiting = [name], set(), [(module, name)]
    while waiting:
        if (wanted := waiting.pop(0)) in seen or (spec := _source_of(wanted[0], module)) is None:
            continue
        seen.add(wanted)
        statements = _used_statements(ast.parse(Path(str(spec.origin)).read_bytes()).body, wanted[1])
        for node in (node for statement in statements for node in ast.walk(statement)):
            if isinstance(node, ast.Import):
                waiting += [(alias.name, "*") for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    origin = importlib.util.resolve_name("." * node.level + (node.module or ""), spec.parent)
                    waiting += [(origin, alias.name) for alias in node.names]
                    waiting += [(f"{origin}.{alias.name}", "*") for alias in node.names]  # it may be a module
            elif isinstance(node, ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
                del node.body[0]
        code += map(ast.unparse, statements)
    return code if seen else []


def _used_statements(body: list[ast.stmt], name: str) -> list[ast.stmt]:
    """Those that define `name` (or all, for `*`) or what it reads, and those that act when the file is imported."""
    single: list[ast.stmt] = []
    for statement in body:
        if isinstance(statement, ast.ImportFrom):
            single += [ast.ImportFrom(statement.module, [alias], statement.level) for alias in statement.names]
        elif not ast.unparse(statement).startswith(("if __name__ ==", "'", '"')):
            single.append(statement)
    names, used = {name}, list[ast.stmt]()
    while (more := [one for one in single if name == "*" or _is_used(one, names)]) != used:
        used = more
        names |= {node.id for statement in used for node in ast.walk(statement) if isinstance(node, ast.Name)}
    return used


def _is_used(statement: ast.stmt, names: Collection[str]) -> bool:
    match statement:
        case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
            return name in names
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name in names
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            return any((alias.asname or alias.name.partition(".")[0]) in {*names, "*"} for alias in aliases)
    return True


def _source_of(module: str, named: str | None = None) -> ModuleSpec | None:
    """A module's source file. Installed packages count only if they hold the module that the config has `named`."""
    package = module.partition(".")[0]
    with suppress(ImportError, ValueError, AttributeError):
        top = None if package in _LIBRARIES else importlib.util.find_spec(package)
        if top and (package == (named or module).partition(".")[0] or not str(top.origin).startswith(_INSTALLED)):
            spec = importlib.util.find_spec(module)
            return spec if spec and str(spec.origin).endswith(".py") else None
    return None


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
