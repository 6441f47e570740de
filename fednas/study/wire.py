"""What a real study adds to a simulation's messages: its terms, and a site's profile."""

from typing import Annotated, Any

from pydantic import Field

from fednas.errors import FedNASError
from fednas.options import CountOrZero, Options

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
