"""One site's part in a real study: its own data, and what it will and will not do with it."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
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
from fednas.data.labels.spelling import merge_classes, plain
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
from fednas.site.messages import Message, Task, Work, parse_task
from fednas.site.origin import Origin, checksum_key, keyed
from fednas.site.scoring import Score
from fednas.site.storage import Holdings, all_groups
from fednas.site.worker import Worker
from fednas.study.records import JoinedStudy
from fednas.study.wire import Assignment, Profile, Rules, StudyConfig

OWN_READERS = ("folder", "table", "npz", "huggingface")
# All that the study decides of how a site reads and splits its images. None of it names a file.
TAKEN = ("seed", "val_share", "test_share")
TAKEN_OF_DATASET = ("image_size", "bits", "window")


@dataclass
class Participant:
    name: str
    out: Path
    rules: Rules
    joined: JoinedStudy | None = None  # if it has begun the study before
    site_images: SiteImages | None = None  # once the study has given it a place
    _read: tuple[Any, ImageSet] | None = None

    @cached_property
    def checksum_key(self) -> bytes:
        if self.joined and self.joined.checksum_key:
            return bytes.fromhex(self.joined.checksum_key)
        return checksum_key()

    def accept(self, config: StudyConfig) -> Profile:
        """Read and split the data as the study says, and describe it."""
        self._config = config
        self._imports = known_targets()
        if self.rules.trust:
            self._imports = [*self._imports, *targets(config.settings)]
        self._require_trusted(targets(config.settings))
        settings = self._own_settings(config.settings)
        if not self._read or self._read[0] != settings.dataset:
            with activity(lambda: "Reading the data"):
                self._read = settings.dataset, settings.dataset.load(one_site=True)
        images = self._read[1]
        self.pixels, self.decoding = images.pixels, settings.dataset.version
        profile = Profile(
            version=fednas.__version__,
            torch=str(torch.__version__),
            classes=images.classes,
            shape=self.pixels.open().shape[1:],
            decoding=self.pixels.decoding and asdict(self.pixels.decoding),
            min_images=self.rules.min_images,
            only_tests=not len(images.train),
        )
        if config.assignment is None:
            return profile
        classes, _ = merge_classes([config.assignment.classes, images.classes])
        if classes != config.assignment.classes and not config.has_begun:
            return profile  # it has come back with other classes, and gets a new place
        return profile.model_copy(update=self._take_place(config.assignment, images, settings))

    def perform(self, header: bytes, payload: bytes) -> Message:
        self._require_acceptable(parse_task(header))
        return self._worker.perform(Message(header, payload))

    def write_site_files(self, config: StudyConfig) -> None:
        """Evaluate the finished model of the study `config`, into files that are never sent."""
        if self.site_images is None:  # the study had ended before this process began
            self.accept(config)
        if self.site_images is None or config.assignment is None:
            raise FedNASError("The study gave this site no place. Ask its coordinator.")
        card, weights = read_export(self.out)
        self._require_trusted(card.network.imports())  # the coordinator wrote the card
        with activity(lambda: "Evaluating the model on this site's test images"):
            model = Classifier(card, weights, trust=True)
            write_real_site_files(self.out, model, self.site_images, config.assignment.unseen)

    def _own_settings(self, study: dict[str, Any]) -> Settings:
        overrides = list(self.rules.settings)
        if not any(override.startswith("dataset=") for override in overrides):
            reader = study.get("dataset.name")
            overrides.insert(0, f"dataset={reader if reader in OWN_READERS else 'folder'}")
        config = composed(overrides) | {key: study[key] for key in TAKEN}
        for key in config["dataset"].keys() & TAKEN_OF_DATASET:
            if not any(override.startswith(f"dataset.{key}=") for override in overrides):
                config["dataset"][key] = study.get(f"dataset.{key}")
        if self.joined:  # a study keeps the splits that it began with
            config["dataset"]["decoding"] = self.joined.decoding
        config |= {"mode": {"name": study["mode.name"]}}
        if study.get("dataset.rename") and "rename" in config["dataset"]:
            site_rename = getattr(Settings.checked(config).dataset, "rename", None)
            config["dataset"]["rename"] = _one_after_another(site_rename, study["dataset.rename"])
        return Settings.checked(config)

    def _take_place(
        self, assignment: Assignment, own_images: ImageSet, settings: Settings
    ) -> dict[str, Any]:
        """Split the images under the study's classes. Gives the rest of the site's profile."""
        classes, index_of = merge_classes([assignment.classes, own_images.classes])
        labels = np.array([index_of[name] for name in own_images.classes])
        shards = own_images.train, own_images.val, own_images.test
        train, val, test = (Shard(shard.rows, labels[shard.labels]) for shard in shards)
        images = replace(own_images, classes=classes, train=train, val=val, test=test)
        shares = settings.val_share, settings.test_share
        self.client = split_site(images, assignment.index, self.name, settings.seed, *shares)
        federation, key = Federation(images, (self.client,), Shard.empty()), self.checksum_key
        fingerprint = federation.fingerprint()
        # The third release sent it without a key.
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

        unseen = [assignment.index] if assignment.unseen else []
        # An origin needs a client that is not unseen, and the study's others are not here.
        others = Client(-1, "other sites", Shard.empty(), Shard.empty(), Shard.empty())
        with_others = replace(federation, clients=(self.client, others))
        origin = Origin.of(with_others, unseen, settings.dataset, split_in_words(settings))
        sent_origin = origin.shareable(key, of_real_site=True)
        given = map(Origin.model_validate, self._config.origins)
        leaks = [at for at, x in enumerate(given) if x.may_have_met_tests(origin, federation, key)]
        tests = json.dumps([assignment.index, sent_origin.tests])
        return {
            "counts": tuple(map(tuple, member(self.client, len(classes), 1).counts.tolist())),
            "sha256": keyed(key, fingerprint),
            "tests_sha256": hashlib.sha256(tests.encode()).hexdigest(),
            "origin": sent_origin.model_dump(mode="json"),
            "leaks": tuple(leaks),
        }

    def _require_acceptable(self, task: Task) -> None:
        """A task must keep to the study that the site has printed."""
        study, assignment = self._config.settings, self._config.assignment
        if assignment is None or task.site != assignment.index:
            raise Refusal("The coordinator sent a task for another site.")
        self._require_trusted(task.imports())
        if not isinstance(task, Work):
            return
        blueprint, local = task.blueprint, set(study["keep_local"])
        searches = blueprint.method.search and blueprint.network.genotype is None
        if searches and study["privacy.local_alpha"]:
            local.add("alpha")
        breaches = [
            not local <= set(blueprint.training.keep_local),
            blueprint.seed != study["seed"],
        ]
        if isinstance(task, Score):
            breaches.append(task.images == "all" and not assignment.unseen)
        if isinstance(task, SumFeatures) and self._config.secure:
            rotation = task.head.rotation
            breaches.append(rotation is None or rotation.public != study["privacy.repeatable"])
        if any(breaches):
            raise Refusal("The coordinator sent a task that breaks the study's own settings.")

    def _require_trusted(self, names: Iterable[Any]) -> None:
        for name in names:
            if str(name).removesuffix(".network") not in self._imports:
                raise Refusal(str(Untrusted(name)))


def _one_after_another(first: Renames | None, second: Renames) -> dict[str, str]:
    """The study's names for classes apply to those that the site has reported, after its own."""
    study_names, site_names = dict(second), {}
    by_spelling = {plain(old): new for old, new in second}
    for old, new in first or ():
        site_names[old] = study_names.get(new, by_spelling.get(plain(new), new))
    return study_names | site_names
