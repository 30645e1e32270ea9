"""The cache's files: taking turns at one, and evicting the least recently used to stay within a size limit."""

import contextlib
import math
import os
import re
import sys
import time
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from dfc.common.locations import cache_root, unusable_cache
from dfc.common.locks import locked
from dfc.errors import DfcError

if sys.platform != "win32":
    import fcntl

_DEFAULT_LIMIT_GB = 50  # a dataset's two largest stores, and features
# DFC_CACHE may name a folder that holds other things too. Nothing but these is ever counted or deleted.
_OWN_FOLDER = re.compile(r"(pixels|features|scans)(-\d+)?")
_OWN_FILE = re.compile(r"\.?[0-9a-f]{32}(\.[0-9a-f]+)?\.(u8|safetensors|index)(\.[0-9a-f]{8}\.partial)?")
_LONGEST_JOB_SECONDS = 7 * 24 * 3600  # how long a file counts as in use where no lock can tell


class _Entry(NamedTuple):
    last_used: float
    size: int
    file: Path


@contextlib.contextmanager
def holding(file: Path) -> Iterator[None]:
    """Keep other processes from `file`, and report a failure to lock or write it as a fault of the cache."""
    try:
        with locked(_lock_of(file)):
            yield
            mark_used(file)
    except OSError as error:
        raise unusable_cache(file, error) from error
    except DfcError as error:
        if isinstance(error.__cause__, OSError):  # from `replacing`, which does not know that this is the cache
            raise unusable_cache(file, error.__cause__) from error
        raise


def size_limit() -> float:
    """In bytes."""
    given = os.environ.get("DFC_CACHE_GB") or str(_DEFAULT_LIMIT_GB)
    try:
        limit = float(given)
    except ValueError:
        limit = math.nan
    if not limit >= 0:
        raise DfcError(f"DFC_CACHE_GB must be a number of gigabytes, such as 50 or inf, not {given!r}.")
    return limit * 1e9


def mark_used(file: Path) -> None:
    """By its modification time, since file systems seldom keep the time of access."""
    with contextlib.suppress(OSError):  # it is gone, or another user's
        os.utime(file)


def keep_for(reader: object, file: Path) -> None:
    """Spare a pixel store from eviction, by any process, for as long as `reader` exists. Call it within `holding`."""
    mark_used(file)
    descriptor = os.open(file, os.O_RDONLY)  # which is enough on Windows
    weakref.finalize(reader, os.close, descriptor)
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_SH)


def make_room(needed: int) -> None:
    """Evict until `needed` more bytes fit the limit, or until all that is left is in use."""
    folders = (folder for folder in cache_root().iterdir() if _OWN_FOLDER.fullmatch(folder.name))
    entries = _oldest_first(file for folder in folders for file in folder.rglob("*"))
    excess = sum(entry.size for entry in entries) + needed - size_limit()
    for entry in entries:
        if excess <= 0:
            return
        if _evict(entry):
            excess -= entry.size


def keep_latest(files: Iterable[Path], count: int) -> None:
    """Evict all of these but the `count` that were used last, and any that are in use."""
    for entry in _oldest_first(files)[::-1][count:]:
        _evict(entry)


def _lock_of(file: Path) -> Path:
    return file.with_name(f"{file.name.partition('.')[0]}.lock")


def _oldest_first(files: Iterable[Path]) -> list[_Entry]:
    entries = []
    for file in files:
        if _OWN_FILE.fullmatch(file.name):
            with contextlib.suppress(OSError):  # another process has just evicted it
                status = file.stat()
                entries.append(_Entry(status.st_mtime, status.st_size, file))
    return sorted(entries)


def _evict(entry: _Entry) -> bool:
    """Features and scans may go at any moment, since their readers compute again what they do not find."""
    file, is_recent = entry.file, time.time() - entry.last_used < _LONGEST_JOB_SECONDS
    if file.suffix == ".partial" and is_recent:
        return False
    try:
        with locked(_lock_of(file), wait=False) if file.suffix == ".u8" else contextlib.nullcontext():
            if file.suffix == ".u8" and _has_reader(file, if_unknown=is_recent):
                return False
            file.unlink(missing_ok=True)
    except OSError:  # it is being opened, or is another user's
        return False
    return True


def _has_reader(file: Path, *, if_unknown: bool) -> bool:
    if sys.platform == "win32":  # which refuses to delete an open file
        return False
    with file.open("r+b") as opened:  # NFS gives an exclusive lock only to a writer
        try:
            fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            return if_unknown
    return False
