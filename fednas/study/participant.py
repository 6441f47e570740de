"""One site's part in a real study: its own data, and what it will and will not do with it."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fednas
from fednas.config import composed
from fednas.config.settings import Settings
from fednas.data.images import ImageSet, Shard
from fednas.data.labels.spelling import merge_classes
from fednas.data.splits import Federation, split_site
from fednas.errors import FedNASError, Untrusted
from fednas.federation.executors.devices import choose_device
from fednas.heartbeat import activity
from fednas.planning.simulation import member, own_weights, split_in_words
from fednas.planning.stored import known_targets, targets
from fednas.site.messages import TASKS, Message, Score, Task, Work
from fednas.site.origin import Origin
from fednas.site.storage import Holdings
from fednas.site.worker import Worker
from fednas.study.wire import Profile, Refusal, Rules, StudyConfig

OWN_READERS = ("folder", "table", "npz", "huggingface")
# All that the study decides of how a site reads and splits its images. None of it names a file.
TAKEN = ("seed", "val_share", "test_share", "unseen_clients")
TAKEN_OF_DATASET = ("image_size", "bits", "window")


@dataclass
class Participant:
    name: str
    out: Path
    rules: Rules
    _read: tuple[Any, ImageSet] | None = None

    def accept(self, terms: StudyConfig) -> Profile:
        """Read and split the data as the terms say."""
        self._terms = terms
        self._imports = known_targets() + [*targets(terms.settings)] * self.rules.trust
        self._require_trusted(targets(terms.settings))
        settings = self._own_settings(terms.settings)
        if not self._read or self._read[0] != settings.dataset:
            with activity(lambda: "Reading the data"):
                self._read = settings.dataset, settings.dataset.load(one_site=True)
        images, pixels = self._read[1], self._read[1].pixels
        self.pixels = pixels
        profile = Profile(
            version=fednas.__version__,
            torch=str(torch.__version__),
            classes=images.classes,
            shape=pixels.open().shape[1:],
            decoding=pixels.decoding and asdict(pixels.decoding),
        )
        return profile.model_copy(update=self._seated(images, settings)) if terms.seat else profile

    def perform(self, header: bytes, payload: bytes) -> Message:
        self._require_acceptable(TASKS.validate_json(header))
        return self._worker.perform(Message(header, payload))

    def _own_settings(self, study: dict[str, Any]) -> Settings:
        reader = study.get("dataset.name") if study.get("dataset.name") in OWN_READERS else "folder"
        named = any(each.startswith("dataset=") for each in self.rules.settings)
        config = composed([*[f"dataset={reader}"] * (not named), *self.rules.settings])
        config |= {key: study[key] for key in TAKEN}
        for key in config["dataset"].keys() & TAKEN_OF_DATASET:
            if not any(each.startswith(f"dataset.{key}=") for each in self.rules.settings):
                config["dataset"][key] = study.get(f"dataset.{key}")
        return Settings.checked(config | {"mode": {"name": study["mode.name"]}})

    def _seated(self, own: ImageSet, settings: Settings) -> dict[str, Any]:
        seat = self._terms.seat
        assert seat is not None
        classes, index_of = merge_classes([seat.classes, own.classes])
        labels = np.array([index_of[name] for name in own.classes])
        train, val, test = (Shard(x.rows, labels[x.labels]) for x in (own.train, own.val, own.test))
        images = replace(own, classes=classes, train=train, val=val, test=test)
        shares = settings.val_share, settings.test_share
        self.client = client = split_site(images, seat.index, self.name, settings.seed, *shares)
        federation = Federation(images, (client,), Shard.empty())
        if seat.sha256 not in (None, federation.fingerprint()) or classes != seat.classes:
            raise FedNASError(
                "These images, labels or splits are not those with which this site began the "
                "study. Restore them, and give the settings that it joined with."
            )
        self._require_enough(min(map(len, client.shards)))

        holdings = Holdings(
            images.pixels, {seat.index: client}, self.out, own_weights(settings), False
        )
        torch.set_num_threads(settings.threads)
        self._worker = Worker(holdings, choose_device(settings.device))
        unseen = [seat.index] * seat.unseen
        origin = Origin.of(
            federation, unseen, settings.dataset, f"site {self.name!r}, {split_in_words(settings)}"
        )
        given = map(Origin.model_validate, self._terms.origins)
        return {
            "counts": tuple(map(tuple, member(client, len(classes)).counts.tolist())),
            "sha256": federation.fingerprint(),
            "tests_sha256": hashlib.sha256(
                json.dumps([seat.index, origin.tests]).encode()
            ).hexdigest(),
            "origin": origin.model_dump(mode="json"),
            "leaks": tuple(
                at for at, x in enumerate(given) if x.may_have_met_tests(origin, federation)
            ),
        }

    def _require_acceptable(self, task: Task) -> None:
        """A task must keep to the terms that the site has printed."""
        study, seat = self._terms.settings, self._terms.seat
        if seat is None or task.site != seat.index:
            raise Refusal("The coordinator sent a task for another site.")
        if not isinstance(task, Work):
            return
        blueprint = task.blueprint
        self._require_trusted(blueprint.imports())
        self._require_enough(task.sample or self.rules.fewest)
        self._require_enough(min(task.solving.images) if task.solving else self.rules.fewest)
        searches = blueprint.method.search and blueprint.network.genotype is None
        local = {*study["keep_local"], *["alpha"] * bool(searches and study["privacy.local_alpha"])}
        on_everything = isinstance(task, Score) and task.images == "all" and not seat.unseen
        if (
            not local <= set(blueprint.training.keep_local)
            or blueprint.seed != study["seed"]
            or on_everything
        ):
            raise Refusal("The coordinator sent a task that breaks the study's own settings.")

    def _require_trusted(self, names: Any) -> None:
        for name in names:
            if str(name).removesuffix(".network") not in self._imports:
                raise Refusal(str(Untrusted(name)))

    def _require_enough(self, images: int) -> None:
        if images < self.rules.fewest:
            raise Refusal(
                f"The study would get sums over only {images} of this site's images, and this site "
                f"sends none over fewer than {self.rules.fewest}. Add images, or ask for a larger "
                f"val_share, test_share or search.images, or allow it with --min-images {images}."
            )
