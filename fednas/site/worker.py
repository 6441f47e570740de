"""The worker, which carries out the coordinator's tasks at a site.

An answer depends on the task and the site's own files alone. In a simulation, one worker serves
many sites, and its `Holdings` have their images and folders. A `Work` is a task that runs a
network. Its blueprint says how to build the learner, which is a method's LightningModule around
that network. Personal tensors are those that a site stores from round to round, and never sends.
"""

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
from fednas.on_device import with_gpu_index
from fednas.seeding import CPU, stream

# Importing these registers their kinds of task.
from fednas.site import keeping, masking, messages, scoring, training  # noqa: F401
from fednas.site.addend import Addend
from fednas.site.blueprint import Blueprint, Start
from fednas.site.gpu_use import room_for_images
from fednas.site.messages import REFUSAL_ADVICE, START, Arrays, Message, Result, Task, Work
from fednas.site.storage import Holdings, SiteFolder
from fednas.tensors import Tensors

# Where sites have different networks, a worker caches up to MAX_CACHED learners. Once they have
# over MAX_CACHED_WEIGHTS parameters together, it caches no more than MIN_CACHED.
MIN_CACHED = 3
MAX_CACHED = 16
MAX_CACHED_WEIGHTS = 2_000_000

Built = TypeVar("Built")


class Job(NamedTuple):
    """All that a task needs to train or score at one site."""

    visit: Visit  # the learner's input: the whole model, its personal tensors, and the batches
    learner: Learner
    client: Client  # the site's images, by split
    folder: SiteFolder
    received: Tensors  # the global tensors, as they came
    kept: Tensors | None  # the personal tensors, as the site had stored them


