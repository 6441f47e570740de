"""The coordinator's state for one site: the envelopes that wait for it, and its answer so far.

An envelope is a message for one site. The site fetches it in chunks, and uploads its answer in
chunks, with the requests that `chunks.py` lists: `poll`, `get`, `put` and `trouble`. It also
fetches its config, which is the JSON of the study's settings and of its part in the study.
"""

import hashlib
import logging
import secrets
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from fednas.atomic import cannot_write
from fednas.console import size
from fednas.federation.channel import Envelope
from fednas.site.messages import Message
from fednas.study.chunks import DIGEST_BYTES, GONE, OK, TAG_BYTES, Chunk, Span, config_id
from fednas.study.wire import TROUBLES

MAX_HEADER_BYTES = 2**23  # parsing JSON takes many times its size in memory
SILENT_SECONDS = 10  # a site that sends nothing for this long counts as not connected

log = logging.getLogger(__name__)


def config_tag(config_json: bytes) -> bytes:
    """Return a short hash of a site's config, so that the site fetches it only when it changes."""
    return hashlib.sha256(config_json).digest()[:TAG_BYTES]


class AnswerId(NamedTuple):
    """Tells two answers to one envelope apart: a site that restarts may compute other bytes."""

    digest: bytes
    header_size: int
    size: int


@dataclass
class PendingAnswer:
    """An envelope that was posted to a site, and as much of the site's answer as has arrived.

    Attributes:
        id: The envelope's id, which every chunk of it and of its answer carries.
        file: Where the answer is collected, so that memory does not grow with the sites' number.
        done: Finishes when the answer is complete or refused, and is cancelled on withdrawal.
        answer_id: Identifies the answer that is arriving. None before its first chunk.
    """

    envelope: Envelope
    id: bytes
    file: Path
    done: Future[None] = field(default_factory=Future)
    answer_id: AnswerId | None = None
    bytes_sent: int = 0
    bytes_received: int = 0

    @classmethod
    def of(cls, envelope: Envelope, config_json: bytes, spool: Path) -> Self:
        """Give an envelope a new id, and a file for its answer.

        Args:
            config_json: The site's present config. Its hash becomes the first half of the id.
            spool: The folder in which answers wait.
        """
        id = config_tag(config_json) + secrets.token_bytes(TAG_BYTES)
        return cls(envelope, id, spool / id.hex())

    @property
    def is_settled(self) -> bool:
        """Whether the wait is over: the answer has come, or the envelope was withdrawn."""
        return self.done.done()

    def chunk_to_send(self, offset: int, length: int) -> Chunk:
        """Return up to `length` bytes of the envelope from `offset`, and count them as sent."""
        chunk = Chunk.of(Span(self.id, offset, length), *self.envelope.message)
        self.bytes_sent = min(chunk.end, chunk.size)
        return chunk

    def store_chunk(self, digest: bytes, chunk: Chunk) -> None:
        """Append the new bytes in a chunk of the answer to the file, unless they leave a gap.

        Args:
            digest: The hash of the whole answer. Another hash than before starts the file afresh.
            chunk: The part of the answer that has arrived.
        """
        answer_id = AnswerId(digest, chunk.header_size, chunk.size)
        if answer_id != self.answer_id:
            self.answer_id = answer_id
            self.bytes_received = 0
        if not chunk.offset <= self.bytes_received <= chunk.end:
            return
        try:
            with self.file.open("ab" if self.bytes_received else "wb") as file:
                file.write(chunk.data[self.bytes_received - chunk.offset :])
        except OSError as error:
            raise cannot_write(self.file, error) from error
        self.bytes_received = chunk.end

    def read_answer(self) -> Message:
        """Read the whole answer from its file. One that was refused as oversized reads as empty."""
        if self.answer_id is None:
            return Message(b"", b"")
        with self.file.open("rb") as file:
            header = file.read(self.answer_id.header_size)
            return Message(header, file.read())

    def describe_progress(self) -> str:
        """Return how far the site has come, for the log, such as "has sent 1 MB of 4 MB"."""
        if self.answer_id:
            return f"has sent {size(self.bytes_received)} of {size(self.answer_id.size)}"
        envelope_bytes = self.envelope.message.nbytes
        if 0 < self.bytes_sent < envelope_bytes:
            return f"has received {size(self.bytes_sent)} of {size(envelope_bytes)}"
        return "is working"


