"""Writes that a kill or a full disk cannot leave half done."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dfc.errors import DfcError


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a hidden path beside `target`, and move it into place once the block has written it whole."""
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
    with replacing(target) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def remove_partials(folder: Path, name: str = "*") -> None:
    """Delete what killed writers left, at any depth. Call it only while no other process can be writing there."""
    for partial in folder.rglob(f".{name}.*.partial"):
        partial.unlink()
