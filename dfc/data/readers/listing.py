"""Which files below a folder are meant as images."""

import logging
import os
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from PIL import Image

from dfc.errors import DfcError

log = logging.getLogger(__name__)

# The last three cannot be decoded. They are listed so that users are told, rather than left wondering.
_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff"}
    | {".ppm", ".pgm", ".pbm", ".jp2", ".heic", ".heif", ".dcm"}
)
_SYSTEM_FOLDERS = frozenset({"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"})


def is_hidden(name: str) -> bool:
    """Whether a file or folder belongs to a system or a tool, not to the data."""
    return name.startswith(".") or name.lower() in _SYSTEM_FOLDERS


def is_image_name(name: str) -> bool:
    """Whether `name` ends as an image's does."""
    return "." in name and name[name.rindex(".") :].lower() in _SUFFIXES


def as_text(name: str) -> str:
    """One spelling for a name: macOS decomposes accents, and Linux allows bytes that are not text."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def list_images(root: Path, on_broken_link: Callable[[str, str], None] | None = None) -> Iterator[str]:
    """Paths relative to `root`, with forward slashes, in the order of torchvision's ImageFolder.

    A link that leads nowhere may be a whole class on a disk that is not mounted. `on_broken_link` is given its path
    and the fault; by default that is a warning.
    """

    def warn(name: str, fault: str) -> None:
        log.warning(f"{root / name} is left out: {fault}.")

    return _walk(root, "", (), on_broken_link or warn)


def _walk(
    folder: Path, prefix: str, ancestors: tuple[Path, ...], on_broken_link: Callable[[str, str], None]
) -> Iterator[str]:
    real = Path(os.path.realpath(folder))
    if any(ancestor.is_relative_to(real) for ancestor in ancestors):  # a link back up
        if real in ancestors[1:] and not ancestors[-1].is_relative_to(real):
            # Followed, such links would give one class the images of another.
            raise DfcError(f"{folder} leads back to {real} through a loop of links. Remove one of them.")
        return
    try:
        entries = sorted((e for e in os.scandir(folder) if not is_hidden(e.name)), key=lambda e: as_text(e.name))
    except OSError as error:
        raise DfcError(f"Cannot list the folder {folder}: {error.strerror}.") from error
    folders = []
    for entry in entries:
        if fault := _link_fault(entry):
            if is_image_name(entry.name):
                yield prefix + entry.name  # it keeps its place in the listing, and reading it reports the fault
            else:
                on_broken_link(as_text(prefix + entry.name), fault)
        elif entry.is_dir():
            folders.append(entry.name)
        elif _is_image(entry):
            yield prefix + entry.name
    for name in folders:
        yield from _walk(folder / name, f"{prefix}{name}/", (*ancestors, real), on_broken_link)


def _link_fault(entry: os.DirEntry[str]) -> str | None:
    try:
        if entry.is_symlink():
            entry.stat()
    except OSError as error:
        return f"a broken link to {as_text(str(Path(entry.path).readlink()))} ({error.strerror})"
    return None


def _is_image(entry: os.DirEntry[str]) -> bool:
    if "." in entry.name:
        return is_image_name(entry.name)
    if not entry.is_file():
        return False
    try:
        Image.open(entry.path).close()
    except (OSError, Image.DecompressionBombError):
        return False
    return True
