"""Files, and chosen members of a zip archive, over HTTP."""

import hashlib
import io
import logging
import struct
import zipfile
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from http import HTTPStatus
from http.client import HTTPException
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TypeVar
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from aiohttp import ClientError, ClientResponseError, ClientTimeout
from fsspec.implementations.http import HTTPFileSystem
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_chain, wait_fixed

from fednas.atomic import publish, write_bytes
from fednas.data.files.progress import progress
from fednas.errors import FedNASError

PAUSES = (0.0, 0.5, 1.0, 2.0, 4.0, 8.0)  # seconds before each further try
CONNECTIONS = 8
SILENT_SECONDS = 60  # after which a connection counts as lost
PIECE = 2**20  # the most that a dropped connection can cost
LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of its name and its extra field
DAMAGED = (zipfile.BadZipFile, zlib.error, struct.error, EOFError)
FAULTS = (OSError, ClientError, HTTPException, *DAMAGED)
REFUSALS = (401, 403, 404, 410)

Result = TypeVar("Result")
log = logging.getLogger(__name__)
save = write_bytes  # a released name


class DownloadError(FedNASError):
    """Says what went wrong. The caller knows what else the user can do."""


def fetch_checked(url: str, md5: str) -> bytes:
    web = _web()

    def fetch() -> bytes:
        content = web.cat_file(url)
        if hashlib.md5(content, usedforsecurity=False).hexdigest() != md5:
            raise OSError("its checksum is not the published one")
        return content

    return _retried(url, fetch)


def fetch_file(url: str, path: Path, md5: str) -> None:
    """One large file. What has arrived is kept, so a later call continues from there."""
    if path.is_file() and _md5(path) == md5:
        return
    partial = path.with_suffix(".partial")
    partial.touch()
    furthest = 0

    def fetch() -> bool:
        """Whether the file has ended. A try that gets further than any before has not failed."""
        nonlocal furthest
        furthest = max(furthest, partial.stat().st_size)
        try:
            _append_rest(url, partial, report)
        except (OSError, HTTPException):
            if partial.stat().st_size <= furthest:
                raise
            return False
        return True

    log.info("Downloading %s to %s.", url, path.parent)
    with progress(f"Downloading {path.name}, in bytes") as report:
        while not _retried(url, fetch):
            pass
    if _md5(partial) != md5:
        partial.unlink()
        raise DownloadError(f"The checksum of {url} is not the published one, so it was deleted.")
    publish(partial, path)


def _append_rest(url: str, partial: Path, report: Callable[[int, int], None]) -> None:
    request = Request(url, headers={"Range": f"bytes={partial.stat().st_size}-"})
    try:
        answer = urlopen(request, timeout=SILENT_SECONDS)
    except HTTPError as error:
        if error.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # nothing is left
            return
        raise
    # A server that ignores ranges sends it all again.
    continues = answer.status == HTTPStatus.PARTIAL_CONTENT
    with answer, partial.open("ab" if continues else "wb") as file:
        total = file.tell() + (answer.length or 0)
        while piece := answer.read1(PIECE):
            file.write(piece)
            report(file.tell(), max(total, file.tell()))
        if file.tell() < total:
            raise OSError("the answer was cut short")


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


class RemoteZip:
    """Reads the index once, and then exactly the bytes of each member that is asked for."""

    def __init__(self, url: str) -> None:
        self.url, self._file = url, _RemoteFile(url)
        try:
            with zipfile.ZipFile(self._file) as archive:
                infos, index_start = archive.infolist(), archive.start_dir
        except zipfile.BadZipFile:
            raise DownloadError(f"{url} is not a zip archive.") from None
        self.members = {info.filename.rpartition("/")[2]: info for info in infos}
        self._starts = sorted([index_start, *(info.header_offset for info in infos)])

    def read_all(self, names: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        # Unlike an executor, this pool does not hold up Ctrl-C until its requests have ended.
        with ThreadPool(CONNECTIONS) as pool:
            yield from pool.imap_unordered(lambda name: (name, self.read(name)), names)

    def read(self, name: str) -> bytes:
        info = self.members[name]
        end = self._starts[bisect_right(self._starts, info.header_offset)]

        def fetch() -> bytes:
            record = io.BytesIO(self._file.between(info.header_offset, end))
            record.seek(sum(LOCAL_HEADER.unpack(record.read(LOCAL_HEADER.size))), io.SEEK_CUR)
            return zipfile.ZipExtFile(record, "r", info).read()  # checks the member's CRC

        return _retried(self.url, fetch)


class _RemoteFile(io.RawIOBase):
    """Reads nothing ahead, tries each piece again, and lets threads fetch ranges side by side."""

    def __init__(self, url: str) -> None:
        self.url, self.web, self.position = url, _web(), 0
        self.size = _retried(url, lambda: self.web.size(url))
        if not self.size:
            raise self._no_ranges()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = max(0, offset + (0, self.position, self.size)[whence])
        return self.position

    def read(self, size: int = -1) -> bytes:
        start = self.position
        self.position = self.size if size < 0 else min(self.size, start + size)
        return self.between(start, self.position)

    def between(self, start: int, end: int) -> bytes:
        return b"".join(self._piece(at, min(PIECE, end - at)) for at in range(start, end, PIECE))

    def _piece(self, start: int, length: int) -> bytes:
        def fetch() -> bytes:
            # Through a file, as `cat_file` would load all that a server without ranges sends.
            with self.web.open(self.url, size=self.size, cache_type="none") as file:
                file.seek(start)
                content = file.read(length)
            if len(content) != length:
                raise OSError("the answer was cut short")
            return content

        try:
            return _retried(self.url, fetch)
        except ValueError:
            raise self._no_ranges() from None

    def _no_ranges(self) -> DownloadError:
        return DownloadError(
            f"The server of {self.url} ignores range requests, so single images cannot be fetched."
        )


def _web() -> HTTPFileSystem:
    patience = ClientTimeout(sock_connect=20, sock_read=SILENT_SECONDS)
    # trust_env: clusters often reach the web only through the proxy that HTTPS_PROXY names.
    options = {"timeout": patience, "trust_env": True}
    return HTTPFileSystem(client_kwargs=options, skip_instance_cache=True)


def _retried(url: str, attempt: Callable[[], Result]) -> Result:
    retrying = Retrying(
        retry=retry_if_exception(_may_pass),
        stop=stop_after_attempt(1 + len(PAUSES)),
        wait=wait_chain(*map(wait_fixed, PAUSES)),
        reraise=True,
    )
    try:
        return retrying(attempt)
    except FAULTS as error:
        cause, status = _cause(error)
        reason = f"the server answered {status}" if status else str(cause) or repr(cause)
        raise DownloadError(f"Could not download {url}: {reason}.") from error


def _may_pass(error: BaseException) -> bool:
    cause, status = _cause(error)
    return (
        isinstance(error, FAULTS) and status not in REFUSALS and not isinstance(cause, ValueError)
    )


def _cause(error: BaseException) -> tuple[BaseException, int | None]:
    """With its HTTP status. fsspec reports any failure to learn a size as a missing file."""
    cause = (error.__cause__ or error) if isinstance(error, FileNotFoundError) else error
    if isinstance(cause, ClientResponseError | HTTPError):
        return cause, cause.status
    return cause, 404 if isinstance(cause, FileNotFoundError) else None
