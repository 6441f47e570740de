"""Where a task is carried out. The answer depends on the task and the site's own files alone."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fednas.data.batches import Feed
from fednas.data.images import Shard
from fednas.data.resident import Residents
from fednas.data.splits import Client
from fednas.errors import ClientError, FedNASError
from fednas.learners.features import Features, features, features_while_measuring
from fednas.learners.norms import statistics
from fednas.learners.sharing import KEPT
from fednas.learners.supervised import Learner, Visit, class_weights
from fednas.learners.trainer import ClientTrainer
from fednas.models.levels import kernel_threads
from fednas.models.size import count_macs, passes_through
from fednas.on_device import numbered
from fednas.seeding import stream
from fednas.site import messages, tally
from fednas.site.gpu_use import room_for_images, tuning_cudnn
from fednas.site.messages import (
    HISTOGRAMS,
    NORMS,
    START,
    Adopt,
    Answer,
    Arrays,
    Check,
    Message,
    Probe,
    Receipt,
    Score,
    Scores,
    Task,
    Train,
    Update,
    Work,
)
from fednas.site.ridge import Sums
from fednas.site.storage import Holdings
from fednas.site.tally import Tally
from fednas.tensors import Tensors

FEWEST_KEPT, MOST_KEPT, KEPT_WEIGHTS = 3, 16, 2_000_000  # learners, where networks differ


class _Built(NamedTuple):
    learner: Learner
    macs: int  # for one image
    own_start: Tensors | None  # for tasks that bring no weights


class Worker:
    """Keeps one Trainer, its learners and one memory map from task to task."""

    def __init__(self, holdings: Holdings, device: torch.device, kernel_threads: int = 1) -> None:
        self.holdings, self.device = holdings, numbered(device)
        self._kernel_threads, self._trainer = kernel_threads, ClientTrainer(self.device)
        self._built: dict[tuple[str, str], _Built] = {}
        self._payload: tuple[bytes, Arrays] = b"", {}

    def perform(self, message: Message) -> Message:
        if message.payload is not self._payload[0]:  # a round's tasks share theirs
            self._payload = message.payload, messages.unpacked(message.payload)
        answer, arrays = self.answer(messages.TASKS.validate_json(message.header), self._payload[1])
        return Message(
            answer.model_dump_json(exclude_defaults=True).encode(), messages.packed(arrays)
        )

    def answer(self, task: Task, arrays: Arrays) -> tuple[Answer, Arrays]:
        folder = self.holdings.folder(task.site)
        if isinstance(task, Check):
            return Receipt(found=all(folder.has(task.stage, x) for x in task.references)), {}
        if isinstance(task, Adopt):
            return Receipt(found=folder.adopt(task.stage, task.round, task.card, task.spare)), {}
        assert isinstance(task, Train | Score | Probe)
        try:
            learner, macs, _ = self.built(task)
            work: Any = getattr(self, f"_{task.kind}")
            with passes_through(learner.network) as passes, kernel_threads(self._kernel_threads):
                answer, sent = work(task, learner, arrays)
            return answer.model_copy(update={"macs": sum(passes) * macs}), sent
        except FedNASError:
            raise
        except Exception as error:
            raise ClientError.caused_by(error, self._client(task).id, task.round) from error

    def built(self, task: Work) -> _Built:
        kept, key = self._built, (task.stage, task.blueprint.key)
        if key not in kept:
            if task.sample or any(stage != task.stage for stage, _ in kept):
                kept.clear()  # neither a candidate nor an earlier stage comes again
            weights = sum(each.numel() for built in kept.values() for each in built.learner.weights)
            if len(kept) >= (FEWEST_KEPT if weights > KEPT_WEIGHTS else MOST_KEPT):
                kept.popitem()  # the newest: as clients take turns, the oldest is needed soonest
            learner = task.blueprint.build(self.device, self.holdings.weights)
            start = learner.first_global() if task.sample or isinstance(task, Probe) else None
            # Now, as the cost of a sampled supernet would later depend on the tasks before.
            kept[key] = _Built(learner, count_macs(learner.network, task.blueprint.spec), start)
        return kept[key]

    def visit(self, task: Work, arrays: Arrays) -> tuple[Visit, Tensors, Tensors | None]:
        """With the tensors that came and that were kept, before they were joined to one model."""
        (learner, _, own_start), blueprint, client = (
            self.built(task),
            task.blueprint,
            self._client(task),
        )
        start = {
            name.removeprefix(START): torch.from_numpy(arrays[name])
            for name in arrays
            if name.startswith(START)
        }
        received = messages.as_tensors(arrays, learner.travelling)
        if received is None and own_start is not None and not arrays:
            received = own_start.select(learner.travelling)
        if received is None:
            raise FedNASError(
                "The coordinator's network has other tensors than this site's. Install the same "
                "versions of FedNAS, timm and any code of your own on both."
            )
        personal = None
        if task.personal:
            personal = self.holdings.folder(task.site).get(task.stage, task.personal)
        elif start:
            personal = blueprint.build(own_file=self.holdings.weights, start=start).first_personal()
        tensors: tuple[Tensors, Tensors | None] = received, personal
        if sharing := learner.sharing:
            frozen = {name: start[name] for name in sharing.frozen & start.keys()}
            tensors = sharing.joined(
                Tensors.of({**frozen, **received}) if frozen else received, personal
            )
        feed = Feed(
            self._images.pixels,
            client.train,
            blueprint.augment,
            blueprint.training.batch_size,
            self.device,
            blueprint.seed,
            client.index,
            resident=self._images.of(client),
        )
        return Visit(task.round, *tensors, feed, self._trainer), received, personal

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

    def _train(self, task: Train, learner: Learner, arrays: Arrays) -> tuple[Update, Arrays]:
        visit, received, before = self.visit(task, arrays)
        learner.take_logged()  # whatever an adaptation has left
        with tuning_cudnn(learner.network, task.blueprint.training.batch_size):
            shared, personal, loss = _checked(learner.train_round(visit), visit, learner)
        if learner.sharing:
            shared, personal = learner.sharing.split(shared, personal)
        if not (np.isfinite(loss) and all(x is None or x.is_finite() for x in (shared, personal))):
            return Update(loss=None), {}
        reference = None
        if personal is not None and task.sample is None:
            if before and before.layout != personal.layout:  # it kept those of another network
                kept = before.only({name for name in before if name.startswith(KEPT)})
                personal = Tensors.union([personal, kept])
            folder = self.holdings.folder(task.site)
            folder.drop_personal(task.stage, task.round, {task.personal, task.selected})
            reference = folder.put(task.stage, task.round, personal)
        update = Update(loss=loss, logged=learner.take_logged(), personal=reference)
        form = learner.compress(shared, received)
        if isinstance(form, Tensors):
            return update, messages.as_arrays(form, learner.travelling)
        named = _named(form, learner, "compress")
        return update, {
            name: each.detach().cpu().contiguous().numpy() for name, each in named.items()
        }

    def _score(self, task: Score, learner: Learner, arrays: Arrays) -> tuple[Scores, Arrays]:
        (visit, _, _), (train, val, test) = self.visit(task, arrays), self._client(task).shards
        if task.images != "held out":
            val, test = (
                (val, Shard.empty()) if task.images == "val" else (val[:0], train + val + test)
            )

        def logits(shard: Shard) -> np.ndarray:
            return learner.logits(replace(visit.feed, shard=shard)).numpy()

        def as_sent() -> None:
            learner.receive(visit)
            if task.keep_better:  # BN's statistics, averaged over sites, may suit none of them
                learner.refresh_norms(visit)

        unadapted, facts = None, dict[str, Any]()
        if learner.has_global_model:
            learner.receive(visit)
            on_test = logits(test)
            unadapted = Tally.of(on_test, test.labels) if task.personalize else None
        if task.keep_better:
            as_sent()
            before = logits(val)
        if task.personalize:
            learner.personalize(visit)
            learner.refresh_norms(visit)
        on_val = logits(val)
        if task.keep_better:
            balanced = task.keep_better == "balanced_accuracy"
            facts = {"kept_global": tally.clearly_better(before, on_val, val.labels, balanced)}
            if facts["kept_global"]:
                as_sent()
                on_val, facts["own_norms"] = before, True
        if task.personalize:
            on_test = logits(test)
            facts = learner.describe_client() | learner.describe_cost(visit) | facts
        if task.stores:
            model = Tensors.of(learner.network.state_dict())
            self.holdings.folder(task.site).put_scored(task.stage, task.round, model, task.selected)
        scores = Scores(
            val=Tally.of(on_val, val.labels),
            test=Tally.of(on_test, test.labels, in_full=True),
            unadapted_test=unadapted,
            description=facts,
        )
        classes = task.blueprint.spec.classes
        return scores, {HISTOGRAMS: tally.histograms(on_test, test.labels, classes)} if len(
            test
        ) else {}

    def _probe(self, task: Probe, learner: Learner, arrays: Arrays) -> tuple[Answer, Arrays]:
        (visit, _, _), client, network = (
            self.visit(task, arrays),
            self._client(task),
            learner.network,
        )
        learner.receive(visit)

        def summed(split: str, found: Features) -> dict[str, np.ndarray]:
            counts = np.bincount(found[1], minlength=task.blueprint.spec.classes)
            weighted = learner.settings.class_weights
            return Sums.of(
                *found, class_weights(counts) if weighted else np.ones(len(counts))
            ).arrays(split)

        measured = features_while_measuring if task.measures_norms else features
        sums = summed("train", measured(network, visit.feed))
        if task.val:
            return Answer(), sums | summed(
                "val", features(network, replace(visit.feed, shard=client.val))
            )
        norms = statistics(network) if task.measures_norms else {}
        sent = (name for name in norms if name in learner.travelling.order)
        return Answer(), sums | {NORMS + x: norms[x].cpu().double().numpy() for x in sent}


def _checked(outcome: Any, visit: Visit, learner: Learner) -> tuple[Tensors, Tensors | None, float]:
    """What `train_round` gave, where plain dicts of tensors will do."""
    kind = type(learner).__name__
    if not (isinstance(outcome, tuple) and len(outcome) == 3 and outcome[2] is not None):
        raise FedNASError(f"{kind}.train_round must return Outcome(shared, personal, loss).")
    shared, personal = (
        each if isinstance(each, Tensors) else Tensors.of(_named(each, learner, "train_round"))
        for each in (outcome[0], {} if outcome[1] is None else outcome[1])
    )
    held = dict(zip(visit.shared.layout.names, visit.shared.layout.shapes, strict=True))
    for name in (
        x for x, shape in zip(shared, shared.layout.shapes, strict=True) if held.get(x) != shape
    ):
        raise FedNASError(
            f"{kind}.train_round sends {name!r}, which the server lacks in that shape. Add it "
            "in initial_shared, or to send another form, use compress and decompress."
        )
    return shared, None if outcome[1] is None else personal, float(outcome[2])


def _named(given: Any, learner: Learner, hook: str) -> Mapping[str, Tensor]:
    if isinstance(given, Mapping) and all(
        isinstance(name, str) and isinstance(each, Tensor) for name, each in given.items()
    ):
        return given
    raise FedNASError(
        f"{type(learner).__name__}.{hook} must give tensors by name, as a dict or as Tensors, "
        f"and gave a {type(given).__name__} of something else."
    )
