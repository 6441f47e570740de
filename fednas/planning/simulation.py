"""Sites on this machine: one dataset, dealt out. The coordinator gets only their roster."""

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
    def roster(self) -> Roster: ...

    def origins(self) -> list[Origin]: ...

    def leaking(self, given: Sequence[Origin]) -> list[Origin]:
        """Those that may have met this run's test images or unseen clients."""

    def await_latecomers(self, results: Mapping[str, Any]) -> bool:
        """Tell whether a finished run still owes a site that can return its score or its model.

        From then on, only such sites are waited for.
        """

    def start(
        self, run: Path, device: torch.device, tasks_per_round: int, seconds: float, /
    ) -> AbstractContextManager[Execute]: ...


class Simulation:
    def __init__(self, settings: Settings) -> None:
        with activity(lambda: "Reading the data"):
            images = settings.dataset.load()
        held_out = settings.val_share, settings.test_share, settings.official_test
        dealing = settings.partition, settings.seed, settings.mode.personalized
        self.settings, self.federation = settings, make_federation(images, *dealing, *held_out)
        clients, test, nothing = self.federation.clients, self.federation.test, Shard.empty()
        self._sites = list(clients)
        pieces = math.ceil(len(test) / TEST_IMAGES_PER_TASK)
        for first in range(pieces):
            piece = test[first::pieces]  # with the whole's mix of classes, for its AUROC
            tester = Client(len(self._sites), "test set", nothing, nothing, piece, is_real=False)
            self._sites.append(tester)

    @cached_property
    def roster(self) -> Roster:
        images, clients = self.federation.images, len(self.federation.clients)
        _, channels, height, width = images.pixels.open().shape
        minimum = self._min_images
        members = tuple(
            member(site, len(images.classes), minimum if site.is_real else 1)
            for site in self._sites
        )
        assert images.ids is not None
        tests = [np.sort(images.ids[each.test.rows]).tolist() for each in self._sites]
        facts = {
            "natural_clients": self.settings.partition.follows_owners(images),
            "data_sha256": images.fingerprint(),
            "splits_sha256": self.federation.fingerprint(),
            "test_images_sha256": hashlib.sha256(repr(tests).encode()).hexdigest(),
        }
        return Roster(
            images.classes,
            channels,
            (height, width),
            members[:clients],
            members[clients:],
            images.pixels.decoding,
            facts,
            images.warnings,
        )

    @cached_property
    def origin(self) -> Origin:
        settings = self.settings
        clients = self.federation.clients
        unseen = unseen_clients(settings, {client.id: len(client.train) > 0 for client in clients})
        return Origin.of(self.federation, unseen, settings.dataset, split_in_words(settings))

    def origins(self) -> list[Origin]:
        return [self.origin.shareable(checksum_key())]

    def leaking(self, given: Sequence[Origin]) -> list[Origin]:
        ours = self.origin, self.federation, checksum_key()
        return [origin for origin in given if origin.may_have_met_tests(*ours)]

    def await_latecomers(self, results: Mapping[str, Any]) -> bool:
        return False

    def holdings(self, run: Path, weights: Path | None = None) -> Holdings:
        """Give what the sites have, with the user's own file of pretrained `weights`."""
        pixels, clients = self.federation.images.pixels, dict(enumerate(self._sites))
        rules: dict[str, Any] = {
            "min_images": self._min_images,
            "secure": self.settings.secure_aggregation,
            "groups": all_groups(self.federation.images),
        }
        return Holdings(pixels, clients, run.absolute(), weights, **rules)

    def start(
        self, run: Path, device: torch.device, tasks_per_round: int, seconds: float
    ) -> AbstractContextManager[Execute]:
        settings = self.settings
        if settings.secure_aggregation:
            set_up_simulated([simulated_folder(run, site.index).path for site in self._sites])
        names = (str(x).replace(":", ".").split(".") for x in targets(settings.as_config()))
        scripted = {x[1]: locate(f"__main__.{x[1]}") for x in names if x[0] == "__main__"}
        sizes = settings.threads, tasks_per_round, seconds
        holdings = self.holdings(run, settings.weights_path())
        return settings.executor.start(Workload(holdings, device, *sizes, 1, scripted))

    @property
    def _min_images(self) -> int:
        """Under secure aggregation, simulated sites follow the default rule of real ones."""
        return MIN_IMAGES if self.settings.secure_aggregation else 1


def member(client: Client, classes: int, min_images: int) -> Member:
    counts = [np.bincount(shard.labels, minlength=classes) for shard in client.shards]
    return Member(client.index, client.id, np.array(counts), min_images)


def split_in_words(settings: Settings) -> str:
    words = {group: getattr(settings, group).name for group in ("dataset", "partition", "mode")}
    words["dataset.limit"] = settings.dataset.limit or "null"
    words |= settings.model_dump(include={"seed", "val_share", "test_share", "unseen_clients"})
    return " ".join(f"{key}={value}" for key, value in words.items())
