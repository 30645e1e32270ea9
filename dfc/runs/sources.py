"""The user's own source files that a module runs. They are found and read without importing anything."""

import ast
import importlib.util
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

LIBRARIES = ("dfc", "torch", "torchvision", "lightning")  # their versions are recorded instead
_IMPORTERS = ("import_module", "__import__")


def code_of(module: str) -> list[str]:
    """The text of its file and of all the user's files that it imports, without comments, docstrings and layout."""
    texts: dict[Path, str] = {}
    seen, waiting = set(), [module]
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        waiting += filter(None, [name.rpartition(".")[0]])  # importing a module runs its packages
        if (spec := source_of(name, named=module)) is None:
            continue
        file = Path(str(spec.origin))
        try:
            tree = ast.parse(file.read_bytes())
        except (SyntaxError, ValueError):  # in a branch that is never taken
            continue
        waiting += _imported_by(tree, name, file)
        texts[file] = ast.unparse(without_docstrings(tree))
    return sorted(texts.values())


def source_of(module: str, named: str | None = None) -> ModuleSpec | None:
    """A module's source file. An installed package counts only if it holds the module that the config has `named`."""
    package = module.partition(".")[0]
    specs = [] if package in LIBRARIES else specs_along(module)
    if len(specs) <= module.count(".") or not str(specs[-1].origin).endswith(".py"):
        return None
    return specs[-1] if package == (named or module).partition(".")[0] or not _is_installed(specs[0]) else None


def specs_along(name: str) -> list[ModuleSpec]:
    """Those of the packages and the module that a dotted name begins with. `find_spec` would import the packages."""
    top, *parts = name.split(".")
    try:
        spec = importlib.util.find_spec(top) if top.isidentifier() else None
    except ValueError:  # a module that was made in memory
        spec = None
    specs = []
    while spec is not None:
        specs.append(spec)
        folders = list(spec.submodule_search_locations or ())
        spec = PathFinder.find_spec(parts.pop(0), folders) if parts and folders else None
    return specs


def without_docstrings(tree: ast.AST) -> ast.AST:
    """The same tree, changed in place."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return tree


def package_of(module: str, file: Path) -> str:
    """What its relative imports start from."""
    return module if file.name == "__init__.py" else module.rpartition(".")[0]


def _imported_by(tree: ast.AST, module: str, file: Path) -> Iterator[str]:
    """Names that may be modules."""
    package = package_of(module, file)
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=origin, names=aliases, level=level):
                with suppress(ImportError):
                    origin = importlib.util.resolve_name("." * level + (origin or ""), package)
                    yield from (f"{origin}.{alias.name}" for alias in aliases)
            case ast.Assign(targets=[ast.Name(id="__all__")], value=ast.List(elts=names) | ast.Tuple(elts=names)):
                yield from (f"{module}.{name.value!s}" for name in names if isinstance(name, ast.Constant))
            case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called), args=given) if called in _IMPORTERS:
                if given and isinstance(given[0], ast.Constant):
                    with suppress(ImportError):
                        yield importlib.util.resolve_name(str(given[0].value), package)
                else:  # as a registry finds its plugins
                    yield from _modules_beside(file, package)


def _modules_beside(file: Path, package: str) -> Iterator[str]:
    """All of its package or, outside a package, of its folder and the packages there."""
    folder = file.parent
    inner = [folder] if package else [init.parent for init in folder.glob("*/__init__.py")]
    for other in {*folder.glob("*.py"), *(other for root in inner for other in root.rglob("*.py"))}:
        parts = other.relative_to(folder).with_suffix("").parts
        yield ".".join(filter(None, [package, *parts])).removesuffix(".__init__")


def _is_installed(top: ModuleSpec) -> bool:
    """A cluster's modules put libraries on the PYTHONPATH, anywhere at all, with pip's records beside them."""
    place = Path(next(iter(top.submodule_search_locations or ()), str(top.origin)))
    if place.parent.name in ("site-packages", "dist-packages") or place.is_relative_to(sysconfig.get_path("stdlib")):
        return True
    return place.name in _installed_in(place.parent)


@cache
def _installed_in(folder: Path) -> set[str]:
    lines = (line for record in folder.glob("*.dist-info/RECORD") for line in record.read_text("utf-8").splitlines())
    return {line.partition(",")[0].partition("/")[0] for line in lines}
