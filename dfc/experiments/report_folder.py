"""Replacing a report. Its page lists the digests of its other files, which tells them from a user's own."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from dfc.errors import DfcError
from dfc.files import refuse_foreign, write_file
from dfc.locations import turn_at

_PAGE = "index.html"
_PAGE_MARK = b'<input type="checkbox" id="published"'  # in every version of the page
_LISTING = re.compile(r"<!-- dfc wrote: ([0-9a-f ]*) -->")
_TABLES = (
    *("summary", "summary_with_rock", "per_dataset", "per_ood_set", "per_percentile", "wilcoxon", "fused"),
    *("collapse", "accuracy", "domainbed", "single_source", "strongest_baseline", "teacher", "effective_rank"),
    *("seed_spread", "mask_kinds", "purification", "loss_terms", "accuracy_gain"),
)
_NAMES = ("report.md", "runs.csv", *(f"{table}.{suffix}" for table in _TABLES for suffix in ("csv", "md", "tex")))


def replace_report(out: Path, page: str, files: Mapping[str, str]) -> None:
    """Write the page and the files, or nothing if that would replace a file that dfc did not write."""
    with turn_at(out):
        earlier = _earlier_files(out)
        if taken := [name for name in files if (out / name).exists() and name not in earlier]:
            raise DfcError(
                f"{out} holds {', '.join(taken)}, which dfc did not write or which were edited since. Move them, or "
                "choose another --out."
            )
        new = {_digest(content.encode()) for content in files.values()}
        _write_page(out, page, new | set(earlier.values()))  # so that after a kill both reports' files are known
        for name, content in files.items():
            write_file(out / name, content)
        for name in earlier.keys() - files.keys():  # such a table would pass for a current result
            (out / name).unlink()
        _write_page(out, page, new)


def _earlier_files(out: Path) -> dict[str, str]:
    """The digests, by name, of the files that an earlier report left as they are."""
    refuse_foreign(out / _PAGE, _PAGE_MARK, "a report")
    if not (out / _PAGE).exists() or not (page := (out / _PAGE).read_text(encoding="utf-8", errors="replace")):
        return {}
    present = {name: _digest((out / name).read_bytes()) for name in _NAMES if (out / name).is_file()}
    if listing := _LISTING.search(page):
        return {name: digest for name, digest in present.items() if digest in listing[1].split()}
    # A page from before the listing has a section for each of its tables.
    own = {"report", "runs", *(table for table in _TABLES if f'<section id="{table}">' in page)}
    return {name: digest for name, digest in present.items() if Path(name).stem in own}


def _write_page(out: Path, page: str, digests: set[str]) -> None:
    write_file(out / _PAGE, f"{page}\n<!-- dfc wrote: {' '.join(sorted(digests))} -->\n")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]  # git may change line endings
