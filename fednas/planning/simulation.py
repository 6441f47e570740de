"""Sites on this machine: one dataset, dealt out. The coordinator gets only their roster."""

import hashlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from fednas.config.settings import Settings
from fednas.data.images import Shard
from fednas.data.splits import Client, make_federation
from fednas.errors import FedNASError
from fednas.federation.channel import Execute
from fednas.federation.executors.base import Workload
from fednas.federation.roster import Member, Roster
from fednas.heartbeat import activity
from fednas.options import locate
from fednas.planning.stored import targets
from fednas.seeding import stream
from fednas.site.origin import Origin
from fednas.site.storage import Holdings

TEST_IMAGES_PER_TASK = 1024


class Sites(Protocol):
    """A run's sites, simulated or real, as the coordinator may use them."""

    @property
    def roster(self) -> Roster: ...

    def origins(self) -> list[Origin]: ...

    def leaking(self, given: Sequence[Origin]) -> list[Origin]:
        """Those that may have met this run's test images or unseen clients."""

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
        for start in range(0, len(test), TEST_IMAGES_PER_TASK):
            piece = test[start : start + TEST_IMAGES_PER_TASK]
            self._sites.append(Client(len(self._sites), "test set", nothing, nothing, piece))

    @cached_property
    def roster(self) -> Roster:
        images, clients = self.federation.images, len(self.federation.clients)
        _, channels, height, width = images.pixels.open().shape
        members = tuple(member(each, len(images.classes)) for each in self._sites)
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
        unseen = unseen_clients(settings, len(self.federation.clients))
        return Origin.of(self.federation, unseen, settings.dataset, split_in_words(settings))

    def origins(self) -> list[Origin]:
        return [self.origin]

    def leaking(self, given: Sequence[Origin]) -> list[Origin]:
        return [each for each in given if each.may_have_met_tests(self.origin, self.federation)]

    def holdings(self, run: Path) -> Holdings:
        pixels, clients = self.federation.images.pixels, dict(enumerate(self._sites))
        return Holdings(pixels, clients, run.absolute(), own_weights(self.settings))

    def start(
        self, run: Path, device: torch.device, tasks_per_round: int, seconds: float
    ) -> AbstractContextManager[Execute]:
        settings = self.settings
        names = (str(x).replace(":", ".").split(".") for x in targets(settings.as_config()))
        scripted = {x[1]: locate(f"__main__.{x[1]}") for x in names if x[0] == "__main__"}
        sizes = settings.threads, tasks_per_round, seconds
        return settings.executor.start(Workload(self.holdings(run), device, *sizes, 1, scripted))


def member(client: Client, classes: int) -> Member:
    counts = [np.bincount(shard.labels, minlength=classes) for shard in client.shards]
    return Member(client.index, client.id, np.array(counts))


def own_weights(settings: Settings) -> Path | None:
    if not isinstance(settings.pretrained, str):
        return None
    if not (path := Path(settings.pretrained).expanduser()).exists():
        raise FedNASError(f"pretrained: there is no file {path}. Check the path.")
    return path.absolute()


def split_in_words(settings: Settings) -> str:
    words = {group: getattr(settings, group).name for group in ("dataset", "partition", "mode")}
    words["dataset.limit"] = settings.dataset.limit or "null"
    words |= settings.model_dump(include={"seed", "val_share", "test_share", "unseen_clients"})
    return " ".join(f"{key}={value}" for key, value in words.items())


def unseen_clients(settings: Settings, clients: int) -> frozenset[int]:
    """Those that never train: the same for every method, and at least one if any are asked for."""
    if not settings.unseen_clients:
        return frozenset()
    count = max(1, round(settings.unseen_clients * clients))
    if count >= clients:
        raise FedNASError(
            f"unseen_clients={settings.unseen_clients:g} leaves none of the {clients} clients to "
            "train. Lower it."
        )
    return frozenset(stream(settings.seed, "unseen").permutation(clients)[:count].tolist())
