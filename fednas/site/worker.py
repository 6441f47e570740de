"""Where a task is carried out. The answer depends on the task and the site's own files alone."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from fednas.data.batches import Feed
from fednas.data.images import Shard
from fednas.data.resident import Residents
from fednas.data.splits import Client
from fednas.errors import ClientError, FedNASError
from fednas.learners.supervised import Learner, Visit
from fednas.learners.trainer import ClientTrainer
from fednas.models.levels import kernel_threads
from fednas.models.size import count_macs, passes_through
from fednas.on_device import numbered, one_numpy_thread
from fednas.seeding import CPU, stream
from fednas.site import backbone_jobs, jobs, messages
from fednas.site.blueprint import Blueprint, Start
from fednas.site.features import KeptFeatures
from fednas.site.gpu_use import room_for_images
from fednas.site.messages import START, Adopt, Answer, Arrays, Check, Message, Receipt, Task, Work
from fednas.site.solving import Solver
from fednas.site.storage import Holdings
from fednas.tensors import Tensors

FEWEST_KEPT, MOST_KEPT, KEPT_WEIGHTS = 3, 16, 2_000_000  # learners, where networks differ
WORK: dict[str, Any] = {"train": jobs.train, "score": jobs.score, "probe": jobs.probe}


class _Built(NamedTuple):
    learner: Learner
    macs: int  # for one image


class Worker:
    """Keeps one Trainer, its learners and one memory map from task to task."""

    def __init__(self, holdings: Holdings, device: torch.device, kernel_threads: int = 1) -> None:
        self.holdings, self.device = holdings, numbered(device)
        self._kernel_threads, self._trainer = kernel_threads, ClientTrainer(self.device)
        self._built: dict[tuple[str, str], _Built] = {}
        self._firsts: dict[tuple[str, str], Tensors | None] = {}
        self._payload: tuple[bytes, Arrays] = b"", {}
        self._frozen: dict[str, Any] = {}  # the last backbone whose features were computed

    def perform(self, message: Message) -> Message:
        if message.payload is not self._payload[0]:  # a round's tasks share theirs
            self._payload = message.payload, messages.unpacked(message.payload)
        answer, arrays = self.answer(messages.TASKS.validate_json(message.header), self._payload[1])
        header = answer.model_dump_json(exclude_defaults=True)
        return Message(header.encode(), messages.packed(arrays))

    def answer(self, task: Task, arrays: Arrays) -> tuple[Answer, Arrays]:
        folder = self.holdings.folder(task.site)
        if isinstance(task, Check):
            return Receipt(found=all(folder.has(task.stage, x) for x in task.references)), {}
        if isinstance(task, Adopt):
            return Receipt(found=folder.adopt(task.stage, task.round, task.card, task.spare)), {}
        assert isinstance(task, messages.AnyWork)
        try:
            with one_numpy_thread() if task.solving else nullcontext():
                return self._work(task, arrays)
        except FedNASError:
            raise
        except Exception as error:
            raise ClientError.caused_by(error, self._client(task).id, task.round) from error

    def _work(self, task: messages.AnyWork, arrays: Arrays) -> tuple[Answer, Arrays]:
        if isinstance(task, messages.Measure):
            return backbone_jobs.measure(task, self.holdings.weights)
        visit = partial(self.visit, task, arrays)
        work = (
            partial(backbone_jobs.work, task, arrays, self._solver(task)) if task.solving else None
        )
        if work and not isinstance(task, messages.Train):  # the coordinator counts their passes
            return work(visit)
        (learner, macs), job = self.built(task), visit()
        with passes_through(learner.network) as passes, kernel_threads(self._kernel_threads):
            answer, sent = work(lambda: job) if work else WORK[task.kind](task, job)
        return answer.model_copy(update={"macs": sum(passes) * macs}), sent

    def _solver(self, task: Work) -> Solver:
        blueprint, holdings = task.blueprint.tuned("head"), self.holdings

        def network() -> Any:
            if blueprint.key not in self._frozen:
                self._frozen = {blueprint.key: blueprint.build(self.device, holdings.weights)}
            return self._frozen[blueprint.key].network

        assert task.solving is not None
        client, folder = self._client(task), holdings.folder(task.site).path / "features"
        images = client, self._feed(task, client), folder, holdings.pixels.sha256
        return Solver(KeptFeatures(blueprint, *images, network), task.solving)

    def built(self, task: Work) -> _Built:
        kept, key = self._built, (task.stage, task.blueprint.key)
        if key not in kept:
            if task.sample or any(stage != task.stage for stage, _ in kept):
                kept.clear()  # neither a candidate nor an earlier stage comes again
            weights = sum(each.numel() for built in kept.values() for each in built.learner.weights)
            if len(kept) >= (FEWEST_KEPT if weights > KEPT_WEIGHTS else MOST_KEPT):
                kept.popitem()  # the newest: as clients take turns, the oldest is needed soonest
            learner = task.blueprint.build(self.device, self.holdings.weights)
            # Now, as the cost of a sampled supernet would later depend on the tasks before.
            kept[key] = _Built(learner, count_macs(learner.network, task.blueprint.spec))
        return kept[key]

    def visit(self, task: Work, arrays: Arrays) -> jobs.Job:
        """Joins what has come, what the client has kept, and what is frozen into a whole model."""
        learner, folder = self.built(task).learner, self.holdings.folder(task.site)
        sharing, client = learner.sharing, self._client(task)
        received = messages.as_tensors(arrays, sharing.travelling)
        if received is None and arrays:
            raise FedNASError(
                "The coordinator's network has other tensors than this site's. Install the same "
                "versions of FedNAS, timm and any code of your own on both."
            )
        if received is None:
            received = sharing.initial.select(sharing.travelling)
        names = (name for name in arrays if name.startswith(START))
        start = {name.removeprefix(START): torch.from_numpy(arrays[name]) for name in names}

        kept = folder.get(task.stage, task.personal) if task.personal else None
        if start and not kept:
            kept = self._first_personal(task.blueprint, start)
        frozen = {name: start[name] for name in sharing.frozen & start.keys()}
        shared = Tensors.of({**frozen, **received}) if frozen else received
        feed = self._feed(task, client)
        visit = Visit(task.round, *sharing.joined(shared, kept), feed, self._trainer)
        return jobs.Job(visit, learner, client, folder, received, kept)

    def _first_personal(self, blueprint: Blueprint, start: Start) -> Tensors | None:
        """Remembered, since every new client of that network begins alike."""
        if (key := (blueprint.key, Tensors.of(start).sha256())) not in self._firsts:
            if len(self._firsts) >= FEWEST_KEPT:
                self._firsts.popitem()
            self._firsts[key] = blueprint.build(CPU, self.holdings.weights, start).first_personal()
        return self._firsts[key]

    def _feed(self, task: Work, client: Client) -> Feed:
        blueprint, images = task.blueprint, self._images
        batching = blueprint.augment, blueprint.training.batch_size, self.device, blueprint.seed
        feed = Feed(images.pixels, client.train, *batching, client.index)
        if (size := blueprint.spec.image_size) != images.pixels.shape[2:]:
            return replace(feed, size=size)
        return replace(feed, resident=images.of(client))

    @cached_property
    def _images(self) -> Residents:
        return Residents(self.holdings.pixels.open(), self.device, room_for_images(self.device))

    def _client(self, task: Work) -> Client:
        client = self.holdings.clients[task.site]
        if task.sample is None:
            return client
        # The same images for every candidate, so that their scores compare.
        rng = stream(task.blueprint.seed, "sample", client.index)
        train, val = (each[rng.permutation(len(each))[: task.sample]] for each in client.shards[:2])
        return replace(client, train=train, val=val, test=Shard.empty())
