"""What the coordinator tells each site about a study: the settings, and that site's assignment.

An assignment is a site's number, the study's class names, whether the site is held out from
training, and the sites' public keys. It is worked out from the profiles, in which the sites have
described their data.
"""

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

NO_KEYS = (
    "A site sent no keys for secure aggregation. Ask the sites to install this version of FedNAS."
)


@dataclass(frozen=True)
class SiteConfigs:
    """Makes the `StudyConfig` that each site of one study receives.

    Attributes:
        settings: The study's settings at the coordinator.
        origins: Checksums of the data behind any genotype or weights that the study starts from.
        study_id: A random id, by which a site tells this study from others with equal settings.
    """

    settings: Settings
    origins: Sequence[Origin]
    study_id: str

    def config_for(self, assignment: Assignment | None) -> StudyConfig:
        """Return the config for a site with that assignment, or for one that has none yet."""
        config = self.settings.as_config()
        # FREE settings, such as `out` and `device`, concern this machine alone.
        sent_settings = flattened({key: config[key] for key in config if key not in FREE})
        # BY_CONTENT settings name files. A site learns whether there is one, and never its path.
        sent_settings |= {
            key: bool(sent_settings[key]) for key in sent_settings.keys() & BY_CONTENT
        }
        return StudyConfig(
            version=fednas.__version__,
            study_id=self.study_id,
            settings=sent_settings,
            origins=tuple(origin.model_dump(mode="json") for origin in self.origins),
            assignment=assignment,
        )

    def json_for(self, assignment: Assignment | None) -> bytes:
        """Return the config for a site with that assignment, as the JSON that is sent."""
        return self.config_for(assignment).model_dump_json().encode()

    @property
    def sha256(self) -> str:
        """The checksum of the part of the config that is the same for all sites."""
        return hashlib.sha256(self.json_for(None)).hexdigest()

    def propose_assignments(
        self, profiles: Mapping[str, Profile], absentees: Sequence[str]
    ) -> dict[str, Assignment]:
        """Number the sites, merge their classes, and choose those that are held out.

        Args:
            profiles: The profiles of the sites that take part, by name, in the order to number.
            absentees: Names of enrolled sites that do not take part. The settings may name them.

        Returns:
            Each site's assignment, by name. It does not yet bind the site to the study.
        """
        classes, _ = merge_classes(profile.classes for profile in profiles.values())
        has_training_images = {site: not profile.only_tests for site, profile in profiles.items()}
        unseen = unseen_clients(self.settings, has_training_images, absentees)
        public_keys = tuple(
            profile.public_key for profile in profiles.values() if profile.public_key
        )
        if self.settings.secure_aggregation and len(public_keys) != len(profiles):
            raise FedNASError(NO_KEYS)
        return {
            site: Assignment(
                index=index, classes=classes, unseen=index in unseen, public_keys=public_keys
            )
            for index, site in enumerate(profiles)
        }

    def final_assignments(
        self, profiles: Mapping[str, Profile], absentees: Sequence[str]
    ) -> dict[str, Assignment]:
        """Return the assignments that begin the study, by the sites' names.

        They are the proposed ones, plus the checksum of each site's data. Under secure aggregation
        each also has the secret for rotating features, which the first site encrypted for it.

        Args:
            profiles: The profiles of the sites that take part, by name, in their numbers' order.
            absentees: Names of enrolled sites that do not take part.
        """
        is_secure = self.settings.secure_aggregation
        sealed_secrets = next(iter(profiles.values())).rotation_secrets
        if is_secure and len(sealed_secrets) != len(profiles):
            raise FedNASError(NO_KEYS)
        assignments = {}
        for site, proposed in self.propose_assignments(profiles, absentees).items():
            secret = sealed_secrets[proposed.index] if is_secure else None
            additions = {"sha256": profiles[site].sha256, "rotation_secret": secret}
            assignments[site] = proposed.model_copy(update=additions)
        return assignments
