"""Decode and hash every file once, before training, and remember the outcome until the file changes."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dfc.common.files import write_file
from dfc.common.locations import cache_folder
from dfc.common.progress import progress_bar
from dfc.data.cache import holding
from dfc.data.collection import describe_skipped
from dfc.data.images import FileImages, content_hash, texts
from dfc.data.pixels.decoding import decode, is_clip, profile_of
from dfc.data.pixels.profiles import ORDINARY, stored_profile
from dfc.data.pixels.raster import UnreadableImage
from dfc.data.pixels.threads import map_in_threads
from dfc.data.readers.listing import as_text
from dfc.errors import DfcError

log = logging.getLogger(__name__)


class _Record(NamedTuple):
    stamp: str
    digest: str
    width: int
    height: int
    is_clip: bool
    profile: Sequence | None  # a Profile's fields, unless it is the ordinary one


def scan_files(root: Path, files: Sequence[str]) -> tuple[FileImages, np.ndarray, dict[str, str]]:
    """The readable images among `files` in `root`, their positions in `files`, and why each other file is left out."""
    root = root.resolve()
    index_file = cache_folder("scans-4") / f"{content_hash(os.fsencode(root)).hexdigest()}.index"
    skipped: dict[str, str] = {}
    with holding(index_file):
        index = _read_index(index_file)
        stale = [file for file in dict.fromkeys(files) if file not in index or index[file].stamp != _stamp(root, file)]
        with progress_bar(f"Checking {root.name}", len(stale)) as bar:
            for file, outcome in zip(stale, map_in_threads(lambda f: _inspect(root, f), stale), strict=True):
                if isinstance(outcome, str):
                    skipped[file] = outcome
                else:
                    index[file] = outcome
                bar.update()
        if len(stale) > len(skipped):
            content = json.dumps(index).encode()
            write_file(index_file, _checksum(content) + b"\n" + content)
    kept = [position for position, file in enumerate(files) if file not in skipped]
    reasons = {as_text(file): reason for file, reason in skipped.items()}
    if not kept:
        raise DfcError(f"{root} holds no readable image. {describe_skipped(reasons)}".strip())
    readable = [files[position] for position in kept]
    if clips := [as_text(file) for file in readable if index[file].is_clip]:
        log.warning(f"{len(clips):,} file(s) in {root} are animated, such as {clips[0]}; their first frames are used.")
    unusual = {file: profile for file in readable if (profile := index[file].profile)}
    images = FileImages(
        names=texts([as_text(file) for file in readable]),
        digests=texts([index[file].digest for file in readable]),
        sizes=np.array([index[file][2:4] for file in readable]),
        locations=texts(readable),
        root=root,
        profiles={file: stored_profile(profile) for file, profile in unusual.items()},
    )
    return images, np.array(kept), reasons


def _read_index(index_file: Path) -> dict[str, _Record]:
    """Empty if it is absent or damaged, so that it is rebuilt."""
    try:
        checksum, _, content = index_file.read_bytes().partition(b"\n")
    except OSError:
        return {}
    if checksum != _checksum(content):
        return {}
    return {file: _Record(*record) for file, record in json.loads(content).items()}


def _checksum(content: bytes) -> bytes:
    return content_hash(content).hexdigest().encode()


def _stamp(root: Path, file: str) -> str:
    """The change time is included because copying tools restore the modification time."""
    try:
        status = os.stat(os.path.join(root, file))  # noqa: PTH116, PTH118 - a Path for each file doubles the time
    except (OSError, ValueError):
        return ""
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def _inspect(root: Path, file: str) -> _Record | str:
    stamp, path = _stamp(root, file), root / file
    try:
        decoded = decode(path)
        profile, size = profile_of(decoded)
        with path.open("rb") as content:
            digest = hashlib.file_digest(content, content_hash).hexdigest()
        return _Record(stamp, digest, *size, is_clip(decoded), None if profile == ORDINARY else profile)
    except (UnreadableImage, OSError, ValueError) as error:
        return str(error)
