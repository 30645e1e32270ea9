"""Finding the images that a table names, where its cells are not simply their paths."""

import contextlib
import logging
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from dfc.common.files import write_file
from dfc.common.locations import cache_root
from dfc.data.images import content_hash
from dfc.data.readers.listing import is_hidden, is_image_name
from dfc.errors import DfcError

log = logging.getLogger(__name__)

FOLDER_ID = "dfc_folder_id"  # a column of the tables that review pages save

# Label Studio exports its own addresses: for local storage, and for uploads, whose names it prefixes.
_LABEL_STUDIO = re.compile(r"/data/(?:local-files/\?d=|upload/\d+/(?:[0-9a-f]{8}-)?)(.+)")
_NAME_THE_ROOT = "Name the folder that the paths start from with --data.image_root (--image-root in `dfc data check`)."


def remember_folder(folder: Path) -> str:
    """An ID that stands for the folder on this machine, so that a page or a table need not reveal its path."""
    folder_id = f"id{content_hash(bytes(folder.absolute())).hexdigest()[:12]}"  # no spreadsheet takes it for a number
    with contextlib.suppress(DfcError):  # with a read-only cache, a saved table needs --image-root
        write_file(cache_root() / "folders" / folder_id, bytes(folder.absolute()))
    return folder_id


def remembered_folder(folder_id: str) -> str:
    """That folder with a closing slash, or nothing if this machine does not have it."""
    with contextlib.suppress(OSError):
        if folder_id.isalnum():
            folder = Path(os.fsdecode((cache_root() / "folders" / folder_id).read_bytes()))
            return f"{folder.as_posix().rstrip('/')}/" if folder.is_dir() else ""
    return ""


def locate_files(table: Path, cells: Sequence[str], image_root: Path | None) -> tuple[Path, list[str]]:
    """The folder that the images are in, and each cell's path from there.

    Only if no cell is a file as it stands are others tried: names without their extension, as Kaggle's tables have,
    Label Studio's addresses and, unless `image_root` is given, each folder beside the table.
    """
    root = image_root or table.parent
    as_stored = [_as_stored(root, cell) for cell in cells]
    if any(as_stored):
        return root, [stored or cell for stored, cell in zip(as_stored, cells, strict=True)]
    names = [unquote(match[1]) if (match := _LABEL_STUDIO.fullmatch(cell)) else cell for cell in cells]
    folders = [root] if image_root else [root, *(root / entry for entry in _entries(root))]
    found = {folder: files for folder in folders if (files := _files_in(folder, names))}
    if not found:
        if "://" in cells[0]:
            raise DfcError(f"{table} lists addresses such as {cells[0]}. Download the images and list their paths.")
        raise DfcError(f"None of the files in {table} exists; the first would be {root / cells[0]}. {_NAME_THE_ROOT}")
    if len(found) > 1:
        raise DfcError(f"The files in {table} could be those in {' or '.join(map(str, found))}. {_NAME_THE_ROOT}")
    ((folder, files),) = found.items()
    paths = [files.get(name, name) for name in names]
    if len(set(paths)) < len(paths):
        raise DfcError(f"Several rows of {table} lead to one file in {folder}. Give each row its image's own path.")
    example = next(position for position, name in enumerate(names) if name in files)
    log.info(f"The images of {table} are read from {folder}: {cells[example]} is {folder / paths[example]}.")
    return folder, paths


def _as_stored(root: Path, cell: str) -> str | None:
    """The file's name on disk, where macOS may have decomposed accents that the table has not, or the reverse."""
    spellings = (cell, unicodedata.normalize("NFC", cell), unicodedata.normalize("NFD", cell))
    # Path's own test raises on too long a name.
    return next((name for name in dict.fromkeys(spellings) if os.path.isfile(root / name)), None)  # noqa: PTH113


def _files_in(folder: Path, names: Sequence[str]) -> dict[str, str]:
    """The image in `folder` that each name stands for, if exactly one does."""
    spellings: dict[str, list[str]] = {}
    for parent in {name[: name.rfind("/") + 1] for name in names if not name.startswith("/")}:
        for entry in filter(is_image_name, _entries(folder / parent)):
            for spelling in (entry, entry.rpartition(".")[0]):
                spellings.setdefault(parent + spelling, []).append(parent + entry)
    return {name: spellings[name][0] for name in names if len(spellings.get(name, ())) == 1}


def _entries(folder: Path) -> list[str]:
    try:
        return sorted(entry.name for entry in folder.iterdir() if not is_hidden(entry.name))
    except (OSError, ValueError):
        return []
