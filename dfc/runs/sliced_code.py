"""What the runs of 0.2.0 hashed of a user's code. It serves only to recognise their digests."""

import ast
import importlib.util
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from dfc.runs.sources import package_of, source_of, without_docstrings


def sliced_code_of(class_path: str) -> list[str]:
    """The statements that a class names, in its file and in the user's files that it imports."""
    module, _, name = class_path.rpartition(".")
    code, seen, waiting = [name], set(), [(module, name)]
    while waiting:
        if (wanted := waiting.pop(0)) in seen or (spec := source_of(wanted[0], module)) is None:
            continue
        seen.add(wanted)
        file = Path(str(spec.origin))
        statements = _used_statements(ast.parse(file.read_bytes()).body, wanted[1])
        package = package_of(wanted[0], file)
        for node in (node for statement in statements for node in ast.walk(statement)):
            if isinstance(node, ast.Import):
                waiting += [(alias.name, "*") for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                    waiting += [(origin, alias.name) for alias in node.names]
                    waiting += [(f"{origin}.{alias.name}", "*") for alias in node.names]  # it may be a module
        code += [ast.unparse(without_docstrings(statement)) for statement in statements]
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
