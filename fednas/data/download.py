"""Files, and chosen members of a zip archive, over HTTP."""

import hashlib
import io
import struct
import time
import zipfile
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TypeVar

from aiohttp import ClientError, ClientResponseError, ClientTimeout
from fsspec.implementations.http import HTTPFileSystem

from fednas.errors import FedNASError

PAUSES = (0.0, 0.5, 1.0, 2.0, 4.0, 8.0)  # seconds before each further try
CONNECTIONS = 8
PIECE = 2**20  # the most that a dropped connection can cost
LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of its name and its extra field
DAMAGED = (zipfile.BadZipFile, zlib.error, struct.error, EOFError)

Result = TypeVar("Result")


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


def save(path: Path, content: bytes) -> None:
    """Whole or not at all, so that a file that exists needs no second download."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_bytes(content)
    partial.replace(path)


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
    patience = ClientTimeout(sock_connect=20, sock_read=60)
    # trust_env: clusters often reach the web only through the proxy that HTTPS_PROXY names.
    options = {"timeout": patience, "trust_env": True}
    return HTTPFileSystem(client_kwargs=options, skip_instance_cache=True)


def _retried(url: str, attempt: Callable[[], Result]) -> Result:
    pauses = iter(PAUSES)
    while True:
        try:
            return attempt()
        except (OSError, ClientError, *DAMAGED) as error:
            # fsspec reports any failure to learn a size as a missing file, with the true cause.
            cause = (error.__cause__ or error) if isinstance(error, FileNotFoundError) else error
            status = 404 if isinstance(cause, FileNotFoundError) else None
            status = cause.status if isinstance(cause, ClientResponseError) else status
            hopeless = status in (401, 403, 404, 410) or isinstance(cause, ValueError)
            if hopeless or (pause := next(pauses, None)) is None:
                reason = f"the server answered {status}" if status else str(cause) or repr(cause)
                raise DownloadError(f"Could not download {url}: {reason}.") from error
            time.sleep(pause)
