"""What a real study adds to a simulation's messages: its configuration, and a site's profile."""

from typing import Annotated, Any

from pydantic import Field

from fednas.options import Count, CountOrZero, Options
from fednas.secure import MIN_IMAGES

# Headers of the two messages that are no tasks. A farewell's payload says why a site has no model.
DESCRIBE, FAREWELL = b'{"kind":"describe"}', b'{"kind":"farewell"}'
# All that a site says of an error. The rest may name its files, and stays in its own log.
TROUBLES = {
    b"data": "cannot read its data, or its data has changed",
    b"refusal": "refuses a task, or the study",
    b"task": "failed at a task",
}

Name = Annotated[str, Field(max_length=200)]
Images = Annotated[CountOrZero, Field(le=10**8)]
PublicKey = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
SealedSecret = Annotated[str, Field(pattern=r"^[0-9a-f]{96}$")]


class Rules(Options):
    """What a site's operator has decided."""

    settings: tuple[str, ...]  # where its data lies, and its device
    trust: bool = False  # whether the study may import code that is not part of FedNAS
    min_images: Count = MIN_IMAGES  # that any total or figure must cover
    allow_plain: bool = False  # whether the coordinator may read this site's own values
    keep_messages: bool = False


class Assignment(Options):
    """A site's place in a study, once all have named their classes."""

    index: CountOrZero
    classes: tuple[Name, ...]
    unseen: bool
    sha256: str | None = None  # of its images and splits, once the study has begun
    public_keys: tuple[PublicKey, ...] = ()  # of all sites, under secure aggregation
    rotation_secret: SealedSecret | None = None  # from the first site, once the study has begun


class StudyConfig(Options):
    """All that a site learns of the study as it begins. No path is among the settings."""

    version: str
    study_id: Name = ""  # empty for a study that the third release began
    settings: dict[str, Any]  # by their dotted keys
    origins: tuple[dict[str, Any], ...] = ()  # of any given genotype and weights
    assignment: Assignment | None = None

    @property
    def secure(self) -> bool:
        return self.settings.get("secure_aggregation") is True

    @property
    def has_begun(self) -> bool:
        return bool(self.assignment and self.assignment.sha256)


class Profile(Options):
    """What a site says of itself as a study begins. One of another version says only that."""

    version: Name
    torch: Name = ""
    classes: Annotated[tuple[Name, ...], Field(max_length=100_000)] = ()
    shape: tuple[Images, Images, Images] = (0, 0, 0)  # channels, height, width
    decoding: dict[str, Any] | None = None
    min_images: Count = MIN_IMAGES
    only_tests: bool = False  # whether it has no training images
    public_key: PublicKey | None = None
    # Those that need an assignment:
    counts: tuple[tuple[Images, ...], ...] = ()  # by split and class
    sha256: Name = ""
    tests_sha256: Name = ""
    origin: dict[str, Any] = Field(default_factory=dict)
    leaks: tuple[CountOrZero, ...] = ()  # the given origins that may have met its test images
    rotation_secrets: tuple[SealedSecret, ...] = ()  # from the first site, sealed for each
