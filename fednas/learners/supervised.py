"""FedAvg's client, on which every other method builds."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F

from fednas.data.batches import Batch, Feed
from fednas.learners.graphs import Replayed
from fednas.learners.norms import measure_norms
from fednas.learners.trainer import ClientTrainer
from fednas.learners.training import Training
from fednas.on_device import sent, without_tf32
from fednas.seeding import seeded_torch
from fednas.tensors import Port, Tensors

AUXILIARY_WEIGHT = 0.4


@contextmanager
def collector_paused() -> Iterator[None]:
    """A step's many short-lived objects would keep setting off full garbage collections."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclass(frozen=True)
class Visit:
    """One client in one round: everything that the outcome may depend on."""

    round: int
    shared: Tensors
    personal: Tensors | None
    feed: Feed
    trainer: ClientTrainer


class Outcome(NamedTuple):
    shared: Tensors  # goes to the server
    personal: Tensors | None  # stays with the client
    loss: float


class Learner(LightningModule):
    """Local SGD from the global model. A client's own model is that model, fine-tuned.

    One instance serves many clients, so a method must keep nothing between visits except
    through `Outcome.personal`.
    """

    has_global_model: ClassVar[bool] = True
    only_personalized: ClassVar[bool] = False

    def __init__(self, network: nn.Module, settings: Training) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.network, self.settings = network, settings
        self.round, self.adapting = 1, False
        self._losses: list[Tensor] = []
        self._class_counts: np.ndarray = np.ones(1)

    # What a method decides.

    def initial_shared(self) -> Tensors:
        """What the server starts with. Called on a new learner."""
        return self.dump()

    def train_round(self, visit: Visit) -> Outcome:
        self.receive(visit)
        loss = self.fit(visit)
        return Outcome(self.dump(), None, loss)

    def receive(self, visit: Visit) -> None:
        """Put the model that the server sent into `self.network`."""
        self.load(visit.shared)

    def personalize(self, visit: Visit) -> None:
        """Leave the client's own model in `self.network`."""
        self.receive(visit)
        self.fit(visit, adapting=True)

    def batches(self, feed: Feed) -> Iterator[Any]:
        """One epoch of what `training_step` takes."""
        return feed.shuffled()

    @collector_paused()
    def training_step(self, batch: Any) -> None:
        self.descend(self.objective(batch))

    def objective(self, batch: Batch) -> Tensor:
        with self.precision():
            return self.loss(self.training_network(batch.images), batch.labels)

    def server_step(self, previous: Tensors, average: Tensors) -> Tensors:
        """The next global tensors, given the average of the clients'."""
        return average

    def describe_shared(self, shared: Tensors) -> dict[str, float]:
        """Further columns for the round's row in metrics.csv."""
        return {}

    def describe_client(self) -> dict[str, Any]:
        """Further JSON fields for a client's results, asked for after `personalize`."""
        return {}

    # What all methods share.

    @cached_property
    def port(self) -> Port:
        return Port(self.network.state_dict())

    @cached_property
    def weights(self) -> list[nn.Parameter]:
        """What SGD trains."""
        return list(self.network.parameters())

    @cached_property
    def training_network(self) -> Callable[[Tensor], Any]:
        """Scoring is never compiled and stays in float32, as it does for an exported model."""
        if self.settings.compile:
            return torch.compile(self.network)
        if self.weights[0].is_cuda and hasattr(self.network, "pass_key"):
            return Replayed(self.network)
        return self.network

    def precision(self) -> AbstractContextManager[Any]:
        if self.settings.precision == "float32":
            return nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16)

    def load(self, tensors: Tensors) -> None:
        self.port.load(tensors)

    def dump(self) -> Tensors:
        return self.port.dump()

    def fit(self, visit: Visit, adapting: bool = False) -> float:
        """Train the loaded model on the client's data with new optimizers. Gives the mean loss."""
        self.round, self.adapting, self._losses = visit.round, adapting, []
        self._class_counts = np.bincount(visit.feed.shard.labels)
        if anneal := getattr(self.network, "anneal", None):
            anneal(self.settings.progress(visit.round))
        feed = visit.feed.keyed("adapt" if adapting else "train", visit.round)
        if self.epochs:
            with seeded_torch(feed.rng("torch"), feed.device):
                visit.trainer.fit(self, partial(self._epoch, feed), self.epochs)
        return torch.stack(self._losses).mean().item() if self._losses else 0.0

    def refresh_norms(self, visit: Visit) -> None:
        """After a client's few steps, BN's running statistics still describe earlier weights."""
        if self.settings.refresh_norms and self.settings.adapt_epochs:
            measure_norms(self.network, visit.feed.keyed("norms", visit.round).shuffled())

    @property
    def epochs(self) -> int:
        return self.settings.adapt_epochs if self.adapting else self.settings.local_epochs

    def _epoch(self, feed: Feed, epoch: int) -> Iterator[Any]:
        return self.batches(feed.keyed(epoch))

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        settings = self.settings
        self.sgd = torch.optim.SGD(
            self.weights,
            settings.lr,
            settings.momentum,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        if settings.momentum:  # fused SGD cannot start one weight's momentum after another's
            for weight in self.weights:
                self.sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return [self.sgd]

    def on_train_epoch_start(self) -> None:
        if not self.adapting:
            rate = self.settings.learning_rate(self.round, self.current_epoch)
            self.sgd.param_groups[0]["lr"] = rate

    def loss(self, output: Tensor | tuple[Tensor, Tensor], labels: Tensor) -> Tensor:
        if isinstance(output, tuple):
            return self.loss(output[0], labels) + AUXILIARY_WEIGHT * self.loss(output[1], labels)
        if not self.settings.class_weights:
            return F.cross_entropy(output, labels)
        # From the client's own counts, scaled so that its images' weights average 1.
        counts = self._class_counts
        weights = counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1))
        losses = F.cross_entropy(output, labels, reduction="none")
        per_image = sent(torch.from_numpy(weights).to(losses.dtype), losses.device)[labels]
        return (per_image * losses).mean()

    def descend(self, loss: Tensor) -> None:
        """One SGD step on the weights."""
        self.sgd.zero_grad()
        loss.backward(inputs=self.weights)
        self.step(loss)

    def step(self, loss: Tensor) -> None:
        """Clip the gradients that the weights hold, and apply them."""
        if self.settings.clip is not None:
            nn.utils.clip_grad_norm_(self.weights, self.settings.clip)
        self.sgd.step()
        self._losses.append(loss.detach())

    def transfer_batch_to_device(self, batch: Any, device: torch.device, _: int) -> Any:
        return batch  # the feed made it there

    @torch.no_grad()
    @without_tf32()
    def logits(self, feed: Feed) -> Tensor:
        """The loaded model's output for every image of the feed, by its running statistics."""
        if self.network.training:
            self.network.eval()
        outputs = [self.network(batch.images) for batch in feed.in_order()]
        return torch.cat(outputs).cpu() if outputs else torch.empty(0, 0)
