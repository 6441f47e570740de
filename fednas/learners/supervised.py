"""FedAvg's client, on which every other method builds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fednas.collector import collector_paused
from fednas.data.batches import Batch, Feed
from fednas.errors import FedNASError
from fednas.learners import callbacks, hooks
from fednas.learners.features import features, head_inputs
from fednas.learners.module import ClassifierModule
from fednas.learners.norms import measure_norms
from fednas.learners.sharing import Sharing, entry_for, head, matched
from fednas.learners.trainer import ClientTrainer
from fednas.learners.training import Training
from fednas.models.adapters import add_adapters
from fednas.models.heads import LinearHead, freeze_backbone
from fednas.on_device import sent, without_tf32
from fednas.seeding import seeded_torch
from fednas.tensors import Layout, Port, Tensors

AUXILIARY_WEIGHT = 0.4
ADAMW_BETA2 = 0.999


def class_weights(counts: np.ndarray) -> np.ndarray:
    """From a client's own counts, scaled so that its images' weights average 1."""
    return counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1))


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


class Learner(ClassifierModule):
    """Local SGD from the global model. A client's own model is that model, fine-tuned.

    One instance serves many clients, so a method must keep nothing between visits except
    through `Outcome.personal`.
    """

    has_global_model: ClassVar[bool] = True
    only_personalized: ClassVar[bool] = False
    serves_new_clients: ClassVar[bool] = True  # whether one that never trained gets a model
    allows_privacy: ClassVar[bool] = True
    sends_features: ClassVar[bool] = False  # whether it sends means of its images' features
    always_local: ClassVar[tuple[str, ...]] = ()  # as in `keep_local`

    def __init__(self, network: nn.Module, settings: Training) -> None:
        super().__init__(network)
        self.settings = settings
        self._proximal_pairs: list[tuple[nn.Parameter, Tensor]] = []
        self.round, self.adapting = 1, False
        self._losses: list[Tensor] = []
        self._class_counts: np.ndarray = np.ones(1)
        if settings.tuning == "lora":
            add_adapters(network)
        elif settings.frozen_body:
            freeze_backbone(network)

    # What a method decides.

    @classmethod
    def objections(cls, settings: Training) -> Iterator[str]:
        """A reason and a fix for each setting that the method cannot work with."""
        return iter(())

    def initial_shared(self) -> Tensors:
        """What the server starts with. Called on a new learner."""
        return self.dump()

    def initial_personal(self) -> Tensors | None:
        """What a client keeps of the first weights, where those are pretrained or inherited."""
        return None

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
        self.descend(self.objective(Batch(*batch) if self.under_users_trainer else batch))

    def objective(self, batch: Batch) -> Tensor:
        with self.precision():
            return self.loss(self.training_network(batch.images), batch.labels)

    def compress(self, sent: Tensors, received: Tensors) -> Mapping[str, Tensor]:
        """The form in which a client's tensors travel. Traffic counts this form."""
        return sent

    def decompress(self, form: Mapping[str, Tensor], received: Tensors) -> Mapping[str, Tensor]:
        """On the server: the client's tensors, from that form and from what the client was sent."""
        return form

    def server_step(self, previous: Tensors, average: Tensors) -> Tensors:
        """The next global tensors, given the average of the clients'."""
        return average

    def is_increment(self, name: str) -> bool:
        """Whether clients send changes to this tensor. It gains their sum, over all K clients."""
        return False

    def images_behind(self, name: str, class_counts: np.ndarray) -> int:
        """Count the images that a tensor describes, from a client's training images by class.

        That is the tensor's weight in the average, and `--min-images` applies to it.
        """
        return int(class_counts.sum())

    def describe_shared(self, shared: Tensors) -> dict[str, float]:
        """Further columns for the round's row in metrics.csv."""
        return {}

    def describe_client(self) -> dict[str, Any]:
        """Further JSON fields for a client's results, asked for after `personalize`."""
        return {}

    # What all methods share.

    @classmethod
    def trains_alone(cls) -> bool:
        """Tell whether clients share nothing at all."""
        return not (cls.has_global_model or cls.sends_features)

    @cached_property
    def port(self) -> Port:
        return Port(self.network.state_dict())

    @cached_property
    def weights(self) -> list[nn.Parameter]:
        """What the optimizer trains."""
        return [weight for weight in self.network.parameters() if weight.requires_grad]

    @cached_property
    def head_weights(self) -> list[nn.Parameter]:
        """The trainable weights of the head, which is what `keep_local=[head]` names."""
        names = set(head(self.network))
        parameters = self.network.named_parameters()
        return [weight for name, weight in parameters if name in names and weight.requires_grad]

    @cached_property
    def body_weights(self) -> list[nn.Parameter]:
        """The network's other trainable weights."""
        in_head = set(self.head_weights)
        parameters = self.network.parameters()
        return [weight for weight in parameters if weight.requires_grad and weight not in in_head]

    @cached_property
    def linear_head(self) -> LinearHead:
        return LinearHead(self.network)

    @contextmanager
    def training_only(self, weights: Sequence[nn.Parameter]) -> Iterator[None]:
        """Have `fit` train just these weights, which may include the learner's own parameters."""
        _ = self.head_weights, self.body_weights  # now, while no weight is paused
        usual, trained = self.weights, set(weights)
        paused = [weight for weight in usual if weight not in trained]
        self.weights = list(weights)
        for weight in paused:
            weight.requires_grad = False
        try:
            yield
        finally:
            self.weights = usual
            for weight in paused:
                weight.requires_grad = True

    @cached_property
    def sharing(self) -> Sharing:
        """First asked of a new learner, whose tensors are still the initial ones."""
        network, entries = self.network, (*self.settings.keep_local, *self.always_local)
        local = [name for entry in entries for name in matched(network, entry)]
        frozen = [name for name, each in network.named_parameters() if not each.requires_grad]
        frozen += [name for name, _ in network.named_buffers() if self.settings.frozen_body]
        initial = hooks.tensors(self.initial_shared, self.initial_shared())
        # A pattern matches the network's tensors. A learner's own stays only if it is named.
        local += [name for name in initial if entry_for(name) in entries]
        return Sharing(initial, local, frozen)

    @property
    def travelling(self) -> Layout:
        """What a client is sent in a round."""
        return self.sharing.travelling

    def first_personal(self) -> Tensors | None:
        """`initial_personal`, with the part of `initial_shared` that stays."""
        if (own := self.initial_personal()) is not None:
            own = hooks.tensors(self.initial_personal, own)
        return self.sharing.split(self.sharing.initial, own)[1]

    def train(self, mode: bool = True) -> Self:
        """A frozen backbone keeps its BN statistics too."""
        super().train(mode)
        if self.settings.frozen_body:
            self.network.eval()
        return self

    def trains_global_model(self) -> bool:
        """Whether the fit that is starting does, so that `proximal` applies to it."""
        return not self.adapting

    @cached_property
    def training_network(self) -> Callable[[Tensor], Any]:
        """Scoring is never compiled and stays in float32, as it does for an exported model."""
        return torch.compile(self.network) if self.settings.compile else self.network

    def precision(self) -> AbstractContextManager[Any]:
        if self.settings.precision == "float32":
            return nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16)

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Put the network's tensors into it. Any others among them are ignored."""
        if not isinstance(tensors, Tensors):
            tensors = Tensors.of(tensors)
        if tensors.layout != self.port.layout:
            tensors = tensors.only(self.port.layout.order)
            if missing := [name for name in self.port.layout.names if name not in tensors]:
                raise FedNASError(
                    f"{type(self).__name__}.load needs all of the network's tensors, and lacks "
                    f"{missing[0]!r}. Start initial_shared from self.dump()."
                )
        self.port.load(tensors)

    def dump(self) -> Tensors:
        return self.port.dump()

    def fit(self, visit: Visit, adapting: bool = False, epochs: int | None = None) -> float:
        """Train the loaded model on the client's data with new optimizers. Gives the mean loss."""
        self.round, self.adapting, self._losses = visit.round, adapting, []
        self._class_counts = np.bincount(visit.feed.shard.labels)
        if anneal := getattr(self.network, "anneal", None):
            anneal(self.settings.progress(visit.round))
        feed = visit.feed.keyed("adapt" if adapting else "train", visit.round)
        self._proximal_pairs = self._shared_weights_and_starts()
        if epochs is None:
            epochs = self.settings.adapt_epochs if adapting else self.settings.local_epochs
        if passes := [partial(self.batches, feed.keyed(epoch)) for epoch in range(epochs)]:
            with seeded_torch(feed.rng("torch"), feed.device):
                visit.trainer.fit(self, passes, callbacks.built(self.settings.callbacks))
        return torch.stack(self._losses).mean().item() if self._losses else 0.0

    def _shared_weights_and_starts(self) -> list[tuple[nn.Parameter, Tensor]]:
        if not (self.settings.proximal and self.trains_global_model()):
            return []
        local = self.sharing.local
        shared = {x for name, x in self.network.named_parameters() if name not in local}
        return [(weight, weight.detach().clone()) for weight in self.weights if weight in shared]

    def refresh_norms(self, visit: Visit) -> None:
        """After a client's few steps, BN's running statistics still describe earlier weights."""
        settings = self.settings
        if settings.refresh_norms and settings.adapt_epochs and not settings.frozen_body:
            measure_norms(self.network, visit.feed.keyed("norms", visit.round).shuffled())

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        """`self.sgd` is the weights' optimizer, of either kind."""
        settings = self.settings
        common: Any = {"lr": settings.lr, "weight_decay": settings.weight_decay, "fused": True}
        self.sgd: torch.optim.Optimizer
        if settings.optimizer == "adamw":
            betas = settings.momentum, ADAMW_BETA2
            self.sgd = torch.optim.AdamW(self.weights, betas=betas, **common)
            return [self.sgd]
        self.sgd = torch.optim.SGD(self.weights, momentum=settings.momentum, **common)
        if settings.momentum:  # fused SGD cannot start one weight's momentum after another's
            for weight in self.weights:
                self.sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return [self.sgd]

    def on_train_epoch_start(self) -> None:
        if not self.adapting:
            rate = self.settings.learning_rate(self.round, self.current_epoch)
            self.sgd.param_groups[0]["lr"] = rate
        elif self.settings.adapt_lr:
            self.sgd.param_groups[0]["lr"] = self.settings.adapt_lr

    def loss(self, output: Tensor | tuple[Tensor, Tensor], labels: Tensor) -> Tensor:
        if isinstance(output, tuple):
            return self.loss(output[0], labels) + AUXILIARY_WEIGHT * self.loss(output[1], labels)
        if not self.settings.class_weights:
            return F.cross_entropy(output, labels)
        weights = class_weights(self._class_counts)
        losses = F.cross_entropy(output, labels, reduction="none")
        per_image = sent(torch.from_numpy(weights).to(losses.dtype), losses.device)[labels]
        return (per_image * losses).mean()

    def descend(self, loss: Tensor) -> None:
        """One SGD step on the weights."""
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise hooks.mistake(self.objective, "one number, as a tensor with a gradient", loss)
        self.sgd.zero_grad()
        self.backpropagate(loss, self.weights)
        self.step(loss)

    def step(self, loss: Tensor) -> None:
        """Clip the gradients that the weights hold, and apply them."""
        for weight, start in self._proximal_pairs:
            if weight.grad is not None:
                weight.grad.add_(weight.detach() - start, alpha=self.settings.proximal)
        if self.settings.clip is not None:
            nn.utils.clip_grad_norm_(self.weights, self.settings.clip)
        self.step_optimizer(self.sgd)
        if self.under_users_trainer:
            self.log("train_loss", loss, prog_bar=True)
        else:
            self._losses.append(loss.detach())

    def features_and_logits(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Pass a training batch through the network. Any auxiliary head's output is dropped.

        Returns:
            What the last layer takes in, images × width, and what it gives, images × classes.
        """
        if self.settings.compile:  # compiled code does not notice a new hook
            raise FedNASError("This baseline reads the network's features. Remove compile=true.")
        with self.precision(), head_inputs(self.network) as rows:
            output = self.network(images)
        logits = output[0] if isinstance(output, tuple) else output
        dtype = self.linear_head.layer.weight.dtype
        return rows[0].to(dtype), logits.to(dtype)

    def features_of(self, feed: Feed) -> Tensor:
        """Give the loaded model's features as it is scored: images × width, on the CPU."""
        return torch.from_numpy(features(self.network, feed)[0])

    @torch.no_grad()
    @without_tf32()
    def logits(self, feed: Feed) -> Tensor:
        """The loaded model's output for every image of the feed, by its running statistics."""
        if self.network.training:
            self.network.eval()
        outputs = [self.network(batch.images) for batch in feed.in_order()]
        return torch.cat(outputs).cpu() if outputs else torch.empty(0, 0)
