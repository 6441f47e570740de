"""Where a task is carried out. The answer depends on the task alone, not on earlier ones."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fednas.data.batches import Feed
from fednas.data.images import Shard
from fednas.errors import ClientError, FedNASError
from fednas.federation.tasks import Predictions, Score, Task, Update
from fednas.learners.supervised import Learner, Visit
from fednas.learners.trainer import ClientTrainer
from fednas.on_device import numbered

KEPT_LEARNERS, KEPT_WEIGHTS = 16, 2_000_000


class Worker:
    """Keeps one Trainer, its learners and one memory map from task to task."""

    def __init__(self, device: torch.device) -> None:
        self.device = numbered(device)
        self._trainer = ClientTrainer(self.device)
        self._learners: dict[str, Learner] = {}
        self._pixels: dict[Path, np.ndarray] = {}

    def perform(self, task: Task) -> Update | Predictions:
        try:
            return self._score(task) if isinstance(task, Score) else self._train(task)
        except FedNASError:
            raise
        except Exception as error:
            raise ClientError.caused_by(error, task.client.id, task.round) from error

    def forget(self) -> None:
        """Give up the memory that the learners hold."""
        self._learners.clear()

    def learner_for(self, task: Task) -> Learner:
        """Where clients' networks differ, as many are kept as a small allowance holds."""
        blueprint, kept = task.blueprint, self._learners
        if blueprint.key not in kept:
            if any(learner.settings != blueprint.settings for learner in kept.values()):
                kept.clear()  # they served an earlier phase
            if len(kept) >= KEPT_LEARNERS or sum(map(_weights, kept.values())) > KEPT_WEIGHTS:
                kept.popitem()  # the newest: as clients take turns, the oldest is needed soonest
            kept[blueprint.key] = blueprint.build(self.device)
        return kept[blueprint.key]

    def visit(self, task: Task) -> Visit:
        if task.pixels.path not in self._pixels:
            self._pixels = {task.pixels.path: task.pixels.open()}
        feed = Feed(
            self._pixels[task.pixels.path],
            task.client.train,
            task.augmentation,
            task.blueprint.settings.batch_size,
            self.device,
            task.blueprint.seed,
            task.client.index,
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
        unadapted = None
        if learner.has_global_model:
            learner.receive(visit)
            unadapted = logits(client.test)
        learner.personalize(visit)
        learner.refresh_norms(visit)
        description = learner.describe_client()
        return Predictions(logits(client.val), logits(client.test), unadapted, description)


def _weights(learner: Learner) -> int:
    return sum(weight.numel() for weight in learner.weights)
