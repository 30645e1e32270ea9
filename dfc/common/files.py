"""Writes that a kill or a full disk cannot leave half done, and that spare the user's own files."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dfc.errors import DfcError

_END_BYTES = 1 << 20


def check_exists(path: Path) -> None:
    """Refuse a path that leads nowhere."""
    if not path.exists():
        link = f": it is a broken link to {path.readlink()}" if path.is_symlink() else ""
        raise DfcError(f"{path} does not exist{link}.")


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a hidden path beside `target`, and move it into place once the block has written it whole."""
    if target.exists() and not target.is_file():
        cause = OSError("it is a folder or a device")
        raise DfcError(f"Cannot write {target}: {cause}. Name a file.") from cause
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise DfcError(f"Cannot write {target}: {error.strerror or error}. Any earlier version is intact.") from error


def write_file(target: Path, content: str | bytes | memoryview) -> None:
    """Write all of `content`, or leave `target` as it was."""
    with replacing(target) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def refuse_foreign(target: Path, mark: bytes, kind: str) -> None:
    """Refuse to replace a file unless it is empty or has, near one of its ends, the `mark` that dfc's own have."""
    if target.exists() and not target.is_file():
        raise DfcError(f"Cannot write {kind} to {target}: it is a folder or a device. Name a file.")
    if not target.exists() or not (size := target.stat().st_size):
        return
    with target.open("rb") as file:
        ends = file.read(_END_BYTES)
        file.seek(max(0, size - _END_BYTES))
        ends += file.read()
    if mark not in ends:
        raise DfcError(f"{target} is not {kind} that dfc wrote, so it is not replaced. Move it, or write elsewhere.")


def remove_partials(folder: Path, name: str = "*") -> None:
    """Delete what killed writers left, at any depth. Call it only while no other process can be writing there."""
    for partial in folder.rglob(f".{name}.*.partial"):
        partial.unlink()
