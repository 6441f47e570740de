"""The requests that a site sends to the coordinator, and the chunks that messages travel in.

Only sites ask. A request goes to the subject `up.USER.PROTOCOL-VERB`, and gets one reply:

| Verb    | Request                          | Reply                                           |
|---------|----------------------------------|-------------------------------------------------|
| hello   | A random id of this process      | The bytes that it may have in flight, or TAKEN  |
| alive   |                                  | OK                                              |
| poll    | The bytes that it wants          | The first Chunk of an envelope, once one waits  |
| get     | A Span                           | That Chunk, or GONE                             |
| put     | The answer's digest, and a Chunk | The bytes of it that have arrived, or GONE      |
| trouble | One word                         | OK                                              |

Counts are written in decimal digits. A connection that has not said hello gets STRANGER.
"""

import struct
from typing import NamedTuple, Self

PROTOCOL = "2"  # raise it with any change to the table above
OK, GONE, TAKEN, STRANGER = b"ok", b"gone", b"taken", b"stranger"

MAX_CHUNK_BYTES = 2**18
MAX_WINDOW_BYTES = 2**22  # in flight to or from one site
TAG_BYTES = 8  # an envelope's id is the tag of its terms, and then as many random bytes
DIGEST_BYTES = 16

# These two never change, so that a site of any version can read why it is turned away.
CHUNK_FIELDS = struct.Struct("!16sQQQ")
OTHER_VERSION_HEADER = b'{"kind":"farewell"}'

SPAN_FIELDS = struct.Struct("!16sQQ")


class Span(NamedTuple):
    """The part of a message that a site asks for."""

    id: bytes
    offset: int
    length: int

    @classmethod
    def read(cls, frame: bytes) -> Self:
        """Parse a frame, or raise ValueError."""
        if len(frame) != SPAN_FIELDS.size:
            raise ValueError("no span")
        return cls(*SPAN_FIELDS.unpack(frame))

    def framed(self) -> bytes:
        return SPAN_FIELDS.pack(*self)


class Chunk(NamedTuple):
    """A part of a message, whose header and payload are laid end to end."""

    id: bytes
    header_size: int
    size: int  # of the header and the payload together
    offset: int
    data: bytes

    @classmethod
    def of(cls, span: Span, header: bytes, payload: bytes) -> Self:
        """Cut a span out of a message. It stops at the message's end, or at MAX_CHUNK_BYTES."""
        start = span.offset
        end = start + min(span.length, MAX_CHUNK_BYTES)
        of_payload = payload[max(0, start - len(header)) : max(0, end - len(header))]
        size = len(header) + len(payload)
        return cls(span.id, len(header), size, start, header[start:end] + of_payload)

    @classmethod
    def read(cls, frame: bytes) -> Self:
        """Parse a frame, or raise ValueError."""
        if len(frame) < CHUNK_FIELDS.size:
            raise ValueError("too short for a chunk")
        id, header_size, size, offset = CHUNK_FIELDS.unpack_from(frame)
        chunk = cls(id, header_size, size, offset, frame[CHUNK_FIELDS.size :])
        if chunk.header_size > chunk.size or chunk.end > chunk.size:
            raise ValueError("no part of its message")
        return chunk

    @property
    def end(self) -> int:
        return self.offset + len(self.data)

    def framed(self) -> bytes:
        return CHUNK_FIELDS.pack(self.id, self.header_size, self.size, self.offset) + self.data
