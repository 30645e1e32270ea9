"""Libraries that only some users need."""

from lightning_utilities.core.imports import RequirementCache

from dfc.errors import DfcError


def require(purpose: str, *packages: str) -> None:
    """Refuse `purpose` unless the packages, named as pip names them, are installed."""
    if missing := [package for package in packages if not RequirementCache(package)]:
        raise DfcError(f"{purpose} needs more packages: pip install {' '.join(map(repr, missing))}")
