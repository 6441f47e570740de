"""The coordinator's side of one site: the letters that wait for it, and its answer so far."""

import hashlib
import logging
import secrets
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from fednas.federation.channel import Envelope
from fednas.site.messages import Message
from fednas.study.chunks import CHUNK, GONE, NO_LETTER, RECEIVED, TAG_BYTES, Chunk
from fednas.study.wire import TROUBLES

LARGEST_HEADER = 2**23  # JSON takes many times its size to read

log = logging.getLogger(__name__)


@dataclass
class Pending:
    """An answer waits on the disk for its turn, so memory does not grow with the sites."""

    envelope: Envelope
    id: bytes
    file: Path
    done: Future[None] = field(default_factory=Future)
    sizes: tuple[int, int] | None = None  # of the header, and of all
    offsets: set[int] = field(default_factory=set)

    @classmethod
    def of(cls, envelope: Envelope, terms: bytes, spool: Path) -> Self:
        id = tag(terms) + secrets.token_bytes(TAG_BYTES)
        return cls(envelope, id, spool / id.hex())

    def answer(self) -> Message:
        """Empty, and so malformed, if it was refused."""
        if self.sizes is None:
            return Message(b"", b"")
        with self.file.open("rb") as file:
            return Message(file.read(self.sizes[0]), file.read())


def tag(terms: bytes) -> bytes:
    return hashlib.sha256(terms).digest()[:TAG_BYTES]


@dataclass
class Mailbox:
    """It is used on the network's thread alone, and keeps nothing that a restart would miss."""

    site: str
    terms: bytes = b""
    envelopes: deque[Pending] = field(default_factory=deque)
    inbox: str = ""  # where its latest poll waits for a letter
    heard: bool = False
    missed: bool = False  # a deadline, and has been silent since
    trouble: bytes = b""

    def current(self) -> Pending | None:
        while self.envelopes and self.envelopes[0].done.done():
            self.envelopes.popleft()
        return self.envelopes[0] if self.envelopes else None

    def notice(self) -> bytes:
        """The first chunk of its next letter."""
        pending = self.current()
        return Chunk.of(pending.id, *pending.envelope.message, 0).framed() if pending else NO_LETTER

    def serve(self, verb: str, request: bytes) -> bytes:
        """The reply to anything that the site may send."""
        self.heard, self.missed = True, False
        if verb == "poll":
            return self.notice()
        if verb == "trouble" and request in TROUBLES and request != self.trouble:
            self.trouble = request
            log.warning("Site %r %s. Its own log says why.", self.site, TROUBLES[request])
        try:
            chunk = Chunk.read(request)
        except ValueError:
            return GONE
        if verb == "get" and chunk.id == tag(self.terms) * 2:
            return Chunk.of(chunk.id, self.terms, b"", chunk.offset).framed()
        if not (pending := self.current()) or chunk.id != pending.id:
            return GONE
        if verb == "get":
            return Chunk.of(chunk.id, *pending.envelope.message, chunk.offset).framed()
        return self._put(pending, chunk) if verb == "put" and chunk.data else GONE

    def _put(self, pending: Pending, chunk: Chunk) -> bytes:
        if chunk.size > pending.envelope.most or chunk.header_size > LARGEST_HEADER:
            log.warning(
                "Site %r sent %s bytes, far more than was asked.", self.site, f"{chunk.size:,}"
            )
            pending.sizes = None
            pending.done.set_result(None)
            return GONE
        if chunk.offset == 0 or pending.sizes is None:  # a site that restarts may answer otherwise
            pending.sizes, pending.offsets = (chunk.header_size, chunk.size), set()
            pending.file.write_bytes(b"")
        if pending.sizes != (chunk.header_size, chunk.size):
            return GONE
        with pending.file.open("r+b") as file:
            file.seek(chunk.offset)
            file.write(chunk.data)
        pending.offsets.add(chunk.offset)
        if len(pending.offsets) * CHUNK >= chunk.size:
            self.trouble = b""
            pending.done.set_result(None)
        return RECEIVED
