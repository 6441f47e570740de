"""Downloads files, and chosen members of a zip archive, over HTTP with retries."""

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

TRIES = 6
FIRST_PAUSE = 0.5  # seconds before the second try. Each later pause is twice as long
CONNECTIONS = 8
SILENT_SECONDS = 60  # after which a connection counts as lost
CHUNK_BYTES = 2**14  # a cut loses the chunk that it falls in
LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of its name and its extra field
DAMAGE_ERRORS = (ValueError, zipfile.BadZipFile, zlib.error, struct.error, EOFError)
DOWNLOAD_ERRORS = (OSError, HTTPError, RemoteZipError, *DAMAGE_ERRORS)

Result = TypeVar("Result")


def fetch(url: str, path: Path, md5: str, advice: str) -> None:
    """Download a file, resuming from whatever an earlier attempt or command has left.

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
        """Download the rest of the file while data keeps coming, then verify its checksum."""
        partial.touch()
        while True:
            size_before = partial.stat().st_size
            try:
                _download_rest(url, partial, f"Downloading {path.name}")
                break
            except DOWNLOAD_ERRORS:
                # Only a try that brought nothing new counts, as a slow line may be cut often.
                if partial.stat().st_size <= size_before:
                    raise
        if _md5(partial) != md5:
            partial.unlink()
            raise ValueError("its checksum is not the published one")

    _retry(attempt, url, advice)
    publish(partial, path)


def _download_rest(url: str, partial: Path, description: str) -> None:
    """Append the missing bytes to a partly downloaded file, or start again if it cannot resume.

    Args:
        url: Where the file is.
        partial: The part that has arrived so far, which may be empty.
        description: The label of the progress bar.
    """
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
            chunks = response.iter_content(CHUNK_BYTES)
            for chunk in with_byte_progress(chunks, start, total, description):
                file.write(chunk)
            file.truncate()


def _md5(path: Path) -> str:
    """Return a file's MD5 checksum in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


class Archive:
    """A zip archive on a web server, whose members are downloaded singly and in parallel.

    A `RemoteZip` alone would read them one at a time. `members` maps each one's file name, without
    folders, to its `ZipInfo`.
    """

    def __init__(self, url: str, advice: str) -> None:
        """Download the archive's index.

        Args:
            url: Where the archive is. The server must support range requests.
            advice: Tells the user what else to do if a download fails.
        """
        self._url = url
        self._advice = advice
        self._fetcher = RemoteFetcher(url, requests.Session(), timeout=SILENT_SECONDS)
        with _retry(lambda: RemoteZip(url, timeout=SILENT_SECONDS), url, advice) as index:
            self.members = {info.filename.rpartition("/")[2]: info for info in index.infolist()}
            starts = [index.start_dir, *(info.header_offset for info in index.infolist())]
        self._ends = dict(pairwise(sorted(starts)))  # where each member ends, by where it starts

    def read_all(self, names: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        """Download the named members in parallel, and yield each name and content as it arrives."""

        def read(name: str) -> tuple[str, bytes]:
            """Download one member with retries, and return its name and content."""
            info = self.members[name]
            return name, _retry(lambda: self._read(info), self._url, self._advice)

        # Unlike an executor, this pool does not hold up Ctrl-C until its requests have ended.
        with ThreadPool(CONNECTIONS) as pool:
            yield from pool.imap_unordered(read, names)

    def _read(self, info: zipfile.ZipInfo) -> bytes:
        """Download one member with a range request, and return its decompressed content."""
        start = info.header_offset
        record = io.BytesIO(self._fetcher.fetch((start, self._ends[start] - 1)).read())
        record.seek(sum(LOCAL_HEADER.unpack(record.read(LOCAL_HEADER.size))), io.SEEK_CUR)
        return zipfile.ZipExtFile(record, "r", info).read()  # checks the member's CRC


def _retry(attempt: Callable[[], Result], url: str, advice: str) -> Result:
    """Call `attempt` until it succeeds, up to `TRIES` times with growing pauses.

    Args:
        attempt: Does the download, and gives the result.
        url: What it downloads, for the error message.
        advice: Tells the user what else to do if it keeps failing.
    """
    retrying = Retrying(
        retry=retry_if_exception(_is_transient),
        stop=stop_after_attempt(TRIES),
        wait=wait_exponential(FIRST_PAUSE),
        reraise=True,
    )
    try:
        return retrying(attempt)
    except DOWNLOAD_ERRORS as error:
        raise FedNASError(f"Could not download {url} ({error}). {advice}") from error


def _is_transient(error: BaseException) -> bool:
    """Tell whether a failed download is worth retrying. A lost connection is, and a 404 is not."""
    # remotezip keeps only the text of the server's answer.
    is_permanent = isinstance(error, RangeNotSupported) or str(error)[:3] in (
        "401",
        "403",
        "404",
        "410",
    )
    return isinstance(error, DOWNLOAD_ERRORS) and not is_permanent
