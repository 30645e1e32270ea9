"""Which classes a stored config may import. Importing runs code, and a checkpoint or a guard may come from anyone."""

import contextlib
import inspect
import os
import pkgutil
import sys
import typing
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path, PosixPath

import yaml

from dfc.errors import DfcError
from dfc.runs.sources import specs_along

_TRUSTED = ("dfc", "torch", "lightning")


def imports_in(values: object) -> list[str]:
    """The dotted names that a parser could import from these nested plain values. Nothing is imported."""
    return list(dict.fromkeys(_names_in(values)))


def refuse_foreign_imports(config: object, allowed: Collection[str], source: object, advice: str) -> None:
    """Raise unless all that `config` could import is dfc's, torch's or Lightning's, or is allowed.

    Args:
        config: Nested plain values, as read from `source`.
        allowed: Dotted names. A module's or a package's name allows all that is in it.
        source: For the message.
        advice: How to allow a name, with `{}` in that name's place.
    """

    def is_allowed(name: str) -> bool:
        return _is_under(name, allowed) or _is_trusted(name)

    if foreign := [name for name in imports_in(_without_text(config, is_allowed)) if not is_allowed(name)]:
        raise DfcError(
            f"{source} names {', '.join(foreign)}, which dfc does not import by default, as importing runs code. "
            f"If you trust it, {advice.format(foreign[0])}."
        )


def _names_in(value: object, *, is_class_path: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _names_in(inner, is_class_path=str(key).endswith("class_path"))
    elif isinstance(value, list | tuple | set):
        for inner in value:
            yield from _names_in(inner)
    elif isinstance(value, str):
        package, *rest = value.strip().split(".")
        if rest and all(part.isidentifier() for part in (package, *rest)):
            # A class or a function may be given as bare text. `resnet50.tv_in1k` looks the same, but is no module's.
            if is_class_path or _would_run_code(value.strip()):
                yield value.strip()
        else:
            with contextlib.suppress(yaml.YAMLError):  # jsonargparse reads text as YAML once more
                if (parsed := yaml.safe_load(value)) != value:
                    yield from _names_in(parsed, is_class_path=is_class_path)


def _would_run_code(name: str) -> bool:
    """A folder with no `__init__.py` can be imported too, as `data` of `data.csv`, but that runs nothing."""
    specs = specs_along(name)
    return any(spec.origin for spec in specs) if specs else name.partition(".")[0] in sys.modules


def _without_text(value: object, is_allowed: Callable[[str], bool]) -> object:
    """Less the words that an allowed class takes as text: beside model.py, `model.pth` is still a file's name."""
    if isinstance(value, list | tuple):
        return [_without_text(inner, is_allowed) for inner in value]
    if not isinstance(value, Mapping):
        return value
    kept = {key: _without_text(inner, is_allowed) for key, inner in value.items()}
    owner = kept.get("class_path") or kept.get("_class_path")
    arguments = kept.get("init_args", kept)  # a checkpoint's hyperparameters lie beside their class
    if isinstance(owner, str) and isinstance(arguments, dict) and is_allowed(owner):
        words = [key for key, inner in arguments.items() if _are_words(inner) and imports_in(inner)]
        for key in words:
            if _takes_text(owner, key):
                del arguments[key]
    return kept


def _are_words(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_are_words, value))
    return isinstance(value, str) and all(part.isidentifier() for part in value.split("."))


def _takes_text(class_path: str, argument: str) -> bool:
    """Whether the parser hands a word to that argument as it is, rather than import it."""
    with contextlib.suppress(ImportError, AttributeError, NameError, ValueError):
        for owner in inspect.getmro(pkgutil.resolve_name(class_path)):
            constructor = owner.__init__  # type: ignore[misc]
            if parameter := inspect.signature(constructor, eval_str=True).parameters.get(argument):
                if parameter.annotation is not parameter.empty:
                    return _is_text(parameter.annotation)
                return parameter.default is parameter.empty or _is_text(type(parameter.default))
    return False


def _is_text(annotation: object) -> bool:
    if typing.get_origin(annotation) in (typing.Union, type(str | None), list, tuple, Sequence):
        return all(map(_is_text, typing.get_args(annotation)))
    return annotation in (str, Path, PosixPath, os.PathLike, type(None), bool, int, float, ...)


def _is_under(name: str, packages: Collection[str]) -> bool:
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def _is_trusted(name: str) -> bool:
    """By where it is defined: `torch.os.system` is not torch's."""
    if not _is_under(name, _TRUSTED) or "__main__" in name:
        return False
    try:
        return _is_under(pkgutil.resolve_name(name).__module__, _TRUSTED)
    except (ImportError, AttributeError):  # the parser will find nothing to build either, and says so
        return True
