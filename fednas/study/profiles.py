"""What the coordinator knows about the sites of a study.

A profile is a site's description of its data: its classes, numbers of images and checksums. A
decoding says how its files become 8-bit images. The roster is the list of clients that a run's
training works from, and is the same for real and simulated sites.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import TypeAdapter, ValidationError

from fednas.data.files.scale import Decoding
from fednas.data.labels.spelling import merge_classes
from fednas.errors import FedNASError, choose_from
from fednas.federation.roster import Member, Roster
from fednas.options import Options
from fednas.site.origin import Origin
from fednas.store import migrate
from fednas.store.files import write_json
from fednas.study.wire import Profile

FORMAT = 2  # of profiles.json
DECODING: TypeAdapter[Decoding | None] = TypeAdapter(Decoding | None)


class Membership(Options):
    """The sites that take part in a study, with their profiles, as stored in profiles.json.

    It is settled as the study opens, and never changes afterwards.
    """

    study_id: str = ""  # empty for a study that version 0.3 began
    sites: dict[str, Profile]  # by name, in the order of their numbers
    absentees: tuple[str, ...] = ()  # sites that were enrolled, but not there as the study opened
    terms_sha256: str = ""  # of the config under which the sites described their data

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read and check a profiles.json file."""
        try:
            fields = json.loads(path.read_bytes())
            migrate.require_format(fields.pop("format"), (1, FORMAT), path)
            return cls.model_validate(fields)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise FedNASError(
                f"{path.parent} holds a simulation, or its {path.name} is damaged. Restore that, "
                "or choose another out=."
            ) from error

    def save(self, path: Path) -> None:
        """Write the membership to a profiles.json file."""
        write_json(path, {"format": FORMAT} | self.model_dump(mode="json"))

    def roster(self) -> Roster:
        """Build the run's list of clients from the profiles, with the classes of all sites."""
        profiles = list(self.sites.values())
        classes, _ = merge_classes(profile.classes for profile in profiles)
        site_decodings = [decoding_of(profile) for profile in profiles]
        decoding = _common_decoding([decoding for decoding in site_decodings if decoding])
        members = tuple(
            _roster_entry(index, site, profile, len(classes), decoding)
            for index, (site, profile) in enumerate(self.sites.items())
        )
        data_sha256 = self._combine_checksums([profile.sha256 for profile in profiles])
        facts = {
            "simulated": False,
            "natural_clients": True,
            "data_sha256": data_sha256,
            "splits_sha256": data_sha256,
            "test_images_sha256": self._combine_checksums(
                [profile.tests_sha256 for profile in profiles]
            ),
        }
        channels, height, width = profiles[0].shape
        return Roster(
            classes,
            channels,
            (height, width),
            members,
            decoding=decoding,
            facts=facts,
            warnings=tuple(self._warnings(members, classes)),
            simulated=False,
            absentees=self.absentees,
        )

    def _combine_checksums(self, site_checksums: Sequence[str]) -> str:
        """Return one checksum of the sites' names and of their own checksums, in their order."""
        pairs = list(zip(self.sites, site_checksums, strict=True))
        return hashlib.sha256(json.dumps(pairs).encode()).hexdigest()

    def _warnings(self, members: Sequence[Member], classes: Sequence[str]) -> Iterator[str]:
        """Yield warnings about absent sites, and about test classes that no site trains on.

        Args:
            members: The sites' entries in the roster, with their numbers of images.
            classes: The study's class names.
        """
        if self.absentees:
            yield f"The study began without {choose_from(self.absentees)}."
        train, _, test = np.sum([member.counts for member in members], 0)
        untrained = np.flatnonzero((train == 0) & (test > 0)).tolist()
        if untrained:
            yield (
                f"{test[untrained].sum():,} of the {test.sum():,} test images have a class that no "
                f"training image has: {choose_from([classes[label] for label in untrained])}. They "
                "count as mistakes."
            )


def parse_profile(site: str, header: bytes) -> Profile:
    """Parse and check the JSON in which the named site has described its data."""
    try:
        profile = Profile.model_validate_json(header, extra="ignore")
        decoding_of(profile)
        if profile.counts:
            Origin.model_validate(profile.origin)
    except ValidationError:
        raise malformed_profile_error(site) from None
    return profile


def malformed_profile_error(site: str) -> FedNASError:
    """Return the error for the named site, whose profile cannot be used."""
    return FedNASError(
        f"The coordinator cannot read how site {site!r} describes its data. Ask that site to "
        "install this version of FedNAS, or remove it with `fednas enrol KITS --remove SITE`."
    )


def decoding_of(profile: Profile) -> Decoding | None:
    """Return how a site's files became images, or None if its profile does not say."""
    return DECODING.validate_python(profile.decoding)


def _common_decoding(decodings: Sequence[Decoding]) -> Decoding | None:
    """Choose, from the sites' decodings, the one for the coordinator's copy of the model.

    It is the commonest one, among those for more than 8 bits if there are any. It takes a frame of
    a clip only if all sites that name a frame name the same.
    """
    if not decodings:
        return None
    over_8_bits = [decoding for decoding in decodings if decoding.window or decoding.scale]
    commonest = Counter(over_8_bits if over_8_bits else decodings).most_common(1)[0][0]
    frames = {decoding.frame for decoding in decodings} - {None}
    return replace(commonest, frame=frames.pop() if len(frames) == 1 else None)


def _roster_entry(
    index: int, site: str, profile: Profile, class_count: int, common: Decoding | None
) -> Member:
    """Check a site's numbers of images, and return its entry in the roster.

    Args:
        index: The site's number.
        site: Its name.
        profile: Its description of its data.
        class_count: The number of classes in the study.
        common: The decoding of the study's common model.
    """
    if [len(by_class) for by_class in profile.counts] != [class_count] * 3:
        raise malformed_profile_error(site)
    counts = np.array(profile.counts)
    has_images = (counts.sum(1) > 0).tolist()
    trains = not profile.only_tests
    if has_images != [trains, trains, True]:
        raise FedNASError(
            f"Site {site!r} has no training, no validation or no test images. Ask it to add some, "
            "or remove it with `fednas enrol KITS --remove SITE`."
        )
    decoding = decoding_of(profile)
    if decoding and common and not (decoding.window or decoding.scale):
        # It had only 8-bit images. Deeper ones that it meets later are read as in training.
        decoding = replace(decoding, bits=common.bits, scale=common.window or common.scale)
    return Member(index, site, counts, profile.min_images, decoding)
