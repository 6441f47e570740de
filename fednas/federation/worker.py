"""Where a task is carried out. The answer depends on the task alone, not on earlier ones."""

from dataclasses import replace
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from fednas.data.batches import Feed
from fednas.data.images import Shard
from fednas.data.resident import Residents
from fednas.errors import ClientError, FedNASError
from fednas.federation.gpu_use import room_for_images, tuning_cudnn
from fednas.federation.metrics import accuracies
from fednas.federation.ridge import Sums
from fednas.federation.tasks import FeatureSums, Predictions, Probe, Score, Task, Update
from fednas.learners.features import Features, features, features_while_measuring
from fednas.learners.norms import statistics
from fednas.learners.supervised import Learner, Visit, class_weights
from fednas.learners.trainer import ClientTrainer
from fednas.models.heads import last_linear
from fednas.models.levels import kernel_threads
from fednas.models.size import count_macs, passes_through
from fednas.models.spec import NetworkSpec
from fednas.on_device import numbered

KEPT_LEARNERS, KEPT_WEIGHTS = 16, 2_000_000
KEPT_BUDGETS = 3  # networks of different budgets, whatever their size


class Worker:
    """Keeps one Trainer, its learners and one memory map from task to task."""

    def __init__(self, device: torch.device, kernel_threads: int = 1) -> None:
        self.device, self._kernel_threads = numbered(device), kernel_threads
        self._trainer = ClientTrainer(self.device)
        self._learners: dict[str, Learner] = {}
        self._macs: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()  # for one image
        self._probed = False
        self._pixels: dict[Path, Residents] = {}

    def perform(self, task: Task) -> Update | Predictions | FeatureSums:
        try:
            network = self.learner_for(task).network
            with passes_through(network) as passes, kernel_threads(self._kernel_threads):
                answer = self._answer(task)
            return replace(answer, macs=sum(passes) * self._macs[network])
        except FedNASError:
            raise
        except Exception as error:
            raise ClientError.caused_by(error, task.client.id, task.round) from error

    def _answer(self, task: Task) -> Update | Predictions | FeatureSums:
        if isinstance(task, Probe):
            return self._probe(task)
        if isinstance(task, Score):
            return self._score(task)
        with tuning_cudnn(self.learner_for(task).network, task.blueprint.settings.batch_size):
            return self._train(task)

    def forget(self) -> None:
        """Give up the memory that the learners and the images hold."""
        self._pixels.clear()
        self._learners.clear()

    def learner_for(self, task: Task) -> Learner:
        """Where clients' networks differ, as many are kept as a small allowance holds."""
        blueprint, kept = task.blueprint, self._learners
        if blueprint.key not in kept:
            earlier_phase = any(learner.settings != blueprint.settings for learner in kept.values())
            if earlier_phase or self._probed:  # a candidate never comes again
                kept.clear()
            self._probed = isinstance(task, Probe)
            full = len(kept) >= KEPT_LEARNERS or sum(map(_weights, kept.values())) > KEPT_WEIGHTS
            if full and not (blueprint.mark and len(kept) < KEPT_BUDGETS):
                kept.popitem()  # the newest: as clients take turns, the oldest is needed soonest
            kept[blueprint.key] = learner = blueprint.build(self.device)
            # Now, as the cost of a sampled supernet would later depend on the tasks before.
            _, channels, height, width = self._opened(task).pixels.shape
            spec = NetworkSpec(channels, (height, width), 0)
            self._macs[learner.network] = count_macs(learner.network, spec)
        return kept[blueprint.key]

    def _opened(self, task: Task) -> Residents:
        if task.pixels.path not in self._pixels:
            residents = Residents(task.pixels.open(), self.device, room_for_images(self.device))
            self._pixels = {task.pixels.path: residents}
        return self._pixels[task.pixels.path]

    def visit(self, task: Task) -> Visit:
        images = self._opened(task)
        feed = Feed(
            images.pixels,
            task.client.train,
            task.augmentation,
            task.blueprint.settings.batch_size,
            self.device,
            task.blueprint.seed,
            task.client.index,
            resident=images.of(task.client),
        )
        tensors = task.shared, task.personal
        if sharing := self.learner_for(task).sharing:
            tensors = sharing.joined(*tensors)
        return Visit(task.round, *tensors, feed, self._trainer)

    def _train(self, task: Task) -> Update:
        learner, client = self.learner_for(task), task.client
        learner.take_logged()  # whatever an adaptation has left
        shared, personal, loss = learner.train_round(self.visit(task))
        if learner.sharing:
            shared, personal = learner.sharing.split(shared, personal)
        return Update(
            client.index, len(client.train), shared, personal, loss, learner.take_logged()
        )

    def _score(self, task: Score) -> Predictions:
        learner, visit, client = self.learner_for(task), self.visit(task), task.client

        def logits(shard: Shard) -> np.ndarray:
            return learner.logits(replace(visit.feed, shard=shard)).numpy()

        if not task.personalize:
            learner.receive(visit)
            return Predictions(logits(client.val), logits(client.test))
        unadapted = unadapted_val = None
        if learner.has_global_model:
            learner.receive(visit)
            unadapted = logits(client.test)
            unadapted_val = logits(client.val) if task.keep_better else None
        learner.personalize(visit)
        learner.refresh_norms(visit)
        val, test, facts = logits(client.val), None, {}
        if unadapted_val is not None:
            which = task.keep_better == "balanced_accuracy"
            before, after = (accuracies(x, client.val.labels)[which] for x in (unadapted_val, val))
            facts["kept_global"] = after < before
            if after < before:
                learner.receive(visit)
                val, test = unadapted_val, unadapted
        description = learner.describe_client() | learner.describe_cost(visit) | facts
        return Predictions(
            val, logits(client.test) if test is None else test, unadapted, description
        )

    def _probe(self, task: Probe) -> FeatureSums:
        learner, visit, client = self.learner_for(task), self.visit(task), task.client
        learner.receive(visit)
        network, classes = learner.network, len(last_linear(learner.network)[1].weight)

        def summed(found: Features) -> Sums:
            counts = np.bincount(found[1], minlength=classes)
            weighted = learner.settings.class_weights
            return Sums.of(*found, class_weights(counts) if weighted else np.ones(classes))

        images, measures = len(client.train), task.measures_norms
        train = summed((features_while_measuring if measures else features)(network, visit.feed))
        if len(client.val):
            val = summed(features(network, replace(visit.feed, shard=client.val)))
            return FeatureSums(images, train, val, {})
        measured = statistics(network) if measures else {}
        totals = {name: images * each.cpu().double().numpy() for name, each in measured.items()}
        return FeatureSums(images, train, None, totals)


def _weights(learner: Learner) -> int:
    return sum(weight.numel() for weight in learner.weights)
