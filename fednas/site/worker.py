"""Where a task is carried out. The answer depends on the task and the site's own files alone."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch

from fednas.data.batches import Feed
from fednas.data.images import Shard
from fednas.data.resident import Residents
from fednas.data.splits import Client
from fednas.errors import ClientError, FedNASError, Refusal
from fednas.learners.supervised import Learner, Visit
from fednas.learners.trainer import ClientTrainer
from fednas.models.levels import kernel_threads
from fednas.models.size import count_macs, passes_through
from fednas.on_device import numbered
from fednas.seeding import CPU, stream
from fednas.site import keeping, masking, messages, scoring, training  # noqa: F401  # their tasks
from fednas.site.addend import Addend
from fednas.site.blueprint import Blueprint, Start
from fednas.site.gpu_use import room_for_images
from fednas.site.messages import START, Arrays, Message, Result, Task, Work
from fednas.site.storage import Holdings, SiteFolder
from fednas.tensors import Tensors

FEWEST_KEPT, MOST_KEPT, KEPT_WEIGHTS = 3, 16, 2_000_000  # learners, where networks differ

Built = TypeVar("Built")


class Job(NamedTuple):
    """All that a task needs to train or score at one site."""

    visit: Visit
    learner: Learner
    client: Client
    folder: SiteFolder
    received: Tensors  # as they came, before the visit joined them with the kept ones
    kept: Tensors | None


class Worker:
    """Keeps one Trainer, its learners and one memory map from task to task."""

    def __init__(self, holdings: Holdings, device: torch.device, kernel_threads: int = 1) -> None:
        self.holdings, self.device = holdings, numbered(device)
        self._kernel_threads, self._trainer = kernel_threads, ClientTrainer(self.device)
        self._learners: dict[tuple[str, str], Learner] = {}
        self._macs: dict[tuple[str, str], int] = {}  # for one image
        self._firsts: dict[tuple[str, str], Tensors | None] = {}
        self._payload: tuple[bytes, Arrays] = b"", {}
        self._remembered: dict[Hashable, Any] = {}

    def perform(self, message: Message) -> Message:
        """Carry out a task, and give the answer as it leaves the site."""
        if message.payload is not self._payload[0]:  # a round's tasks share theirs
            self._payload = message.payload, messages.unpacked(message.payload)
        task, arrays = messages.parse_task(message.header), self._payload[1]
        if isinstance(task, Work) and task.masked_as:
            folder = self.holdings.folder(task.site)
            return masking.prepare(task, message, folder, lambda: self.answer(task, arrays))
        if isinstance(task, Work) and task.needs_masks and self.holdings.secure:
            raise Refusal("The coordinator asked for values without masks. Tell its operator.")

        answer, values = self.answer(task, arrays)
        if not isinstance(values, Addend):
            return messages.answer_message(answer, values)
        if (values.images < self.holdings.min_images_of(task.site)).any():
            return messages.answer_message(answer.model_copy(update={"withheld": True}), {})
        tensors = values.tensors
        return messages.answer_message(answer, messages.as_arrays(tensors, tensors.layout))

    def answer(self, task: Task, arrays: Arrays) -> Result:
        try:
            return task.perform(self, arrays)
        except FedNASError:
            raise
        except Exception as error:
            client = self.holdings.clients[task.site]
            raise ClientError.caused_by(error, client.id, task.round) from error

    def learner(self, task: Work) -> Learner:
        """Give the learner of the task's blueprint, built only if it is not at hand."""
        learners, key = self._learners, (task.stage, task.blueprint.key)
        if key not in learners:
            if task.max_images or any(stage != task.stage for stage, _ in learners):
                learners.clear()  # neither a candidate nor an earlier stage comes again
            networks = (learner.network for learner in learners.values())
            weights = sum(weight.numel() for network in networks for weight in network.parameters())
            if len(learners) >= (FEWEST_KEPT if weights > KEPT_WEIGHTS else MOST_KEPT):
                learners.popitem()  # the newest: clients take turns, so the oldest is due first
            learners[key] = task.blueprint.build(self.device, self.holdings.weights)
            # Now, as the cost of a sampled supernet would later depend on the tasks before.
            self._macs[key] = count_macs(learners[key].network, task.blueprint.spec)
        return learners[key]

    def remember(self, key: Hashable, build: Callable[[], Built]) -> Built:
        """Give what `build` makes. Only the latest result is kept, for tasks with the same key."""
        if key not in self._remembered:
            self._remembered.clear()
            self._remembered[key] = build()
        return self._remembered[key]

    @contextmanager
    def counting(self, task: Work) -> Iterator[Callable[[], int]]:
        """Run the task's network on the kernels' threads. Yields what counts its multiply-adds."""
        network, macs = self.learner(task).network, self._macs[task.stage, task.blueprint.key]
        with passes_through(network) as passes, kernel_threads(self._kernel_threads):
            yield lambda: sum(passes) * macs

    def visit(self, task: Work, arrays: Arrays) -> Job:
        """Join what has come, what the client has kept, and what is frozen into a whole model."""
        learner, folder = self.learner(task), self.holdings.folder(task.site)
        sharing, client = learner.sharing, self.client(task)
        received = messages.as_tensors(arrays, sharing.travelling)
        if received is None and any(name.startswith("flat:") for name in arrays):
            raise FedNASError(
                "The coordinator's network has other tensors than this site's. Install the same "
                "versions of FedNAS, timm and any code of your own on both."
            )
        if received is None:
            received = sharing.initial.select(sharing.travelling)
        names = (name for name in arrays if name.startswith(START))
        start = {name.removeprefix(START): torch.from_numpy(arrays[name]) for name in names}

        kept = folder.get(task.stage, task.personal) if task.personal else None
        if task.site_start and not kept:
            start |= folder.get(task.site_start.stage, task.site_start.reference)
        if start and not kept:
            kept = self._first_personal(task.blueprint, start)
        frozen = {name: start[name] for name in sharing.frozen & start.keys()}
        shared = Tensors.of({**frozen, **received}) if frozen else received
        feed = self.feed(task)
        visit = Visit(task.round, *sharing.joined(shared, kept), feed, self._trainer)
        return Job(visit, learner, client, folder, received, kept)

    def feed(self, task: Work) -> Feed:
        """Give the client's training images, as the task's network takes them."""
        blueprint, images, client = task.blueprint, self._images, self.client(task)
        batching = blueprint.augment, blueprint.training.batch_size, self.device, blueprint.seed
        feed = Feed(images.pixels, client.train, *batching, client.index)
        if blueprint.spec.image_size != images.pixels.shape[2:]:
            return replace(feed, size=blueprint.spec.image_size)
        return replace(feed, resident=images.of(client))

    def client(self, task: Work) -> Client:
        client = self.holdings.clients[task.site]
        if task.max_images is None:
            return client
        # The same images for every candidate, so that their scores compare.
        rng = stream(task.blueprint.seed, "sample", client.index)
        train = client.train[rng.permutation(len(client.train))[: task.max_images]]
        return replace(client, train=train, test=Shard.empty())

    def _first_personal(self, blueprint: Blueprint, start: Start) -> Tensors | None:
        """Remembered, since every new client of that network begins alike."""
        key = blueprint.key, Tensors.of(start).sha256()
        if key not in self._firsts:
            if len(self._firsts) >= FEWEST_KEPT:
                self._firsts.popitem()
            self._firsts[key] = blueprint.build(CPU, self.holdings.weights, start).first_personal()
        return self._firsts[key]

    @cached_property
    def _images(self) -> Residents:
        return Residents(self.holdings.pixels.open(), self.device, room_for_images(self.device))
