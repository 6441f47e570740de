"""A site's download or upload of one message, and how much of it may be in flight.

A message is a JSON header followed by a binary payload, and has an id. It moves in chunks, each
with one request of the site and one reply of the coordinator.
"""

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
MIN_WINDOW_BYTES = 2**14
FIRST_WINDOW_BYTES = 2**16
CHUNKS_PER_WINDOW = 4
MAX_GROWTH = 4  # in one round trip, since a throttled line lets a first burst through

log = logging.getLogger(__name__)


@dataclass
class SendWindow:
    """The number of bytes that may be in flight in one direction. It follows the measured rate."""

    nbytes: int = FIRST_WINDOW_BYTES

    @property
    def chunk_bytes(self) -> int:
        """The size of one chunk, such that several fit into the window."""
        return min(self.nbytes // CHUNKS_PER_WINDOW, MAX_CHUNK_BYTES)

    def adapt(self, delivered_bytes: int, seconds: float) -> None:
        """Resize the window to hold WINDOW_SECONDS of data, at the rate of one round trip.

        Args:
            delivered_bytes: What was in flight as that round trip began, and so has now arrived.
            seconds: How long the round trip took.
        """
        bounded_seconds = max(seconds, WINDOW_SECONDS / MAX_GROWTH)
        target_bytes = int(delivered_bytes * WINDOW_SECONDS / bounded_seconds)
        if seconds > WINDOW_SECONDS:
            self.nbytes = max(target_bytes, MIN_WINDOW_BYTES)
        else:  # a small message that arrives in time does not show that the line is slow
            self.nbytes = max(target_bytes, self.nbytes)

    def limit_to(self, max_bytes: int) -> None:
        """Shrink the window to at most `max_bytes`, but never below MIN_WINDOW_BYTES."""
        self.nbytes = max(min(self.nbytes, max_bytes), MIN_WINDOW_BYTES)


class Transfer(ABC):
    """The state of one download or upload. It outlives a connection, and so can be resumed.

    Attributes:
        position: The bytes that are known to have arrived, from the message's start.
    """

    VERB: str  # the kind of request that moves a chunk
    ACTIVITY: str  # the word for it in the log

    def __init__(self, id: bytes, size: int) -> None:
        """Begin at the start of the message with that id, which has `size` bytes."""
        self.id = id
        self.size = size
        self.position = 0
        self.is_complete = False
        self._reminder = Reminder()
        self._logged_at = time.monotonic()
        self._logged_position = 0

    @abstractmethod
    def make_request(self, offset: int, length: int) -> bytes:
        """Return the request that moves `length` bytes of the message, from `offset` on."""

    @abstractmethod
    def take_reply(self, reply: bytes) -> None:
        """Advance the position by the coordinator's reply to a request, or raise ValueError."""

    def log_progress(self) -> None:
        """Log the bytes so far, the rate and the time left, if such a line is due."""
        if self.is_complete or not self._reminder.is_due():
            return
        now = time.monotonic()
        seconds = max(now - self._logged_at, 1e-3)
        rate = max(1, (self.position - self._logged_position) / seconds)
        self._logged_at = now
        self._logged_position = self.position
        log.info(
            "%s: %s of %s, at %s a second. About %s left.",
            self.ACTIVITY,
            size(self.position),
            size(self.size),
            size(rate),
            duration((self.size - self.position) / rate),
        )


class Download(Transfer):
    """A message that the site is receiving."""

    VERB = "get"
    ACTIVITY = "Receiving"

    def __init__(self, first_reply: bytes) -> None:
        """Begin a download from its first chunk, as the coordinator sent it."""
        first = Chunk.from_bytes(first_reply)
        super().__init__(first.id, first.size)
        self._header_size = first.header_size
        self._content = bytearray()
        self.take_reply(first_reply)

    def make_request(self, offset: int, length: int) -> bytes:
        """Return the request for `length` bytes of the message, from `offset` on."""
        return Span(self.id, offset, length).to_bytes()

    def take_reply(self, reply: bytes) -> None:
        """Append the chunk in that reply. Raises ValueError unless it is the next one."""
        chunk = Chunk.from_bytes(reply)
        if (chunk.id, chunk.offset) != (self.id, self.position):
            raise ValueError("another chunk than was asked for")
        self._content += chunk.data
        self.position = chunk.end
        self.is_complete = self.position == self.size

    def header_and_payload(self) -> tuple[bytes, bytes]:
        """Split the complete message into its header and its payload."""
        content = memoryview(self._content)
        return bytes(content[: self._header_size]), bytes(content[self._header_size :])


class Upload(Transfer):
    """An answer that the site is sending."""

    VERB = "put"
    ACTIVITY = "Sending"

    def __init__(self, id: bytes, header: bytes, payload: bytes) -> None:
        """Prepare to send a header and a payload, as the answer to the message with that id."""
        super().__init__(id, len(header) + len(payload))
        self._header = header
        self._payload = payload
        # The coordinator joins only chunks with one digest. So a site that has restarted goes on
        # if it has computed the same answer, and starts afresh if not.
        digest = hashlib.sha256(header)
        digest.update(payload)
        self._digest = digest.digest()[:DIGEST_BYTES]

    def make_request(self, offset: int, length: int) -> bytes:
        """Return the request that carries `length` bytes of the answer, from `offset` on."""
        chunk = Chunk.of(Span(self.id, offset, length), self._header, self._payload)
        return self._digest + chunk.to_bytes()

    def take_reply(self, reply: bytes) -> None:
        """Take the position from the reply, which counts the bytes that the coordinator has."""
        self.position = int(reply)
        if not 0 <= self.position <= self.size:
            raise ValueError("a position outside the answer")
        self.is_complete = self.position == self.size
