"""The coordinator's side of one site: the envelopes that wait for it, and its answer so far."""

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
from fednas.study.chunks import DIGEST_BYTES, GONE, OK, TAG_BYTES, Chunk, Span
from fednas.study.wire import TROUBLES

MAX_HEADER_BYTES = 2**23  # JSON takes many times its size to read
SILENT_SECONDS = 10  # after which a site counts as not connected

log = logging.getLogger(__name__)


def tag(terms: bytes) -> bytes:
    """Name a study's terms briefly, so that a site fetches them only when they change."""
    return hashlib.sha256(terms).digest()[:TAG_BYTES]


class AnswerId(NamedTuple):
    """Tells two answers to one envelope apart: a site that restarts may compute other bytes."""

    digest: bytes
    header_size: int
    size: int


@dataclass
class Pending:
    """An envelope, and its answer. That waits on the disk, so memory does not grow with sites."""

    envelope: Envelope
    id: bytes
    file: Path
    done: Future[None] = field(default_factory=Future)
    answer_id: AnswerId | None = None
    bytes_sent: int = 0
    bytes_received: int = 0

    @classmethod
    def of(cls, envelope: Envelope, terms: bytes, spool: Path) -> Self:
        id = tag(terms) + secrets.token_bytes(TAG_BYTES)
        return cls(envelope, id, spool / id.hex())

    def cut(self, offset: int, length: int) -> Chunk:
        """Cut a chunk out of the envelope, to be sent."""
        chunk = Chunk.of(Span(self.id, offset, length), *self.envelope.message)
        self.bytes_sent = min(chunk.end, chunk.size)
        return chunk

    def store(self, digest: bytes, chunk: Chunk) -> None:
        """Append what is new in a chunk of the answer. A chunk of another answer starts afresh."""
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

    def answer(self) -> Message:
        """Read the whole answer. One that was refused is empty, and so malformed."""
        if self.answer_id is None:
            return Message(b"", b"")
        with self.file.open("rb") as file:
            header = file.read(self.answer_id.header_size)
            return Message(header, file.read())

    def progress(self) -> str:
        """Say how far the site has come."""
        if answer_id := self.answer_id:
            return f"has sent {size(self.bytes_received)} of {size(answer_id.size)}"
        envelope_bytes = self.envelope.message.nbytes
        if 0 < self.bytes_sent < envelope_bytes:
            return f"has received {size(self.bytes_sent)} of {size(envelope_bytes)}"
        return "is working"


@dataclass
class Mailbox:
    """Serves one site's requests, on the network's thread. It keeps nothing for a restart."""

    site: str
    terms: bytes = b""
    queue: deque[Pending] = field(default_factory=deque)
    heard: bool = False  # whether the site has called at all
    missed: bool = False  # a deadline, and has asked for nothing since
    trouble: bytes = b""
    # By time.monotonic(). A site that computes still sends signs of life, but asks for nothing.
    last_alive: float = float("-inf")
    last_request: float = float("-inf")

    @property
    def is_connected(self) -> bool:
        return time.monotonic() - self.last_alive <= SILENT_SECONDS

    def current(self) -> Pending | None:
        """Drop the envelopes that are answered or withdrawn, and give the next one."""
        while self.queue and self.queue[0].done.done():
            self.queue.popleft()
        return self.queue[0] if self.queue else None

    def serve(self, verb: str, request: bytes) -> bytes | None:
        """Reply to anything that the site may send. None means that a poll has to wait."""
        self.missed = False
        try:
            if verb == "poll":
                return self._poll(length=int(request))
            if verb == "get":
                return self._get(Span.read(request))
            if verb == "put":
                return self._put(request[:DIGEST_BYTES], Chunk.read(request[DIGEST_BYTES:]))
        except ValueError:
            return GONE
        if verb == "trouble":
            self._note_trouble(request)
            return OK
        return GONE

    def _poll(self, length: int) -> bytes | None:
        if length < 0:
            return GONE
        pending = self.current()
        return pending.cut(0, length).framed() if pending else None

    def _get(self, span: Span) -> bytes:
        if span.id == tag(self.terms) * 2:
            return Chunk.of(span, self.terms, b"").framed()
        pending = self.current()
        if pending is None or pending.id != span.id:
            return GONE
        return pending.cut(span.offset, span.length).framed()

    def _put(self, digest: bytes, chunk: Chunk) -> bytes:
        pending = self.current()
        if pending is None or pending.id != chunk.id:
            return GONE
        if chunk.size > pending.envelope.max_bytes or chunk.header_size > MAX_HEADER_BYTES:
            log.warning(
                "Site %r sent %s bytes, far more than was asked.", self.site, f"{chunk.size:,}"
            )
            pending.answer_id = None
            pending.done.set_result(None)
            return GONE
        pending.store(digest, chunk)
        if pending.bytes_received == chunk.size:
            self.trouble = b""
            pending.done.set_result(None)
        return b"%d" % pending.bytes_received

    def _note_trouble(self, word: bytes) -> None:
        if word in TROUBLES and word != self.trouble:
            self.trouble = word
            log.warning("Site %r %s. Its own log says why.", self.site, TROUBLES[word])
