"""Where datasets and rebuildable files live."""

import hashlib
import os
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

import platformdirs

from dfc.common.locks import locked
from dfc.errors import DfcError


def data_root() -> Path:
    """The folder of the published datasets."""
    return Path(os.environ.get("DFC_DATA") or "data").expanduser()


def cache_root() -> Path:
    """The folder of everything that can be rebuilt. It may not exist yet."""
    return Path(os.environ.get("DFC_CACHE") or platformdirs.user_cache_dir("dfc")).expanduser()


def cache_folder(name: str) -> Path:
    """A folder in the cache, made if need be and known to be writable."""
    folder = cache_root() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise unusable_cache(folder, error) from error
    return folder


def turn_at(folder: Path) -> AbstractContextManager[None]:
    """A lock for writing several files there as one. It lies in the cache, and leaves nothing in the folder."""
    return locked(cache_folder("locks") / hashlib.sha256(bytes(folder.resolve())).hexdigest())


def unusable_cache(path: Path, error: OSError) -> DfcError:
    """The error to raise when `path`, in the cache, cannot be written."""
    return DfcError(
        f"Cannot write to the cache at {path}: {error.strerror or error}. Set DFC_CACHE to a writable folder with room."
    )


def find_config(name: str | Path) -> Path:
    """The file itself or, for a missing `configs/...`, the copy that ships with the package."""
    path = Path(name)
    if path.exists() or path.parts[:1] != ("configs",):
        return path
    packaged = packaged_configs().parent / path
    return packaged if packaged.exists() else path


def packaged_configs() -> Path:
    """A wheel holds configs/ inside the package; a checkout holds it beside the package."""
    package = Path(__file__).parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
