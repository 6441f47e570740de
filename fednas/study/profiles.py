"""What the coordinator knows of a study's sites: their profiles, and the roster made from them."""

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
    """Who takes part in a study, as profiles.json has it. That is settled as the study opens."""

    study_id: str = ""  # empty for a study that the third release began
    sites: dict[str, Profile]  # by name, in the order of their numbers
    absentees: tuple[str, ...] = ()  # enrolled, but left out as it opened
    terms_sha256: str = ""  # of the settings under which the sites described their data

    @classmethod
    def load(cls, path: Path) -> Self:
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
        write_json(path, {"format": FORMAT} | self.model_dump(mode="json"))

    def roster(self) -> Roster:
        """Describe the sites as a run's stages need them."""
        profiles = list(self.sites.values())
        classes, _ = merge_classes(profile.classes for profile in profiles)
        decoding = _common_decoding([x for x in map(decoding_of, profiles) if x])
        members = tuple(
            _member(index, site, profile, len(classes), decoding)
            for index, (site, profile) in enumerate(self.sites.items())
        )
        data_sha256 = self._checksum([profile.sha256 for profile in profiles])
        facts = {
            "simulated": False,
            "natural_clients": True,
            "data_sha256": data_sha256,
            "splits_sha256": data_sha256,
            "test_images_sha256": self._checksum([profile.tests_sha256 for profile in profiles]),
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

    def _checksum(self, by_site: Sequence[str]) -> str:
        pairs = list(zip(self.sites, by_site, strict=True))
        return hashlib.sha256(json.dumps(pairs).encode()).hexdigest()

    def _warnings(self, members: Sequence[Member], classes: Sequence[str]) -> Iterator[str]:
        if self.absentees:
            yield f"The study began without {choose_from(self.absentees)}."
        train, _, test = np.sum([member.counts for member in members], 0)
        untaught = np.flatnonzero((train == 0) & (test > 0)).tolist()
        if untaught:
            yield (
                f"{test[untaught].sum():,} of the {test.sum():,} test images have a class that no "
                f"training image has: {choose_from([classes[label] for label in untaught])}. They "
                "count as mistakes."
            )


def parse_profile(site: str, header: bytes) -> Profile:
    """Read a site's answer to `describe`."""
    try:
        profile = Profile.model_validate_json(header, extra="ignore")
        decoding_of(profile)
        if profile.counts:
            Origin.model_validate(profile.origin)
    except ValidationError:
        raise malformed_profile(site) from None
    return profile


def malformed_profile(site: str) -> FedNASError:
    return FedNASError(
        f"Site {site!r} described its data in a malformed way. Let it install this version of "
        "FedNAS, or remove it with `fednas enrol KITS --remove SITE`."
    )


def decoding_of(profile: Profile) -> Decoding | None:
    """Give the way in which that site has read its files."""
    return DECODING.validate_python(profile.decoding)


def _common_decoding(decodings: Sequence[Decoding]) -> Decoding | None:
    """For the coordinator's copy of the model: the commonest, with any site's scale and frame."""
    if not decodings:
        return None
    deep = [decoding for decoding in decodings if decoding.window or decoding.scale]
    commonest = Counter(deep or decodings).most_common(1)[0][0]
    frames = {decoding.frame for decoding in decodings} - {None}
    return replace(commonest, frame=frames.pop() if len(frames) == 1 else None)


def _member(
    index: int, site: str, profile: Profile, classes: int, common: Decoding | None
) -> Member:
    if [len(by_class) for by_class in profile.counts] != [classes] * 3:
        raise malformed_profile(site)
    counts = np.array(profile.counts)
    has_images = (counts.sum(1) > 0).tolist()
    if has_images != [not profile.only_tests, not profile.only_tests, True]:
        raise FedNASError(f"Site {site!r} has no images in one of its splits. Remove it.")
    decoding = decoding_of(profile)
    if decoding and common and not (decoding.window or decoding.scale):
        # It had no deep images. Any that it meets later are read as the model has learnt them.
        decoding = replace(decoding, bits=common.bits, scale=common.window or common.scale)
    return Member(index, site, counts, profile.min_images, decoding)