class Worker:
    """Carries out tasks, and keeps its Trainer, its learners and its images from task to task."""

    def __init__(self, holdings: Holdings, device: torch.device, kernel_threads: int = 1) -> None:
        """Set up a worker. Learners and images are loaded as tasks need them.

        Args:
            holdings: The images, splits and folders of the sites that it serves.
            device: Where it trains and scores.
            kernel_threads: The threads that FedNAS's own CPU kernels may use.
        """
        self.holdings = holdings
        self.device = with_gpu_index(device)
        self._kernel_threads = kernel_threads
        self._trainer = ClientTrainer(self.device)
        self._learners: dict[tuple[str, str], Learner] = {}  # by stage and blueprint
        self._macs_per_image: dict[tuple[str, str], int] = {}  # likewise
        self._first_personals: dict[tuple[str, str], Tensors | None] = {}
        self._last_payload = b""
        self._last_arrays: Arrays = {}
        self._remembered: dict[Hashable, Any] = {}

    def perform(self, message: Message) -> Message:
        """Carry out the task in a message, and return the answer as it may leave the site.

        Values for a masked sum stay at the site for now. Values that would describe too few images
        are withheld.
        """
        if message.payload is not self._last_payload:  # a round's tasks share one payload
            self._last_arrays = messages.unpacked(message.payload)
            self._last_payload = message.payload
        arrays = self._last_arrays
        task = messages.parse_task(message.header)
        if isinstance(task, Work) and task.masked_as:
            folder = self.holdings.folder(task.site)
            return masking.prepare(task, message, folder, lambda: self.answer(task, arrays))
        if isinstance(task, Work) and task.needs_masks and self.holdings.secure:
            raise Refusal(
                "The coordinator asked for this site's values without masks, although the study "
                f"has secure aggregation. {REFUSAL_ADVICE}"
            )

        answer, values = self.answer(task, arrays)
        if not isinstance(values, Addend):
            return messages.answer_message(answer, values)
        if (values.images < self.holdings.min_images_of(task.site)).any():
            return messages.answer_message(answer.model_copy(update={"withheld": True}), {})
        tensors = values.tensors
        return messages.answer_message(answer, messages.as_arrays(tensors, tensors.layout))

    def answer(self, task: Task, arrays: Arrays) -> Result:
        """Run a task on its payload, and return its raw result.

        An unexpected error is raised as a ClientError, which names the client and the round.
        """
        try:
            return task.perform(self, arrays)
        except FedNASError:
            raise
        except Exception as error:
            client = self.holdings.clients[task.site]
            raise ClientError.caused_by(error, client.id, task.round) from error

    def learner(self, task: Work) -> Learner:
        """Return the learner of the task's blueprint, which is built only if it is not cached."""
        key = task.stage, task.blueprint.key
        if key not in self._learners:
            self._make_room_for_learner(task)
            learner = task.blueprint.build(self.device, self.holdings.weights)
            self._learners[key] = learner
            # Now, as the cost of a sampled supernet would later depend on the tasks before.
            self._macs_per_image[key] = count_macs(learner.network, task.blueprint.spec)
        return self._learners[key]

    def _make_room_for_learner(self, task: Work) -> None:
        """Drop cached learners that will not be needed again, and one more if the cache is full."""
        learners = self._learners
        if task.max_images or any(stage != task.stage for stage, _ in learners):
            learners.clear()  # neither a search's candidate nor an earlier stage comes again
        networks = (learner.network for learner in learners.values())
        weights = sum(weight.numel() for network in networks for weight in network.parameters())
        capacity = MIN_CACHED if weights > MAX_CACHED_WEIGHTS else MAX_CACHED
        if len(learners) >= capacity:
            learners.popitem()  # the newest: clients take turns, so the oldest is due first

    def remember(self, key: Hashable, build: Callable[[], Built]) -> Built:
        """Return what `build` makes, cached under `key`. Only the latest key's result is kept."""
        if key not in self._remembered:
            self._remembered.clear()
            self._remembered[key] = build()
        return self._remembered[key]

    @contextmanager
    def counting_macs(self, task: Work) -> Iterator[Callable[[], int]]:
        """Count the multiply-adds of the task's network within the block, on the kernels' threads.

        Yields:
            A function that returns the count so far.
        """
        network = self.learner(task).network
        macs_per_image = self._macs_per_image[task.stage, task.blueprint.key]
        with passes_through(network) as passes, kernel_threads(self._kernel_threads):
            yield lambda: sum(passes) * macs_per_image

    def prepare_job(self, task: Work, arrays: Arrays) -> Job:
        """Assemble what a task needs to train or score, above all the site's whole model.

        That model joins the global tensors from the payload, the personal tensors that the site
        has stored, and the frozen ones that it builds itself.

        Args:
            task: Names the site, the blueprint and the stored tensors.
            arrays: The task's payload. Without global tensors, the initial ones are used.
        """
        learner = self.learner(task)
        sharing = learner.sharing
        folder = self.holdings.folder(task.site)
        client = self.client(task)
        received = messages.as_tensors(arrays, sharing.sent_layout)
        if received is None and any(name.startswith("flat:") for name in arrays):
            raise FedNASError(
                "The coordinator's network has other tensors than this site's. Install the same "
                "versions of FedNAS, timm and any code of your own on both."
            )
        if received is None:
            received = sharing.initial.select(sharing.sent_layout)
        start = {
            name.removeprefix(START): torch.from_numpy(array)
            for name, array in arrays.items()
            if name.startswith(START)
        }

        kept = folder.get(task.stage, task.personal) if task.personal else None
        if task.site_start and not kept:
            start |= folder.get(task.site_start.stage, task.site_start.reference)
        if start and not kept:
            kept = self._first_personal(task.blueprint, start)
        frozen = {name: start[name] for name in sharing.frozen & start.keys()}
        shared = Tensors.of({**frozen, **received}) if frozen else received
        feed = self.feed(task)
        visit = Visit(task.round, *sharing.join(shared, kept), feed, self._trainer)
        return Job(visit, learner, client, folder, received, kept)

    def feed(self, task: Work) -> Feed:
        """Return the source of the site's training batches, at the size that its network takes."""
        blueprint = task.blueprint
        images = self._images
        client = self.client(task)
        feed = Feed(
            images.pixels,
            client.train,
            blueprint.augment,
            blueprint.training.batch_size,
            self.device,
            blueprint.seed,
            client.index,
        )
        if blueprint.spec.image_size != images.pixels.shape[2:]:
            return replace(feed, size=blueprint.spec.image_size)
        return replace(feed, resident=images.of(client))

    def client(self, task: Work) -> Client:
        """Return the splits of the task's site.

        For a trial of a search's candidate, they have a sample of the training images and no tests.
        """
        client = self.holdings.clients[task.site]
        if task.max_images is None:
            return client
        # The same images for every candidate, so that their scores compare.
        rng = stream(task.blueprint.seed, "sample", client.index)
        train = client.train[rng.permutation(len(client.train))[: task.max_images]]
        return replace(client, train=train, test=Shard.empty())

    def _first_personal(self, blueprint: Blueprint, start: Start) -> Tensors | None:
        """Return the personal tensors of a site that has not trained yet, given initial weights.

        They are cached, since every new site with that blueprint begins alike.
        """
        key = blueprint.key, Tensors.of(start).sha256()
        cache = self._first_personals
        if key not in cache:
            if len(cache) >= MIN_CACHED:
                cache.popitem()
            cache[key] = blueprint.build(CPU, self.holdings.weights, start).first_personal()
        return cache[key]

    @cached_property
    def _images(self) -> Residents:
        """All images as a memory map, with a cache of clients' images on the GPU."""
        return Residents(self.holdings.pixels.open(), self.device, room_for_images(self.device))
