"""One file over HTTP, on a network that may stall or break. What has arrived is kept, even for a later command."""

import logging
import os
import time
from pathlib import Path

import requests
import urllib3

from dfc.common.progress import progress_bar
from dfc.errors import DfcError

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 15
_STALL_SECONDS = 60.0
_TRIES = 5  # in a row that bring nothing new
_PAUSE_SECONDS = 1.0  # doubled by each of those
_BLOCK_BYTES = 1 << 16  # at most this much is lost in a break
_BUSY = (408, 429, 500, 502, 503, 504)
_BREAKS = (requests.ConnectionError, requests.Timeout, urllib3.exceptions.HTTPError)


def transfer(url: str, partial: Path) -> None:
    """Make `partial` the whole file, resuming from what it holds. Its folder must be the download's own."""
    partial.touch()
    most, fruitless, has_answered = partial.stat().st_size, 0, False
    with requests.Session() as session:
        when_busy = urllib3.Retry(
            _TRIES,
            connect=0,
            read=False,
            other=0,
            status_forcelist=_BUSY,
            backoff_factor=_PAUSE_SECONDS,
            respect_retry_after_header=False,  # it may ask for hours
            raise_on_status=False,
        )
        for scheme in ("http://", "https://"):
            session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=when_busy))
        while True:
            try:
                with _ask_for_the_rest(session, url, partial) as response:
                    has_answered = True
                    return _receive(response, partial)
            except _BREAKS as error:
                if not has_answered:  # as on a node with no internet, where each set would keep the run waiting
                    raise DfcError(f"there is no answer from {url} ({_cause(error)}).") from error
                size = partial.stat().st_size
                most, fruitless = max(most, size), 1 if size > most else fruitless + 1
                if fruitless > _TRIES:
                    raise DfcError(
                        f"the download broke off ({_cause(error)}). Run it again to resume from {size / 1e6:,.1f} MB."
                    ) from error
                time.sleep(_PAUSE_SECONDS * 2 ** (fruitless - 1))


def _version_file(partial: Path) -> Path:
    return partial.with_name(f"{partial.name}.version")


def _ask_for_the_rest(session: requests.Session, url: str, partial: Path) -> requests.Response:
    """A server that cannot resume, or whose file has changed, answers with all of it."""
    headers = {"User-Agent": "dfc", "Accept-Encoding": "identity"}
    if size := partial.stat().st_size:
        headers["Range"] = f"bytes={size}-"
        if _version_file(partial).exists() and (version := _version_file(partial).read_text("latin-1")):
            headers["If-Range"] = version
    response = session.get(url, headers=headers, stream=True, timeout=(_CONNECT_SECONDS, _STALL_SECONDS))
    if size and response.status_code == requests.codes.range_not_satisfiable:
        response.close()
        partial.write_bytes(b"")
        return _ask_for_the_rest(session, url, partial)
    return response


def _receive(response: requests.Response, partial: Path) -> None:
    if not response.ok:
        raise DfcError(f"the address answered {response.status_code} {response.reason}.")
    if response.headers.get("Content-Type", "").startswith("text/html"):
        raise DfcError("the address answered with a web page, so it needs a browser or has moved.")
    is_the_rest = response.status_code == requests.codes.partial_content
    size = int(response.headers.get("Content-Length", 0)) or None
    amount = f"{size / 1e6:,.1f} MB" if size else "size not stated"
    log.info(f"{'Resuming' if is_the_rest else 'Downloading'} {partial.name} ({amount})")
    with partial.open("ab" if is_the_rest else "wb") as file, progress_bar(partial.name, size, "bytes") as bar:
        if not is_the_rest:
            _version_file(partial).write_text(_version_of(response), "latin-1")
        for block in response.raw.stream(_BLOCK_BYTES, decode_content=False):  # a .gz file is wanted as it is
            bar.update(file.write(block))
        file.flush()
        os.fsync(file.fileno())


def _version_of(response: requests.Response) -> str:
    """What If-Range accepts: a strong tag, or a date."""
    tag = response.headers.get("ETag", "")
    return tag if tag.startswith('"') else response.headers.get("Last-Modified", "")


def _cause(error: BaseException) -> str:
    """The innermost error, since requests and urllib3 each wrap it in a line of their own."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(error) or type(error).__name__
