"""Which files below a folder are meant as images."""

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from PIL import Image

from dfc.data.pixels.formats import HEADER_BYTES, format_of
from dfc.errors import DfcError

log = logging.getLogger(__name__)

_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff"}
    | {".ppm", ".pgm", ".pbm", ".jp2", ".heic", ".heif", ".hif", ".dcm", ".dicom"}
)
_VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".m2ts", ".wmv", ".flv")
_MOST_TYPES = 20
_SYSTEM_FOLDERS = frozenset({"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"})


def is_hidden(name: str) -> bool:
    """Whether a file or folder belongs to a system or a tool, not to the data."""
    return name.startswith(".") or name.lower() in _SYSTEM_FOLDERS


def is_image_name(name: str) -> bool:
    """Whether `name` ends as an image's does."""
    return "." in name and name[name.rindex(".") :].lower() in _SUFFIXES


def is_video_name(name: str) -> bool:
    """Whether `name` ends as a video's does."""
    return name.lower().endswith(_VIDEO_SUFFIXES)


def as_text(name: str) -> str:
    """One spelling for a name: macOS decomposes accents, and Linux allows bytes that are not text."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def list_images(
    root: Path,
    on_broken_link: Callable[[str, str], None] | None = None,
    *,
    videos: bool = False,
    ignored: Counter[str] | None = None,
) -> Iterator[str]:
    """Paths relative to `root`, with forward slashes, in the order of torchvision's ImageFolder.

    A link that leads nowhere may be a whole class on a disk that is not mounted. `on_broken_link` is given its path
    and the fault; by default that is a warning. Every other file is counted in `ignored`, by its type.
    """
    ignored = Counter() if ignored is None else ignored
    for name, entry in _walk(root, "", ()):
        fault = _link_fault(entry)
        if is_hidden(entry.name):
            ignored["hidden folder" if not fault and entry.is_dir() else "hidden"] += 1
        elif is_image_name(entry.name) or (videos and is_video_name(name)) or (not fault and _holds_image(entry)):
            yield name  # a broken link keeps its place in the listing, and reading it reports the fault
        elif fault and on_broken_link:
            on_broken_link(as_text(name), fault)
        elif fault:
            log.warning(f"{root / as_text(name)} is left out: {fault}.")
        else:
            ignored[as_text(Path(name).suffix).lower() or "with no extension"] += 1


def describe_ignored(root: Path, ignored: Counter[str]) -> str:
    """One sentence, with the commonest types."""
    kinds = [f"{count:,} {kind}" for kind, count in ignored.most_common(_MOST_TYPES)]
    more = ", and others" if len(ignored) > len(kinds) else ""
    return f"Ignored {ignored.total():,} file(s) in {as_text(str(root))}, by type: {', '.join(kinds)}{more}."


def _walk(folder: Path, prefix: str, ancestors: tuple[Path, ...]) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Everything but the folders that are entered, with its path."""
    real = Path(os.path.realpath(folder))
    if any(ancestor.is_relative_to(real) for ancestor in ancestors):  # a link back up
        if real in ancestors[1:] and not ancestors[-1].is_relative_to(real):
            # Followed, such links would give one class the images of another.
            raise DfcError(f"{folder} leads back to {real} through a loop of links. Remove one of them.")
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: as_text(entry.name))
    except OSError as error:
        raise DfcError(f"Cannot list the folder {folder}: {error.strerror}.") from error
    folders = []
    for entry in entries:
        if not is_hidden(entry.name) and not _link_fault(entry) and entry.is_dir():
            folders.append(entry.name)
        else:
            yield prefix + entry.name, entry
    for name in folders:
        yield from _walk(folder / name, f"{prefix}{name}/", (*ancestors, real))


def _link_fault(entry: os.DirEntry[str]) -> str | None:
    try:
        if entry.is_symlink():
            entry.stat()
    except OSError as error:
        return f"a broken link to {as_text(str(Path(entry.path).readlink()))} ({error.strerror})"
    return None


def _holds_image(entry: os.DirEntry[str]) -> bool:
    """Scanners give DICOM files any ending, and an image may have none."""
    if not entry.is_file() or entry.name == "DICOMDIR":  # the index of a disc
        return False
    try:
        with Path(entry.path).open("rb") as file:
            kind = format_of(file.read(HEADER_BYTES))
            return kind == "DICOM" if "." in entry.name else bool(kind or Image.open(file))
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
