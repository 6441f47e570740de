"""Simulated sites: one dataset on this machine, split among clients.

A site is a client, or a piece of the dataset's own test set. The coordinator never sees their
images. It gets only their `Roster` (ids, class counts and checksums), and a function that delivers
tasks to them. An `Origin` holds checksums of the data and the split that a model was made from.
Unseen clients are those held out of training.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from fednas.config.settings import Settings
from fednas.data.images import Shard
from fednas.data.splits import Client, make_federation
from fednas.federation.channel import Execute
from fednas.federation.executors.base import Workload
from fednas.federation.roster import Member, Roster
from fednas.heartbeat import activity
from fednas.options import locate
from fednas.planning.stored import targets
from fednas.searches.setup import unseen_clients
from fednas.secure import MIN_IMAGES
from fednas.secure.keys import set_up_simulated
from fednas.site.origin import Origin, checksum_key
from fednas.site.storage import Holdings, all_groups, simulated_folder

TEST_IMAGES_PER_TASK = 1024


class Sites(Protocol):
    """A run's sites, simulated or real, as the coordinator may use them."""

    @property
    def roster(self) -> Roster:
        """The sites' ids, class counts and checksums."""

    def origins(self) -> list[Origin]:
        """List the checksums of these sites' data and splits, to store with the run's models."""

    def leaking(self, origins: Sequence[Origin], /) -> list[Origin]:
        """Select the `origins` of given models that may have seen this run's test images.

        All images of an unseen client count as test images.
        """

    def await_latecomers(self, results: Mapping[str, Any]) -> bool:
        """Tell whether a finished run should wait for real sites that lack a score or a model.

        If so, later tasks wait only for those sites.

        Args:
            results: The run's results.json, which names such sites.
        """

    def start(
        self, run: Path, device: torch.device, tasks_per_round: int, seconds: float, /
    ) -> AbstractContextManager[Execute]:
        """Make the sites ready for tasks, until the returned context ends.

        Args:
            run: The run's folder.
            device: The device that simulated sites compute on.
            tasks_per_round: The most tasks that can run at once.
            seconds: The estimated time of the run on one worker, or 0 if it is unknown.

        Returns:
            A context whose value is a function that takes tasks, and yields their answers in order.
        """


