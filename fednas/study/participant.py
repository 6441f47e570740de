"""One real site in a study: it reads its own images, and carries out the tasks that it accepts.

The coordinator sends a config, with the study's settings by their dotted keys. That may have an
assignment: the site's number, and the classes of all sites. The site describes its data in a
profile. An origin is a set of checksums that says which data a genotype or a model has used.
"""

import hashlib
import json
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fednas
import fednas.planning.plan  # its searches define the kinds of task
from fednas.config import composed
from fednas.config.settings import Settings
from fednas.data.images import ImageSet, Shard
from fednas.data.labels.class_names import Renames
from fednas.data.labels.spelling import merge_classes, normalise_name
from fednas.data.splits import Client, Federation, split_site
from fednas.errors import FedNASError, Refusal, Untrusted
from fednas.federation.executors.devices import choose_device
from fednas.heads.tasks import SumFeatures
from fednas.heartbeat import activity
from fednas.inference.classifier import Classifier
from fednas.inference.export import read_export
from fednas.inference.site_files import write_real_site_files
from fednas.inference.site_images import SiteImages
from fednas.planning.simulation import member, split_in_words
from fednas.planning.stored import known_targets, targets
from fednas.site.messages import REFUSAL_ADVICE, Message, Task, Work, parse_task
from fednas.site.origin import Origin, checksum_key, keyed
from fednas.site.scoring import Score
from fednas.site.storage import Holdings, all_groups
from fednas.site.worker import Worker
from fednas.study.records import JoinedStudy
from fednas.study.wire import Assignment, JoinOptions, Profile, StudyConfig

# The kinds of dataset that hold a user's own images.
OWN_READERS = ("folder", "table", "npz", "huggingface")
# All that the study decides of how a site reads and splits its images. None of it names a file.
FROM_STUDY = ("seed", "val_share", "test_share")
DATASET_KEYS_FROM_STUDY = ("image_size", "bits", "window")


