"""Files, and chosen members of a zip archive, over HTTP."""

import hashlib
import io
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from http import HTTPStatus
from itertools import pairwise
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TypeVar

import requests
from remotezip import RangeNotSupported, RemoteFetcher, RemoteZip, RemoteZipError
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential
from urllib3.exceptions import HTTPError

from fednas.atomic import PARTIAL, publish
from fednas.data.files.progress import with_byte_progress
from fednas.errors import FedNASError

TRIES, FIRST_PAUSE, CONNECTIONS = 6, 0.5, 8
SILENT_SECONDS = 60  # after which a connection counts as lost
CHUNK_BYTES = 2**14  # a cut loses the chunk that it falls in
LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of its name and its extra field
DAMAGED = (ValueError, zipfile.BadZipFile, zlib.error, struct.error, EOFError)
FAULTS = (OSError, HTTPError, RemoteZipError, *DAMAGED)

Result = TypeVar("Result")


def fetch(url: str, path: Path, md5: str, otherwise: str) -> None:
    """Download a file, going on from whatever an earlier attempt or command has left.

    Args:
        url: Where the file is.
        path: Where it goes. The caller holds a lock on that place.
        md5: Its published checksum.
        otherwise: Tells the user what else to do if this fails.
    """
    if path.is_file() and _md5(path) == md5:
        return
    partial = path.with_name(path.name + PARTIAL)
    partial.parent.mkdir(parents=True, exist_ok=True)

    def attempt() -> None:
        partial.touch()
        while True:
            size_before = partial.stat().st_size
            try:
                _download_rest(url, partial, f"Downloading {path.name}")
                break
            except FAULTS:
                # Only a try that brought nothing new counts, as a slow line may be cut often.
                if partial.stat().st_size <= size_before:
                    raise
        if _md5(partial) != md5:
            partial.unlink()
            raise ValueError("its checksum is not the published one")

    _retried(attempt, url, otherwise)
    publish(partial, path)


def _download_rest(url: str, partial: Path, work: str) -> None:
    start = partial.stat().st_size
    # Offsets count the bytes of the file itself, so it must not be compressed on the way.
    headers = {"Accept-Encoding": "identity"}
    if start:
        headers["Range"] = f"bytes={start}-"
    with requests.get(url, headers=headers, stream=True, timeout=SILENT_SECONDS) as response:
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # all of it is here already
        response.raise_for_status()
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            start = 0  # this server sends only whole files
        length = response.headers.get("Content-Length")
        total = start + int(length) if length else None
        with partial.open("r+b") as file:
            file.seek(start)
            for chunk in with_byte_progress(response.iter_content(CHUNK_BYTES), start, total, work):
                file.write(chunk)
            file.truncate()


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


class Archive:
    """Gives members by their names without folders. A RemoteZip would read them one at a time."""

    def __init__(self, url: str, otherwise: str) -> None:
        self._url, self._otherwise = url, otherwise
        self._fetcher = RemoteFetcher(url, requests.Session(), timeout=SILENT_SECONDS)
        with _retried(lambda: RemoteZip(url, timeout=SILENT_SECONDS), url, otherwise) as index:
            self.members = {info.filename.rpartition("/")[2]: info for info in index.infolist()}
            starts = [index.start_dir, *(info.header_offset for info in index.infolist())]
        self._ends = dict(pairwise(sorted(starts)))

    def read_all(self, names: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        def read(name: str) -> tuple[str, bytes]:
            info = self.members[name]
            return name, _retried(lambda: self._read(info), self._url, self._otherwise)

        # Unlike an executor, this pool does not hold up Ctrl-C until its requests have ended.
        with ThreadPool(CONNECTIONS) as pool:
            yield from pool.imap_unordered(read, names)

    def _read(self, info: zipfile.ZipInfo) -> bytes:
        start = info.header_offset
        record = io.BytesIO(self._fetcher.fetch((start, self._ends[start] - 1)).read())
        record.seek(sum(LOCAL_HEADER.unpack(record.read(LOCAL_HEADER.size))), io.SEEK_CUR)
        return zipfile.ZipExtFile(record, "r", info).read()  # checks the member's CRC


def _retried(attempt: Callable[[], Result], url: str, otherwise: str) -> Result:
    stop, wait = stop_after_attempt(TRIES), wait_exponential(FIRST_PAUSE)
    retrying = Retrying(retry=retry_if_exception(_may_pass), stop=stop, wait=wait, reraise=True)
    try:
        return retrying(attempt)
    except FAULTS as error:
        raise FedNASError(f"Could not download {url} ({error}). {otherwise}") from error


def _may_pass(error: BaseException) -> bool:
    # remotezip keeps only the text of the server's answer.
    lasting = isinstance(error, RangeNotSupported) or str(error)[:3] in ("401", "403", "404", "410")
    return isinstance(error, FAULTS) and not lasting
