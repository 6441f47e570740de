"""A message on its way to or from a site, and how much of it may be in flight."""

import hashlib
import logging
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass

from fednas.console import duration, size
from fednas.study.chunks import DIGEST_BYTES, MAX_CHUNK_BYTES, Chunk, Span
from fednas.study.progress import Reminder

# The window holds about this much of the line's time. More would delay every sign of life, and
# less would leave a long line idle.
WINDOW_SECONDS = 3
MIN_WINDOW_BYTES, FIRST_WINDOW_BYTES = 2**14, 2**16
CHUNKS_PER_WINDOW = 4
MAX_GROWTH = 4  # in one round trip, since a throttled line lets a first burst through

log = logging.getLogger(__name__)


@dataclass
class Window:
    """The bytes that may be in flight in one direction, which follow the line's measured rate."""

    nbytes: int = FIRST_WINDOW_BYTES

    @property
    def chunk_bytes(self) -> int:
        return min(self.nbytes // CHUNKS_PER_WINDOW, MAX_CHUNK_BYTES)

    def observe(self, delivered: int, seconds: float) -> None:
        """Learn from one round trip, in which the line delivered so many bytes."""
        fitting = int(delivered * WINDOW_SECONDS / max(seconds, WINDOW_SECONDS / MAX_GROWTH))
        if seconds > WINDOW_SECONDS:
            self.nbytes = max(fitting, MIN_WINDOW_BYTES)
        else:  # a small message that arrives in time does not show that the line is slow
            self.nbytes = max(fitting, self.nbytes)

    def limit_to(self, max_bytes: int) -> None:
        self.nbytes = max(min(self.nbytes, max_bytes), MIN_WINDOW_BYTES)


class Transfer(ABC):
    """It outlives a connection, and so goes on from where it was.

    Attributes:
        position: The bytes that are known to have arrived, from the message's start.
    """

    VERB: str
    ACTIVITY: str

    def __init__(self, id: bytes, size: int) -> None:
        self.id = id
        self.size = size
        self.position = 0
        self.is_complete = False
        self._reminder = Reminder()
        self._last_report = time.monotonic(), 0

    @abstractmethod
    def request(self, offset: int, length: int) -> bytes:
        """Make the request that moves a part of the message."""

    @abstractmethod
    def accept(self, reply: bytes) -> None:
        """Advance by the reply to such a request."""

    def show_progress(self) -> None:
        if self.is_complete or not self._reminder.is_due():
            return
        then, position_then = self._last_report
        self._last_report = time.monotonic(), self.position
        rate = max(1, (self.position - position_then) / max(time.monotonic() - then, 1e-3))
        log.info(
            "%s: %s of %s, at %s a second. About %s left.",
            self.ACTIVITY,
            size(self.position),
            size(self.size),
            size(rate),
            duration((self.size - self.position) / rate),
        )


class Download(Transfer):
    VERB, ACTIVITY = "get", "Receiving"

    def __init__(self, first_reply: bytes) -> None:
        first = Chunk.read(first_reply)
        super().__init__(first.id, first.size)
        self._header_size = first.header_size
        self._content = bytearray()
        self.accept(first_reply)

    def request(self, offset: int, length: int) -> bytes:
        return Span(self.id, offset, length).framed()

    def accept(self, reply: bytes) -> None:
        chunk = Chunk.read(reply)
        if (chunk.id, chunk.offset) != (self.id, self.position):
            raise ValueError("another chunk than was asked for")
        self._content += chunk.data
        self.position = chunk.end
        self.is_complete = self.position == self.size

    def header_and_payload(self) -> tuple[bytes, bytes]:
        content = memoryview(self._content)
        return bytes(content[: self._header_size]), bytes(content[self._header_size :])


class Upload(Transfer):
    VERB, ACTIVITY = "put", "Sending"

    def __init__(self, id: bytes, header: bytes, payload: bytes) -> None:
        super().__init__(id, len(header) + len(payload))
        self._header = header
        self._payload = payload
        # The coordinator joins only chunks with one digest. So a site that has restarted goes on
        # if it has computed the same answer, and starts afresh if not.
        digest = hashlib.sha256(header)
        digest.update(payload)
        self._digest = digest.digest()[:DIGEST_BYTES]

    def request(self, offset: int, length: int) -> bytes:
        chunk = Chunk.of(Span(self.id, offset, length), self._header, self._payload)
        return self._digest + chunk.framed()

    def accept(self, reply: bytes) -> None:
        self.position = int(reply)
        if not 0 <= self.position <= self.size:
            raise ValueError("a position outside the answer")
        self.is_complete = self.position == self.size
