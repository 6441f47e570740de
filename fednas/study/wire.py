"""The data that only a study across machines exchanges, beside a simulation's tasks and answers.

The coordinator sends each site a `StudyConfig`, and the site describes its data in a `Profile`.
An origin is a set of checksums that says which data a genotype or a model has been made from. The
rotation secret is shared by the sites alone, and hides their feature sums from the coordinator.
"""

from typing import Annotated, Any

from pydantic import Field

from fednas.options import Count, CountOrZero, Options
from fednas.secure import MIN_IMAGES

# The headers of the two messages that are not tasks.
DESCRIBE = b'{"kind":"describe"}'  # asks for a site's profile
FAREWELL = b'{"kind":"farewell"}'  # ends the study; any payload says why the site has no model
# All that a site says of an error. The rest may name its files, and stays in its own log.
TROUBLES = {
    b"data": "cannot read its data, or its data has changed",
    b"refusal": "refuses a task, or the study",
    b"task": "failed at a task",
}
UNREADABLE_MESSAGE = (
    "This site cannot read a message from the coordinator. Check with the person who runs `fednas "
    "serve` that both have the same version of FedNAS, and then run this command again."
)

Name = Annotated[str, Field(max_length=200)]
BoundedCount = Annotated[CountOrZero, Field(le=10**8)]
PublicKey = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
SealedSecret = Annotated[str, Field(pattern=r"^[0-9a-f]{96}$")]


class JoinOptions(Options):
    """The options that a site's operator has given to `fednas join`."""

    settings: tuple[str, ...]  # the key=value arguments, such as its data's path and its device
    trust: bool = False  # whether the study may import code that is not part of FedNAS
    min_images: Count = MIN_IMAGES  # the fewest images that any total or figure may cover
    allow_plain: bool = False  # whether the coordinator may read this site's own values
    keep_messages: bool = False  # whether to store a copy of all that is sent


class Assignment(Options):
    """A site's part in a study, which the coordinator settles once all have sent a profile."""

    index: CountOrZero  # the site's number
    classes: tuple[Name, ...]  # of all sites, in the order of the model's outputs
    unseen: bool  # whether the site is only scored, and never trains
    sha256: str | None = None  # of its images and splits, once the study has begun
    public_keys: tuple[PublicKey, ...] = ()  # of all sites, under secure aggregation
    rotation_secret: SealedSecret | None = None  # from the first site, once the study has begun


class StudyConfig(Options):
    """All that a site is told about the study. No path is among the settings.

    In a site's messages.csv, its kind is `terms`.
    """

    version: str  # of the coordinator's FedNAS
    study_id: Name = ""  # empty for a study that version 0.3 began
    settings: dict[str, Any]  # by their dotted keys
    origins: tuple[dict[str, Any], ...] = ()  # of any genotype and weights that it starts from
    assignment: Assignment | None = None

    @property
    def secure(self) -> bool:
        """Whether the study uses secure aggregation."""
        return self.settings.get("secure_aggregation") is True

    @property
    def has_begun(self) -> bool:
        """Whether the site's assignment is final, so that the study's training can begin."""
        return bool(self.assignment and self.assignment.sha256)


class Profile(Options):
    """A site's description of its data. A site with another FedNAS sends only its version."""

    version: Name  # of FedNAS
    torch: Name = ""  # the version of PyTorch
    classes: Annotated[tuple[Name, ...], Field(max_length=100_000)] = ()
    shape: tuple[BoundedCount, BoundedCount, BoundedCount] = (0, 0, 0)  # channels, height, width
    decoding: dict[str, Any] | None = None  # how its files become 8-bit images
    min_images: Count = MIN_IMAGES
    only_tests: bool = False  # whether it has no training images
    public_key: PublicKey | None = None
    # The rest is sent only once the site has an assignment.
    counts: tuple[tuple[BoundedCount, ...], ...] = ()  # by split (train, val, test) and class
    sha256: Name = ""  # of its images, labels and splits
    tests_sha256: Name = ""  # of its test images
    origin: dict[str, Any] = Field(default_factory=dict)
    leaks: tuple[CountOrZero, ...] = ()  # indices of the config's origins that may hold its tests
    rotation_secrets: tuple[SealedSecret, ...] = ()  # from the first site, encrypted for each
