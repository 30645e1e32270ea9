"""Where datasets and rebuildable files live."""

import os
from pathlib import Path

import platformdirs


def data_root() -> Path:
    return Path(os.environ.get("DFC_DATA") or "data").expanduser()


def cache_root() -> Path:
    return Path(os.environ.get("DFC_CACHE") or platformdirs.user_cache_dir("dfc")).expanduser()


def find_config(name: str | Path) -> Path:
    """The file itself or, for a missing `configs/...`, the copy that ships with the package."""
    path = Path(name)
    if path.exists() or path.parts[:1] != ("configs",):
        return path
    package = Path(__file__).parent
    # A wheel holds configs/ inside the package; a checkout holds it beside the package.
    return next((root / path for root in (package, package.parent) if (root / path).exists()), path)
