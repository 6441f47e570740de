"""The protocol between a site and the coordinator: the requests, and the chunks of a message.

A message is a JSON header followed by a binary payload. An envelope is a message for one site.
Only sites ask. A request goes to the NATS subject `up.USER.PROTOCOL-VERB`, and gets one reply:

| Verb    | Request                          | Reply                                           |
|---------|----------------------------------|-------------------------------------------------|
| hello   | A random id of this process      | The bytes that it may have in flight, or TAKEN  |
| alive   |                                  | OK                                              |
| poll    | The bytes that it wants          | The first Chunk of an envelope, once one waits  |
| get     | A Span                           | That Chunk, or GONE                             |
| put     | The answer's digest, and a Chunk | The bytes of it that have arrived, or GONE      |
| trouble | One word on an error             | OK                                              |

Counts are written in decimal digits.
"""

import struct
from typing import NamedTuple, Self

PROTOCOL = "2"  # raise it with any change to the table above
OK = b"ok"
GONE = b"gone"  # the coordinator has withdrawn that message, or never had it
TAKEN = b"taken"  # another process is connected with the same certificate
STRANGER = b"stranger"  # the reply to any connection that has not said hello

MAX_CHUNK_BYTES = 2**18
MAX_WINDOW_BYTES = 2**22  # the most that may be in flight to or from one site
# An envelope's id is a tag, which is a short hash of the site's config, and as many random bytes.
TAG_BYTES = 8
DIGEST_BYTES = 16

# These two never change, so that a site of any version can read why it is turned away.
CHUNK_FIELDS = struct.Struct("!16sQQQ")
OTHER_VERSION_HEADER = b'{"kind":"farewell"}'

SPAN_FIELDS = struct.Struct("!16sQQ")


def config_id(tag: bytes) -> bytes:
    """Return the id under which a site fetches its config, from that config's short hash."""
    return tag + tag


class Span(NamedTuple):
    """A range of bytes in the message with that id, which a site asks for."""

    id: bytes
    offset: int
    length: int

    @classmethod
    def from_bytes(cls, encoded: bytes) -> Self:
        """Parse a span as it was sent, or raise ValueError."""
        if len(encoded) != SPAN_FIELDS.size:
            raise ValueError("a span has the wrong length")
        return cls(*SPAN_FIELDS.unpack(encoded))

    def to_bytes(self) -> bytes:
        """Encode the span for sending."""
        return SPAN_FIELDS.pack(*self)


class Chunk(NamedTuple):
    """A part of a message, whose header and payload are laid end to end."""

    id: bytes  # of the message
    header_size: int
    size: int  # of the header and the payload together
    offset: int  # of `data` in the message
    data: bytes

    @classmethod
    def of(cls, span: Span, header: bytes, payload: bytes) -> Self:
        """Cut a span out of a message. It stops at the message's end, or at MAX_CHUNK_BYTES."""
        start = span.offset
        end = start + min(span.length, MAX_CHUNK_BYTES)
        payload_part = payload[max(0, start - len(header)) : max(0, end - len(header))]
        size = len(header) + len(payload)
        return cls(span.id, len(header), size, start, header[start:end] + payload_part)

    @classmethod
    def from_bytes(cls, encoded: bytes) -> Self:
        """Parse a chunk as it was sent, or raise ValueError."""
        if len(encoded) < CHUNK_FIELDS.size:
            raise ValueError("a chunk is too short")
        id, header_size, size, offset = CHUNK_FIELDS.unpack_from(encoded)
        chunk = cls(id, header_size, size, offset, encoded[CHUNK_FIELDS.size :])
        if chunk.header_size > chunk.size or chunk.end > chunk.size:
            raise ValueError("a chunk lies outside its message")
        return chunk

    @property
    def end(self) -> int:
        """The position in the message just after this chunk's last byte."""
        return self.offset + len(self.data)

    def to_bytes(self) -> bytes:
        """Encode the chunk for sending."""
        return CHUNK_FIELDS.pack(self.id, self.header_size, self.size, self.offset) + self.data
