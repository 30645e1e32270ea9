"""Which classes a stored config may import. Importing runs code, and a checkpoint or a guard may come from anyone."""

import contextlib
import importlib.util
import pkgutil
import sys
from collections.abc import Collection, Iterator, Mapping

import yaml

from dfc.errors import DfcError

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
    foreign = [name for name in imports_in(config) if not _is_under(name, allowed) and not _is_trusted(name)]
    if foreign:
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
            if is_class_path or package in sys.modules or importlib.util.find_spec(package):
                yield value.strip()
        else:
            with contextlib.suppress(yaml.YAMLError):  # jsonargparse reads text as YAML once more
                if (parsed := yaml.safe_load(value)) != value:
                    yield from _names_in(parsed, is_class_path=is_class_path)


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