class Simulation:
    """The `Sites` of a simulated run. Its `federation` holds the images and clients' splits."""

    def __init__(self, settings: Settings) -> None:
        """Read the dataset that the run's settings name, and split it among the clients."""
        with activity(lambda: "Reading the data"):
            images = settings.dataset.load()
        self.settings = settings
        self.federation = make_federation(
            images,
            settings.partition,
            settings.seed,
            settings.mode.personalized,
            settings.val_share,
            settings.test_share,
            settings.official_test,
        )
        self._sites = list(self.federation.clients)
        test, empty = self.federation.test, Shard.empty()
        pieces = math.ceil(len(test) / TEST_IMAGES_PER_TASK)
        for first in range(pieces):
            piece = test[first::pieces]  # with the whole set's mix of classes, for its AUROC
            tester = Client(len(self._sites), "test set", empty, empty, piece, is_real=False)
            self._sites.append(tester)

    @cached_property
    def roster(self) -> Roster:
        """The sites' ids and class counts, with the form and the checksums of their data."""
        images = self.federation.images
        _, channels, height, width = images.pixels.open().shape
        members = tuple(
            member(site, len(images.classes), self._min_images if site.is_real else 1)
            for site in self._sites
        )
        assert images.ids is not None
        test_ids = [np.sort(images.ids[site.test.rows]).tolist() for site in self._sites]
        facts = {
            "natural_clients": self.settings.partition.follows_owners(images),
            "data_sha256": images.fingerprint(),
            "splits_sha256": self.federation.fingerprint(),
            "test_images_sha256": hashlib.sha256(repr(test_ids).encode()).hexdigest(),
        }
        client_count = len(self.federation.clients)
        return Roster(
            classes=images.classes,
            channels=channels,
            image_size=(height, width),
            clients=members[:client_count],
            testers=members[client_count:],
            decoding=images.pixels.decoding,
            facts=facts,
            warnings=images.warnings,
        )

    @cached_property
    def origin(self) -> Origin:
        """The checksums of this run's data and split, in the plain form that is never stored."""
        settings = self.settings
        clients = self.federation.clients
        unseen = unseen_clients(settings, {client.id: len(client.train) > 0 for client in clients})
        return Origin.of(self.federation, unseen, settings.dataset, split_in_words(settings))

    def origins(self) -> list[Origin]:
        """List this run's one origin, keyed with this machine's secret so that it may be shared."""
        return [self.origin.shareable(checksum_key())]

    def leaking(self, origins: Sequence[Origin]) -> list[Origin]:
        """Select the `origins` of given models that may have seen this run's test images."""
        this_origin, key = self.origin, checksum_key()
        return [
            origin
            for origin in origins
            if origin.may_have_met_tests(this_origin, self.federation, key)
        ]

    def await_latecomers(self, results: Mapping[str, Any]) -> bool:
        """Tell whether a finished run with those `results` should wait for any site. It never does.

        Only real sites can miss a round and come back later.
        """
        return False

    def holdings(self, run: Path, weights: Path | None = None) -> Holdings:
        """Collect all that a worker needs to play these sites: their images, splits and rules.

        Args:
            run: The run's folder, in which each site gets a folder of its own.
            weights: The user's own file of pretrained weights, if there is one.
        """
        return Holdings(
            self.federation.images.pixels,
            dict(enumerate(self._sites)),
            run.absolute(),
            weights,
            min_images=self._min_images,
            secure=self.settings.secure_aggregation,
            groups=all_groups(self.federation.images),
        )

    def start(
        self, run: Path, device: torch.device, tasks_per_round: int, seconds: float
    ) -> AbstractContextManager[Execute]:
        """Start the executor that the settings name, whose workers play these sites.

        Args:
            run: The run's folder.
            device: The device that the sites compute on.
            tasks_per_round: The most tasks that can run at once.
            seconds: The estimated time of the run on one worker, or 0 if it is unknown.

        Returns:
            A context whose value is a function that takes tasks, and yields their answers in order.
        """
        settings = self.settings
        if settings.secure_aggregation:
            set_up_simulated([simulated_folder(run, site.index).path for site in self._sites])
        workload = Workload(
            self.holdings(run, settings.weights_path()),
            device,
            settings.threads,
            tasks_per_round,
            seconds,
            scripted=_code_in_script(settings),
        )
        return settings.executor.start(workload)

    @property
    def _min_images(self) -> int:
        """The fewest images that a client's score or a sum may cover.

        Under secure aggregation, simulated sites follow the default rule of real ones.
        """
        return MIN_IMAGES if self.settings.secure_aggregation else 1


def _code_in_script(settings: Settings) -> dict[str, Any]:
    """Collect, by name, the classes and functions of the user's `__main__` that settings name."""
    code = {}
    for target in targets(settings.as_config()):
        module, *names = str(target).replace(":", ".").split(".")
        if module == "__main__":
            code[names[0]] = locate(f"__main__.{names[0]}")
    return code


def member(client: Client, classes: int, min_images: int) -> Member:
    """Describe a site for the coordinator's roster, by its numbers of images of each class.

    Args:
        client: The site, with its training, validation and test images.
        classes: The number of classes.
        min_images: The fewest images that any of its scores, or any sum with its values, may cover.
    """
    counts = [np.bincount(shard.labels, minlength=classes) for shard in client.shards]
    return Member(client.index, client.id, np.array(counts), min_images)


def split_in_words(settings: Settings) -> str:
    """Return the settings that decide how a run's data is split, as "dataset=… seed=0 …"."""
    words = {group: getattr(settings, group).name for group in ("dataset", "partition", "mode")}
    words["dataset.limit"] = settings.dataset.limit or "null"
    words |= settings.model_dump(include={"seed", "val_share", "test_share", "unseen_clients"})
    return " ".join(f"{key}={value}" for key, value in words.items())
