"""Getting a publisher's files into a dataset's folder, whole or not at all."""

import hashlib
import http.client
import logging
import os
import shutil
import tarfile
import urllib.request
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from dfc.data.readers.listing import is_hidden, list_images
from dfc.errors import DfcError
from dfc.progress import progress_bar

log = logging.getLogger(__name__)

_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
_UNFINISHED = ".unfinished"  # present while unpacked files are being moved in
_TIMEOUT_SECONDS = 15


@dataclass(frozen=True)
class Download:
    url: str
    checksum: str | None = None  # "md5:..." or "sha256:..."
    save_as: str | None = None

    @property
    def name(self) -> str:
        return self.save_as or self.url.rsplit("/", 1)[1]


@dataclass(frozen=True)
class Source:
    downloads: Sequence[Download] = ()
    kaggle: str | None = None
    data_files: Sequence[str] = ()  # for array datasets: the files that are read, at any depth in the folder

    @property
    def address(self) -> str:
        if self.kaggle:
            return f"https://www.kaggle.com/datasets/{self.kaggle}"
        return ", ".join(download.url for download in self.downloads)

    def find_data_files(self, folder: Path) -> list[Path]:
        """All of `data_files`, gzipped or not, or else nothing."""
        found = [
            [path for path in sorted(folder.rglob(f"{name}*")) if _is_copy_of(path.relative_to(folder), name)]
            for name in self.data_files
        ]
        return [paths[0] for paths in found] if all(found) else []

    def is_present(self, folder: Path) -> bool:
        if not folder.is_dir() or (folder / _UNFINISHED).exists():
            return False
        return next(list_images(folder), None) is not None or bool(self.find_data_files(folder))

    def obtain(self, folder: Path) -> None:
        """Use what is in `folder`, unpack archives put there by hand, or download."""
        if self.is_present(folder):
            return
        try:
            with FileLock(folder.with_name(f".{folder.name}.lock")):
                if not self.is_present(folder):  # another job may have fetched it meanwhile
                    self._fetch(folder)
        except (OSError, http.client.HTTPException, DfcError) as error:
            raise DfcError(
                f"{folder.name} is not in {folder.absolute()} and could not be fetched: {error}\n"
                f"Get it from {self.address} and put it, packed or unpacked, in that folder."
            ) from error

    def _fetch(self, folder: Path) -> None:
        staging = folder / ".staging"
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        try:
            # An archive under another name was put there by hand, and stands for the whole download.
            expected = {download.name for download in self.downloads}
            if all(archive.name in expected for archive in archives_in(folder)):
                for download in self.downloads:
                    if not (folder / download.name).exists():
                        _download(download, staging).replace(folder / download.name)
                if self.kaggle:
                    _download_from_kaggle(self.kaggle, staging)
            for archive in archives_in(folder):
                _unpack(archive, staging)
            (folder / _UNFINISHED).touch()
            for entry in staging.iterdir():
                if not is_hidden(entry.name):
                    shutil.rmtree(folder / entry.name, ignore_errors=True)  # left by an interrupted move
                    entry.replace(folder / entry.name)
            (folder / _UNFINISHED).unlink()
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        if not self.is_present(folder):
            raise DfcError("the files there hold no images.")


def archives_in(folder: Path) -> list[Path]:
    return sorted(p for p in folder.glob("*") if p.name.lower().endswith(_ARCHIVES) and not is_hidden(p.name))


def _is_copy_of(relative: Path, name: str) -> bool:
    return relative.name in (name, f"{name}.gz") and not any(map(is_hidden, relative.parts))


def _require_online() -> None:
    if os.environ.get("DFC_OFFLINE", "0") not in ("", "0"):
        raise DfcError("DFC_OFFLINE is set.")


def _download(download: Download, staging: Path) -> Path:
    _require_online()
    target = staging / download.name
    request = urllib.request.Request(download.url, headers={"User-Agent": "dfc"})
    with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response, target.open("wb") as file:
        if response.headers.get_content_type() == "text/html":
            raise DfcError("the address answered with a web page, so it needs a browser or has moved.")
        size = response.length
        log.info("Downloading %s (%s)", download.url, f"{size / 1e6:,.1f} MB" if size else "size not stated")
        with progress_bar(download.name, size, "bytes") as bar:
            while block := response.read(1 << 20):
                bar.update(file.write(block))
        file.flush()
        os.fsync(file.fileno())
    if size is not None and target.stat().st_size != size:
        raise DfcError("the download broke off.")
    if download.checksum:
        algorithm, expected = download.checksum.split(":")
        with target.open("rb") as content:
            if hashlib.file_digest(content, algorithm).hexdigest() != expected:
                raise DfcError(f"{download.name} does not have the checksum {download.checksum}.")
    return target


def _download_from_kaggle(handle: str, staging: Path) -> None:
    _require_online()
    import kagglehub

    try:
        kagglehub.dataset_download(handle, output_dir=str(staging))
    except Exception as error:  # kagglehub passes on the errors of several libraries
        raise DfcError(f"Kaggle: {error}") from error


def _unpack(archive: Path, staging: Path) -> None:
    """zipfile strips `..` and roots from names; tarfile's data filter refuses them, and links that lead out."""
    log.info("Unpacking %s", archive)
    try:
        with progress_bar(archive.name, None, "files") as bar:
            if archive.suffix.lower() == ".zip":
                with zipfile.ZipFile(archive) as zipped:
                    for entry in zipped.infolist():
                        zipped.extract(entry, staging)
                        bar.update()
            else:
                with tarfile.open(archive) as tarred:
                    for member in tarred:
                        tarred.extract(member, staging, set_attrs=False, filter="data")
                        bar.update()
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error) as error:
        raise DfcError(f"{archive.name} is damaged or unsafe ({error}); delete it.") from error
