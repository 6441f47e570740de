"""What a real study adds to a simulation's messages: its terms, a site's profile, and chunks."""

import struct
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field

from fednas.errors import FedNASError
from fednas.options import CountOrZero, Options

CHUNK = 2**19
TAG_BYTES = 8  # a letter's id is its terms' tag, and then a random one
FRAME = struct.Struct("!16sQQQ")
NO_LETTER, RECEIVED, GONE = b"", b"received", b"gone"
# Headers of the two letters that are no tasks. A farewell's payload says any trouble.
DESCRIBE, FAREWELL = b'{"kind":"describe"}', b'{"kind":"farewell"}'
# All that a site says of an error. The rest may name its files, and stays in its own log.
TROUBLES = {
    b"data": "cannot read its data, or its data has changed",
    b"refusal": "refuses a task",
    b"task": "failed at a task",
}

Name = Annotated[str, Field(max_length=200)]
Images = Annotated[CountOrZero, Field(le=10**8)]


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


class Rules(Options):
    """What a site's operator has decided."""

    settings: tuple[str, ...]  # where its data lies, and its device
    trust: bool
    fewest: int  # images that any sum must cover


class Refusal(FedNASError):
    """Of something that the coordinator asked a site to do."""


class Assignment(Options):
    """A site's place in a study, once all have named their classes."""

    index: CountOrZero
    classes: tuple[Name, ...]
    unseen: bool
    sha256: str | None = None  # of its images and splits, once the study has begun


class StudyConfig(Options):
    """All that a site learns of the study. No path is among the settings."""

    version: str
    settings: dict[str, Any]  # by their dotted keys
    origins: tuple[dict[str, Any], ...] = ()  # of any given genotype and weights
    seat: Assignment | None = None


class Profile(Options):
    """All that the coordinator learns of a site's data. Another version says only that."""

    version: Name
    torch: Name = ""
    classes: Annotated[tuple[Name, ...], Field(max_length=100_000)] = ()
    shape: tuple[Images, Images, Images] = (0, 0, 0)  # channels, height, width
    decoding: dict[str, Any] | None = None
    # Those that need a seat:
    counts: tuple[tuple[Images, ...], ...] = ()  # by split and class
    sha256: Name = ""
    tests_sha256: Name = ""
    origin: dict[str, Any] = Field(default_factory=dict)
    leaks: tuple[CountOrZero, ...] = ()  # the terms' origins that may have met its test images
