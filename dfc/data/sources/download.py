"""Getting a publisher's files into a dataset's folder, whole or not at all."""

import contextlib
import filecmp
import hashlib
import logging
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dfc.common.job import JOB_VARIABLE
from dfc.common.locks import locked
from dfc.common.progress import progress_bar
from dfc.data.readers.listing import is_hidden, list_images
from dfc.data.sources.transfer import transfer
from dfc.errors import DfcError

log = logging.getLogger(__name__)

_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
_UNFINISHED = ".unfinished"  # present while unpacked files are being moved in
_STAGING = ".dfc-staging"
_PARTIAL = ".dfc-partial"  # unlike the staging folder, it outlasts a failure


@dataclass(frozen=True)
class Download:
    """One file at an address."""

    url: str
    checksum: str | None = None  # "md5:..." or "sha256:..."
    save_as: str | None = None

    @property
    def name(self) -> str:
        return self.save_as or self.url.rsplit("/", 1)[1]

    def __str__(self) -> str:
        renamed = f" as {self.save_as}" if self.save_as else ""
        return f"{self.url}{renamed} ({self.checksum or 'no checksum is known'})"


@dataclass(frozen=True)
class Source:
    """All that a dataset is fetched from."""

    downloads: Sequence[Download] = ()
    kaggle: str | None = None
    data_files: Sequence[str] = ()  # for array datasets: the files that are read, at any depth in the folder
    page: str | None = None  # where a person would look if an address has moved

    @property
    def directions(self) -> list[str]:
        """For fetching it by hand."""
        if self.kaggle:
            return [f"https://www.kaggle.com/datasets/{self.kaggle}"]
        return [*map(str, self.downloads), *([f"If that has moved, see {self.page}"] if self.page else [])]

    def find_data_files(self, folder: Path) -> list[Path]:
        """All of `data_files`, gzipped or not, or else nothing."""
        found = [
            [path for path in sorted(folder.rglob(f"{name}*")) if _is_copy_of(path, folder, name)]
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
            with locked(folder.with_name(f".{folder.name}.lock")):
                if not self.is_present(folder):  # another job may have fetched it meanwhile
                    with _once_a_job(folder.with_name(f".{folder.name}.failed")):
                        self._fetch(folder)
        except (OSError, DfcError) as error:
            directions = "".join(f"  {line}\n" for line in self.directions)
            raise DfcError(
                f"{folder.name} could not be fetched: {error}\n"
                f"Get it from\n{directions}and put it, packed or unpacked, in {folder.absolute()}."
            ) from error

    def _fetch(self, folder: Path) -> None:
        staging = folder / _STAGING
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        try:
            # An archive under another name was put there by hand, and stands for the whole download.
            expected = {download.name for download in self.downloads}
            if all(archive.name in expected for archive in archives_in(folder)):
                for download in self.downloads:
                    if not os.path.lexists(folder / download.name):
                        _download(download, folder)
                    elif not (folder / download.name).is_file():
                        raise _in_the_way(folder / download.name)
                if self.kaggle:
                    _download_from_kaggle(self.kaggle, staging)
            for archive in archives_in(folder):
                _unpack(archive, staging)
            _move_in(staging, folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        if not self.is_present(folder):
            raise DfcError("the files there hold no images.")


@contextlib.contextmanager
def _once_a_job(note: Path) -> Iterator[None]:
    """A failure holds for the job's other ranks, which would each wait as long, or get what the first one lacks."""
    job = os.environ.get(JOB_VARIABLE)
    failed_job, _, cause = note.read_text(errors="replace").partition("\n") if note.is_file() else ("", "", "")
    if job == failed_job:
        raise DfcError(cause)
    try:
        yield
    except (OSError, DfcError) as error:
        if job is not None:
            note.write_text(f"{job}\n{error}", errors="replace")
        raise
    note.unlink(missing_ok=True)


def archives_in(folder: Path) -> list[Path]:
    """The archives that lie directly in `folder`."""
    named = (path for path in folder.glob("*") if path.name.lower().endswith(_ARCHIVES))
    return sorted(path for path in named if path.is_file() and not is_hidden(path.name))


def _move_in(staging: Path, folder: Path) -> None:
    """Add the unpacked files to `folder`, replacing nothing. One clash stops it before anything has moved."""
    moves = list(_plan_moves(staging, folder))
    marker = folder / _UNFINISHED
    if os.path.lexists(marker) and marker.lstat().st_size:  # ours is empty
        raise _in_the_way(marker)
    marker.touch()
    for source, target in moves:
        source.replace(target)
    marker.unlink()


def _plan_moves(unpacked: Path, folder: Path) -> Iterator[tuple[Path, Path]]:
    """Folders are merged and equal files are left, which also completes an interrupted move."""
    for source in sorted(unpacked.iterdir()):
        target = folder / source.name
        if is_hidden(source.name):
            continue
        if not os.path.lexists(target):
            yield source, target
        elif source.is_dir() and target.is_dir():
            yield from _plan_moves(source, target)
        elif not (source.is_file() and target.is_file() and filecmp.cmp(source, target, shallow=False)):
            raise _in_the_way(target)


def _in_the_way(path: Path) -> DfcError:
    return DfcError(f"{path} is in the way of a file of the dataset. It was not changed; move it and try again.")


def _is_copy_of(path: Path, folder: Path, name: str) -> bool:
    is_visible = not any(map(is_hidden, path.relative_to(folder).parts))
    return path.name in (name, f"{name}.gz") and is_visible and path.is_file()


def _require_online() -> None:
    if os.environ.get("DFC_OFFLINE", "0") not in ("", "0"):
        raise DfcError("DFC_OFFLINE is set.")


def _download(download: Download, folder: Path) -> None:
    _require_online()
    partial = folder / _PARTIAL / download.name
    partial.parent.mkdir(exist_ok=True)
    try:
        transfer(download.url, partial)
        if download.checksum and (found := _checksum(partial, download.checksum)) != download.checksum:
            partial.unlink()
            raise DfcError(f"the downloaded {download.name} has the wrong checksum, {found}.")
        partial.replace(folder / download.name)
    finally:
        if not partial.exists() or not partial.stat().st_size:
            shutil.rmtree(partial.parent)


def _checksum(file: Path, like: str) -> str:
    algorithm = like.partition(":")[0]
    with file.open("rb") as content:
        return f"{algorithm}:{hashlib.file_digest(content, algorithm).hexdigest()}"


def _download_from_kaggle(handle: str, staging: Path) -> None:
    _require_online()
    import kagglehub

    try:
        found = Path(kagglehub.dataset_download(handle, output_dir=str(staging)))
    except Exception as error:  # kagglehub passes on the errors of several libraries
        raise DfcError(f"Kaggle: {error}") from error
    if not found.resolve().is_relative_to(staging.resolve()):  # on Kaggle and Colab it mounts the dataset instead
        log.info("Copying %s", found)
        for file in filter(Path.is_file, found.rglob("*")):  # copytree would keep the mount's read-only modes
            copy = staging / file.relative_to(found)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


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
