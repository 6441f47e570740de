"""Files, and chosen members of a zip archive, over HTTP."""

import io
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TypeVar

import pooch
import requests
from remotezip import RangeNotSupported, RemoteFetcher, RemoteZip, RemoteZipError
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential
from urllib3.exceptions import HTTPError

from fednas.errors import FedNASError
from fednas.heartbeat import activity

TRIES, FIRST_PAUSE, CONNECTIONS = 6, 0.5, 8
SILENT_SECONDS = 60  # after which a connection counts as lost
LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of its name and its extra field
DAMAGED = (ValueError, zipfile.BadZipFile, zlib.error, struct.error, EOFError)
FAULTS = (OSError, HTTPError, RemoteZipError, *DAMAGED)

Result = TypeVar("Result")


def fetch(url: str, path: Path, md5: str, otherwise: str) -> None:
    """`otherwise` tells the user what else to do if this fails."""
    downloader = pooch.HTTPDownloader(chunk_size=2**20, timeout=SILENT_SECONDS)

    def attempt() -> None:
        pooch.retrieve(url, f"md5:{md5}", path.name, path.parent, downloader=downloader)

    with activity(lambda: f"Downloading {path.name}"):
        _retried(attempt, url, otherwise)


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