@dataclass
class Mailbox:
    """The envelopes that wait for one site, and the replies to that site's requests.

    It is served on the network's thread, and keeps nothing over a restart of the coordinator.

    Attributes:
        site: The site's name.
        config_json: The config that the site is to work under.
        has_connected: Whether the site has connected at all.
        missed_deadline: Whether it missed a deadline, and has requested nothing since.
        trouble: The word of its latest error report, until it answers again.
        last_alive: The `time.monotonic()` of its latest request or heartbeat.
        last_request: The same without heartbeats, which are all that a computing site sends.
    """

    site: str
    config_json: bytes = b""
    queue: deque[PendingAnswer] = field(default_factory=deque)
    has_connected: bool = False
    missed_deadline: bool = False
    trouble: bytes = b""
    last_alive: float = float("-inf")
    last_request: float = float("-inf")

    @property
    def is_connected(self) -> bool:
        """Whether the site has sent anything in the last SILENT_SECONDS."""
        return time.monotonic() - self.last_alive <= SILENT_SECONDS

    def drop_settled(self) -> None:
        """Take the envelopes that are answered or withdrawn off the front of the queue."""
        while self.queue and self.queue[0].is_settled:
            self.queue.popleft()

    def serve(self, verb: str, request: bytes) -> bytes | None:
        """Work out the reply to one request of the site. A malformed request gets GONE.

        Args:
            verb: The kind of request, such as "poll".
            request: Its content, which may be anything.

        Returns:
            The reply, or None for a poll that has to wait because the mailbox is empty.
        """
        self.missed_deadline = False
        try:
            if verb == "poll":
                return self._serve_poll(max_bytes=int(request))
            if verb == "get":
                return self._serve_get(Span.from_bytes(request))
            if verb == "put":
                chunk = Chunk.from_bytes(request[DIGEST_BYTES:])
                return self._serve_put(request[:DIGEST_BYTES], chunk)
        except ValueError:
            return GONE
        if verb == "trouble":
            self._log_trouble(request)
            return OK
        return GONE

    def _next_unanswered(self) -> PendingAnswer | None:
        """Return the envelope that the site is to answer next, or None if there is none."""
        self.drop_settled()
        return self.queue[0] if self.queue else None

    def _serve_poll(self, max_bytes: int) -> bytes | None:
        """Return the next envelope's first chunk, of up to `max_bytes`, or None without one."""
        if max_bytes < 0:
            return GONE
        pending = self._next_unanswered()
        return pending.chunk_to_send(0, max_bytes).to_bytes() if pending else None

    def _serve_get(self, span: Span) -> bytes:
        """Return the requested part of the config or the next envelope, or else GONE."""
        if span.id == config_id(config_tag(self.config_json)):
            return Chunk.of(span, self.config_json, b"").to_bytes()
        pending = self._next_unanswered()
        if pending is None or pending.id != span.id:
            return GONE
        return pending.chunk_to_send(span.offset, span.length).to_bytes()

    def _serve_put(self, digest: bytes, chunk: Chunk) -> bytes:
        """Store a chunk of the site's answer, whose whole content has the hash `digest`.

        Returns:
            The number of bytes that have arrived, in decimal digits. GONE if the answer is
            oversized, or no longer awaited.
        """
        pending = self._next_unanswered()
        if pending is None or pending.id != chunk.id:
            return GONE
        if chunk.size > pending.envelope.max_bytes or chunk.header_size > MAX_HEADER_BYTES:
            log.warning(
                "Site %r sent an answer of %s bytes, which is far too large. It is left out.",
                self.site,
                f"{chunk.size:,}",
            )
            pending.answer_id = None
            pending.done.set_result(None)
            return GONE
        pending.store_chunk(digest, chunk)
        if pending.bytes_received == chunk.size:
            self.trouble = b""
            pending.done.set_result(None)
        return b"%d" % pending.bytes_received

    def _log_trouble(self, word: bytes) -> None:
        """Log the site's one-word report of an error, unless it is unknown or a repeat."""
        if word in TROUBLES and word != self.trouble:
            self.trouble = word
            log.warning("Site %r %s. The log at that site says why.", self.site, TROUBLES[word])
