"""Which files below a folder are meant as images."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from dfc.errors import DfcError

# The last three cannot be decoded. They are listed so that users are told, rather than left wondering.
_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff"}
    | {".ppm", ".pgm", ".pbm", ".jp2", ".heic", ".heif", ".dcm"}
)
_SYSTEM_FOLDERS = frozenset({"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"})


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FOLDERS


def as_text(name: str) -> str:
    """One spelling for a name: macOS decomposes accents, and Linux allows bytes that are not text."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def list_images(root: Path) -> Iterator[str]:
    """Paths relative to `root`, with forward slashes, in the order of torchvision's ImageFolder."""
    return _walk(root, "", frozenset())


def _walk(folder: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
    real = folder.resolve()
    if real in ancestors:  # a link back to a parent
        return
    try:
        entries = sorted((e for e in os.scandir(folder) if not is_hidden(e.name)), key=lambda e: as_text(e.name))
    except OSError as error:
        raise DfcError(f"Cannot list the folder {folder}: {error.strerror}.") from error
    yield from (prefix + entry.name for entry in entries if not entry.is_dir() and _is_image(entry))
    for entry in entries:
        if entry.is_dir():
            yield from _walk(folder / entry.name, f"{prefix}{entry.name}/", ancestors | {real})


def _is_image(entry: os.DirEntry[str]) -> bool:
    if "." in entry.name:
        return entry.name[entry.name.rindex(".") :].lower() in _SUFFIXES
    if not entry.is_file():
        return False
    try:
        Image.open(entry.path).close()
    except (OSError, Image.DecompressionBombError):
        return False
    return True
