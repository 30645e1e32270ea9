"""OpenOOD's list of an out-of-domain set, whose labels mean nothing."""

from pathlib import Path

from dfc.data.readers.records import read_text
from dfc.data.readers.tables import list_row
from dfc.errors import DfcError

_IMAGE_FOLDERS = ("images_classic", "images_largescale", "images_medical")


def read_ood_list(listing: Path) -> tuple[Path, list[str]]:
    """The folder that the paths start from, and the paths.

    That folder is the list's own or, as OpenOOD lays them out, one of its image folders beside `benchmark_imglist`.
    """
    if not listing.exists():
        raise DfcError(f"The list {listing} does not exist.")
    lines = enumerate(read_text(listing).splitlines(), start=1)
    rows = [list_row(f"{listing}, line {number}", line, "") for number, line in lines if line.strip()]
    files = list(dict.fromkeys(row.file for row in rows))
    if not files:
        raise DfcError(f"{listing} lists no image.")
    own = listing.absolute().parent
    roots = [own, *(own.parent.parent / name for name in _IMAGE_FOLDERS)]
    for root in roots:
        if any((root / file).is_file() for file in files):
            return root, files
    raise DfcError(f"No image of {listing}, such as {files[0]}, is in any of {', '.join(map(str, roots))}.")