@dataclass
class Participant:
    """A site with its own images, which checks each task against the study that it accepted.

    Attributes:
        name: The site's name.
        out: Its output folder.
        rules: The options that its operator gave to `fednas join`.
        joined: Its record of the study, if it has begun that before.
        site_images: Its images by split, once it has an assignment.
    """

    name: str
    out: Path
    rules: JoinOptions
    joined: JoinedStudy | None = None
    site_images: SiteImages | None = None
    _loaded: tuple[Any, ImageSet] | None = None  # the `dataset` settings, and what they read
    _composed: dict[tuple[str, ...], dict[str, Any]] = field(default_factory=dict)

    @cached_property
    def checksum_key(self) -> bytes:
        """The secret that keys this site's checksums: the study's stored one, or this machine's."""
        if self.joined and self.joined.checksum_key:
            return bytes.fromhex(self.joined.checksum_key)
        return checksum_key()

    def accept(self, config: StudyConfig) -> Profile:
        """Read the site's images as the study's config says, and return the site's profile.

        If the config has an assignment, the images are also split, and tasks can then be performed.
        """
        self._config = config
        self._trusted_imports = known_targets()
        if self.rules.trust:
            self._trusted_imports = [*self._trusted_imports, *targets(config.settings)]
        self._require_trusted(targets(config.settings))
        settings = self._site_settings(config.settings)
        if not self._loaded or self._loaded[0] != settings.dataset:
            with activity(lambda: "Reading the data"):
                self._loaded = settings.dataset, settings.dataset.load(one_site=True)
        _, images = self._loaded
        self.pixels = images.pixels
        self.decoding = settings.dataset.version
        profile = Profile(
            version=fednas.__version__,
            torch=str(torch.__version__),
            classes=images.classes,
            shape=self.pixels.open().shape[1:],
            decoding=asdict(self.pixels.decoding) if self.pixels.decoding else None,
            min_images=self.rules.min_images,
            only_tests=not len(images.train),
        )
        if config.assignment is None:
            return profile
        classes, _ = merge_classes([config.assignment.classes, images.classes])
        if classes != config.assignment.classes and not config.has_begun:
            return profile  # it has come back with other classes, and is assigned anew
        return profile.model_copy(update=self._take_assignment(config.assignment, images, settings))

    def perform(self, header: bytes, payload: bytes) -> Message:
        """Carry out the task with that JSON header and payload, unless it breaks the study."""
        self._require_acceptable(parse_task(header))
        return self._worker.perform(Message(header, payload))

    def write_site_files(self, config: StudyConfig) -> None:
        """Evaluate the finished model of the study `config`, into files that are never sent."""
        if self.site_images is None:  # the study had ended before this process began
            self.accept(config)
        if self.site_images is None or config.assignment is None:
            raise FedNASError("This site has not taken part in the study. Ask its coordinator.")
        card, weights = read_export(self.out)
        self._require_trusted(card.network.imports())  # the coordinator wrote the card
        with activity(lambda: "Evaluating the model on this site's test images"):
            model = Classifier(card, weights, trust=True)
            write_real_site_files(self.out, model, self.site_images, config.assignment.unseen)

    def _site_settings(self, study_settings: dict[str, Any]) -> Settings:
        """Combine the operator's settings with the few of the study's that decide a site's splits.

        Args:
            study_settings: The coordinator's settings, by dotted keys. No path is taken from them.
        """
        overrides = list(self.rules.settings)
        if not any(override.startswith("dataset=") for override in overrides):
            reader = study_settings.get("dataset.name")
            overrides.insert(0, f"dataset={reader if reader in OWN_READERS else 'folder'}")
        config = self._compose(tuple(overrides)) | {key: study_settings[key] for key in FROM_STUDY}
        for key in config["dataset"].keys() & DATASET_KEYS_FROM_STUDY:
            if not any(override.startswith(f"dataset.{key}=") for override in overrides):
                config["dataset"][key] = study_settings.get(f"dataset.{key}")
        if self.joined:  # a study keeps the splits that it began with
            config["dataset"]["decoding"] = self.joined.decoding
        config |= {"mode": {"name": study_settings["mode.name"]}}
        if study_settings.get("dataset.rename") and "rename" in config["dataset"]:
            site_rename = getattr(Settings.checked(config).dataset, "rename", None)
            config["dataset"]["rename"] = _chain_renames(
                site_rename, study_settings["dataset.rename"]
            )
        return Settings.checked(config)

    def _compose(self, overrides: tuple[str, ...]) -> dict[str, Any]:
        """Return a fresh copy of the settings that those key=value overrides give.

        They are cached, since Hydra is slow, and a site accepts several configs as a study opens.
        """
        if overrides not in self._composed:
            self._composed[overrides] = composed(overrides)
        return deepcopy(self._composed[overrides])

    def _take_assignment(
        self, assignment: Assignment, loaded: ImageSet, settings: Settings
    ) -> dict[str, Any]:
        """Split the images under the study's classes, and set up the worker that performs tasks.

        Raises if the data is no longer what the site began the study with.

        Args:
            assignment: The site's number, and the study's classes.
            loaded: The site's images, labelled by its own classes.
            settings: The site's settings.

        Returns:
            The fields of the profile that need an assignment: numbers of images, and checksums.
        """
        classes, index_of = merge_classes([assignment.classes, loaded.classes])
        labels = np.array([index_of[name] for name in loaded.classes])
        shards = loaded.train, loaded.val, loaded.test
        train, val, test = (Shard(shard.rows, labels[shard.labels]) for shard in shards)
        images = replace(loaded, classes=classes, train=train, val=val, test=test)
        shares = settings.val_share, settings.test_share
        self.client = split_site(images, assignment.index, self.name, settings.seed, *shares)
        federation = Federation(images, (self.client,), Shard.empty())
        key = self.checksum_key
        fingerprint = federation.fingerprint()
        # Version 0.3 sent the checksum without a key.
        is_same = assignment.sha256 in (None, keyed(key, fingerprint), fingerprint)
        if not is_same or classes != assignment.classes:
            raise FedNASError(
                "These images, labels or splits are not those with which this site began the "
                "study. To go on with it, restore them and give the settings that it joined with. "
                "To use them as they are now, ask the coordinator for a new study, and join that "
                "with another out=."
            )

        self.site_images = SiteImages.of_client(images, self.client)
        holdings = Holdings(
            images.pixels,
            {assignment.index: self.client},
            self.out,
            settings.weights_path(),
            simulated=False,
            min_images=self.rules.min_images,
            secure=self._config.secure,
            groups=all_groups(images),
        )
        torch.set_num_threads(settings.threads)
        self._worker = Worker(holdings, choose_device(settings.device))

        counts = member(self.client, len(classes), 1).counts
        return {
            "counts": tuple(map(tuple, counts.tolist())),
            "sha256": keyed(key, fingerprint),
            **self._describe_origin(assignment, federation, settings),
        }

    def _describe_origin(
        self, assignment: Assignment, federation: Federation, settings: Settings
    ) -> dict[str, Any]:
        """Return the profile's fields on the origin of this site's data, with keyed checksums.

        They also say which of the study's starting genotypes or weights may have used this site's
        test images.

        Args:
            assignment: The site's number, and whether it is held out from training.
            federation: The site's images and splits, as its only client.
            settings: The site's settings.
        """
        key = self.checksum_key
        unseen = [assignment.index] if assignment.unseen else []
        # An origin needs a client that is not unseen, and the study's others are not here.
        others = Client(-1, "other sites", Shard.empty(), Shard.empty(), Shard.empty())
        with_others = replace(federation, clients=(self.client, others))
        origin = Origin.of(with_others, unseen, settings.dataset, split_in_words(settings))
        sent_origin = origin.shareable(key, of_real_site=True)
        leaks = [
            index
            for index, fields in enumerate(self._config.origins)
            if Origin.model_validate(fields).may_have_met_tests(origin, federation, key)
        ]
        tests = json.dumps([assignment.index, sent_origin.tests])
        return {
            "tests_sha256": hashlib.sha256(tests.encode()).hexdigest(),
            "origin": sent_origin.model_dump(mode="json"),
            "leaks": tuple(leaks),
        }

    def _require_acceptable(self, task: Task) -> None:
        """Refuse a task that departs from the study that was shown to the site's operator.

        It must be for this site, import only trusted code, keep local what the study keeps local,
        use the study's seed, test on no training images, and rotate feature sums as promised.
        """
        study_settings = self._config.settings
        assignment = self._config.assignment
        if assignment is None or task.site != assignment.index:
            raise Refusal(f"The coordinator sent a task for another site. {REFUSAL_ADVICE}")
        self._require_trusted(task.imports())
        if not isinstance(task, Work):
            return
        blueprint = task.blueprint
        local = set(study_settings["keep_local"])
        searches = blueprint.method.search and blueprint.network.genotype is None
        if searches and study_settings["privacy.local_alpha"]:
            local.add("alpha")
        breaches = [
            not local <= set(blueprint.training.keep_local),
            blueprint.seed != study_settings["seed"],
        ]
        if isinstance(task, Score):
            breaches.append(task.images == "all" and not assignment.unseen)
        if isinstance(task, SumFeatures) and self._config.secure:
            rotation = task.head.rotation
            breaches.append(
                rotation is None or rotation.public != study_settings["privacy.repeatable"]
            )
        if any(breaches):
            raise Refusal(
                "The coordinator sent a task that breaks the study's own settings. "
                f"{REFUSAL_ADVICE}"
            )

    def _require_trusted(self, names: Iterable[Any]) -> None:
        """Refuse unless all those import paths are part of FedNAS, or allowed by `--trust`."""
        for name in names:
            if str(name).removesuffix(".network") not in self._trusted_imports:
                raise Refusal(str(Untrusted(name)))


def _chain_renames(site_renames: Renames | None, study_renames: Renames) -> dict[str, str]:
    """Combine two lists of (old, new) class names into one mapping. The site's applies first."""
    study_names = dict(study_renames)
    by_spelling = {normalise_name(old): new for old, new in study_renames}
    site_names = {}
    for old, new in site_renames or ():
        site_names[old] = study_names.get(new, by_spelling.get(normalise_name(new), new))
    return study_names | site_names
