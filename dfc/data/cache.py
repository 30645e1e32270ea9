"""Taking turns at a file in the cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dfc.errors import DfcError
from dfc.locations import unusable_cache
from dfc.locks import locked


@contextmanager
def holding(file: Path) -> Iterator[None]:
    """Keep other processes from `file`, and report a failure to lock or write it as a fault of the cache."""
    try:
        with locked(file.with_suffix(".lock")):
            yield
    except OSError as error:
        raise unusable_cache(file, error) from error
    except DfcError as error:
        if isinstance(error.__cause__, OSError):  # from `replacing`, which does not know that this is the cache
            raise unusable_cache(file, error.__cause__) from error
        raise
