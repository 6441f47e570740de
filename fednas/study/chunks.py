"""How a message is cut into chunks for the line."""

import struct
from typing import NamedTuple, Self

CHUNK = 2**19
TAG_BYTES = 8  # an envelope's id is its terms' tag, and then a random one
FRAME = struct.Struct("!16sQQQ")
NO_LETTER, RECEIVED, GONE = b"", b"received", b"gone"


class Chunk(NamedTuple):
    """A part of a message's header and payload, laid end to end."""

    id: bytes
    header_size: int = 0
    size: int = 0
    offset: int = 0
    data: bytes = b""

    @classmethod
    def of(cls, id: bytes, header: bytes, payload: bytes, offset: int) -> Self:
        start, end = (max(0, each - len(header)) for each in (offset, offset + CHUNK))
        data = header[offset : offset + CHUNK] + payload[start:end]
        return cls(id, len(header), len(header) + len(payload), offset, data)

    @classmethod
    def read(cls, frame: bytes) -> Self:
        """Raises ValueError unless it is a whole chunk, or the request for one."""
        if len(frame) < FRAME.size:
            raise ValueError("too short")
        chunk = cls(*FRAME.unpack_from(frame), frame[FRAME.size :])  # type: ignore[call-arg]
        expected = min(CHUNK, chunk.size - chunk.offset) if chunk.size else 0
        if chunk.offset % CHUNK or chunk.header_size > chunk.size or len(chunk.data) != expected:
            raise ValueError("no part of its message")
        return chunk

    def framed(self) -> bytes:
        return FRAME.pack(*self[:4]) + self.data
