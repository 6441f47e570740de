"""What the coordinator tells each site of a study: the settings, and that site's place in it."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import fednas
from fednas.config.settings import Settings
from fednas.data.labels.spelling import merge_classes
from fednas.errors import FedNASError
from fednas.searches.setup import unseen_clients
from fednas.site.origin import Origin
from fednas.store.identity import BY_CONTENT, FREE, flattened
from fednas.study.wire import Assignment, Profile, StudyConfig

NO_KEYS = "A site sent no keys. Let it install this version of FedNAS."


@dataclass(frozen=True)
class Terms:
    settings: Settings
    origins: Sequence[Origin]  # of any given genotype and weights
    study_id: str

    def config(self, assignment: Assignment | None) -> StudyConfig:
        """Give what a site with that place, or without one so far, is told."""
        config = self.settings.as_config()
        told = flattened({key: config[key] for key in config if key not in FREE})
        # A site learns whether there is such a file, and never its path.
        told |= {key: bool(told[key]) for key in told.keys() & BY_CONTENT}
        return StudyConfig(
            version=fednas.__version__,
            study_id=self.study_id,
            settings=told,
            origins=tuple(origin.model_dump(mode="json") for origin in self.origins),
            assignment=assignment,
        )

    def written(self, assignment: Assignment | None) -> bytes:
        return self.config(assignment).model_dump_json().encode()

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.written(None)).hexdigest()

    def proposed_places(
        self, profiles: Mapping[str, Profile], absentees: Sequence[str]
    ) -> dict[str, Assignment]:
        """Give each site its number, with the classes and the public keys of all."""
        classes, _ = merge_classes(profile.classes for profile in profiles.values())
        has_training_images = {site: not profile.only_tests for site, profile in profiles.items()}
        unseen = unseen_clients(self.settings, has_training_images, absentees)
        public_keys = tuple(x.public_key for x in profiles.values() if x.public_key)
        if self.settings.secure_aggregation and len(public_keys) != len(profiles):
            raise FedNASError(NO_KEYS)
        return {
            site: Assignment(
                index=index, classes=classes, unseen=index in unseen, public_keys=public_keys
            )
            for index, site in enumerate(profiles)
        }

    def final_places(
        self, profiles: Mapping[str, Profile], absentees: Sequence[str]
    ) -> dict[str, Assignment]:
        """Add what begins the study: each site's checksum, and the first site's rotation secret."""
        sealed_secrets = next(iter(profiles.values())).rotation_secrets
        if self.settings.secure_aggregation and len(sealed_secrets) != len(profiles):
            raise FedNASError(NO_KEYS)
        places = {}
        for site, place in self.proposed_places(profiles, absentees).items():
            secret = sealed_secrets[place.index] if self.settings.secure_aggregation else None
            changes = {"sha256": profiles[site].sha256, "rotation_secret": secret}
            places[site] = place.model_copy(update=changes)
        return places
