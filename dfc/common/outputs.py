"""What every page and table for people is written with: templates, escaped CSV, and folders with a manifest."""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from dfc.common.csv_cells import as_cell
from dfc.common.files import write_file
from dfc.common.locations import turn_at
from dfc.errors import DfcError

if TYPE_CHECKING:
    import pandas as pd

MANIFEST = ".dfc-files.json"


def render(package: str, template: str, /, **values: Any) -> str:
    """Fill a file of the package's `templates` folder. Every value is escaped, and a missing one is an error."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(values)


def csv_text(table: "pd.DataFrame", float_format: str | None = None) -> str:
    """The table without its index, and with text that a spreadsheet would run made harmless."""
    return table.map(as_cell).to_csv(index=False, lineterminator="\n", float_format=float_format)


def check_folder(out: Path, kind: str, names: Iterable[str], unlisted: Collection[str] = ()) -> dict[str, str]:
    """Refuse a folder where writing those files would replace anything but an earlier output of this kind.

    Args:
        out: The folder, which need not exist.
        kind: What is written, such as "a report".
        names: Paths below `out`.
        unlisted: The files there that a release from before manifests wrote. They count only if there is no manifest.

    Returns:
        The digests, by name, of the files that an earlier output left and that nobody has edited.
    """
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise DfcError(f"{nearest} is a file, so {kind} cannot go in {out}. Choose another --out.")
    listed = _listed(out, kind)
    present = {name: digest_of((out / name).read_bytes()) for name in listed or unlisted if (out / name).is_file()}
    own = {name: digest for name, digest in present.items() if not listed or digest in listed[name]}
    if taken := [name for name in names if (out / name).exists() and name not in own]:
        raise DfcError(
            f"{out} holds {', '.join(taken)}, which dfc did not write or which were edited since. Move them, or "
            "choose another --out."
        )
    return own


def write_folder(out: Path, kind: str, files: Mapping[str, str | bytes], unlisted: Collection[str] = ()) -> None:
    """Replace the earlier output in a folder that `check_folder` accepts, and touch no other file there."""
    contents = {name: content.encode() if isinstance(content, str) else content for name, content in files.items()}
    new = {name: [digest_of(content)] for name, content in contents.items()}
    with turn_at(out):
        earlier = check_folder(out, kind, files, unlisted)
        both = new | {name: [digest, *new.get(name, [])] for name, digest in earlier.items()}
        _write_manifest(out, kind, both)  # so that after a kill the files of either output are known
        for name, content in contents.items():
            write_file(out / name, content)
        for name in earlier.keys() - new.keys():  # it would pass for a current result
            (out / name).unlink()
        _write_manifest(out, kind, new)


def _listed(out: Path, kind: str) -> dict[str, list[str]]:
    if not (out / MANIFEST).exists():
        return {}
    try:
        manifest = json.loads((out / MANIFEST).read_bytes())
        held, files = manifest["kind"], dict(manifest["files"])
    except (ValueError, KeyError, TypeError) as error:
        raise DfcError(f"{out / MANIFEST} is damaged. Choose another --out.") from error
    if held != kind:
        raise DfcError(f"{out} holds {held}, so {kind} cannot go there. Choose another --out.")
    return {name: digests for name, digests in files.items() if (out / name).resolve().is_relative_to(out.resolve())}


def _write_manifest(out: Path, kind: str, files: Mapping[str, list[str]]) -> None:
    write_file(out / MANIFEST, json.dumps({"kind": kind, "files": files}, indent=1))


def digest_of(content: bytes) -> str:
    """The checksum of a written file, for a manifest or a run's record."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]  # git may change line endings
