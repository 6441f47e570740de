"""`Learner`: FedAvg's client, and the base class of every other federated method.

A method overrides some of the learner's hooks, which docs/extending.md lists. The words used here:

- Shared tensors are those that the server holds and averages. Personal ones stay with a client.
  `Tensors` is a mapping of named tensors, and a `Layout` lists their names and shapes.
- A `Feed` gives a client's images in batches, and its `shard` lists those images and their labels.
- A fit is some epochs of training on a feed. To adapt is to fine-tune a model for one client.
- The head is the network's last linear layer, the body is the rest, and an image's features are
  what the head takes in. BN is batch normalisation.
"""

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
from fednas.learners import hooks
from fednas.learners.callbacks import build_callbacks
from fednas.learners.features import features, head_inputs
from fednas.learners.module import ClassifierModule
from fednas.learners.norms import measure_norms
from fednas.learners.sharing import Sharing, entry_for, head, match_tensors
from fednas.learners.trainer import ClientTrainer
from fednas.learners.training import Training
from fednas.models.adapters import add_adapters
from fednas.models.heads import LinearHead, freeze_backbone
from fednas.on_device import to_device, without_tf32
from fednas.seeding import seeded_torch
from fednas.tensors import Layout, Port, Tensors

AUXILIARY_WEIGHT = 0.4  # of an auxiliary head's loss
ADAMW_BETA2 = 0.999


def class_weights(counts: np.ndarray) -> np.ndarray:
    """Weigh each class inversely to its number of images, so that the images' weights average 1.

    Args:
        counts: A client's number of images in each class.
    """
    return counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1))


@dataclass(frozen=True)
class Visit:
    """One client's turn in one round, with everything that its outcome may depend on."""

    round: int  # from 1
    shared: Tensors  # the server's tensors, completed with those that are local or frozen
    personal: Tensors | None  # this client's latest `Outcome.personal`
    feed: Feed  # its training images
    trainer: ClientTrainer


class Outcome(NamedTuple):
    """The result of a client's round of training."""

    shared: Tensors  # is sent to the server
    personal: Tensors | None  # stays with the client
    loss: float  # the round's mean training loss


class Learner(ClassifierModule):
    """A client that runs local SGD from the global model, and fine-tunes that for its own model.

    One instance serves many clients, so a method must keep nothing between visits except
    through `Outcome.personal`.
    """

    has_global_model: ClassVar[bool] = True  # whether the server has a model
    only_personalized: ClassVar[bool] = False  # whether it needs mode=personalized
    serves_new_clients: ClassVar[bool] = True  # whether a client that never trained gets a model
    allows_privacy: ClassVar[bool] = True  # whether privacy=dp covers all that it sends
    sends_features: ClassVar[bool] = False  # whether it sends means of its images' features
    always_local: ClassVar[tuple[str, ...]] = ()  # entries that it adds to the setting `keep_local`

    def __init__(self, network: nn.Module, settings: Training) -> None:
        """Wrap the network, and freeze its body or add LoRA adapters if the settings say so."""
        super().__init__(network)
        self.settings = settings
        # These describe the current fit, and `fit` resets them.
        self.round = 1
        self.adapting = False
        self._proximal_pairs: list[tuple[nn.Parameter, Tensor]] = []
        self._losses: list[Tensor] = []
        self._class_counts: np.ndarray = np.ones(1)
        if settings.tuning == "lora":
            add_adapters(network)
        elif settings.frozen_body:
            freeze_backbone(network)

    # The hooks, which a method overrides.

    @classmethod
    def objections(cls, settings: Training) -> Iterator[str]:
        """Yield an error message, with its fix, for each setting that the method cannot work with.

        FedAvg works with all of them.
        """
        return iter(())

    def initial_shared(self) -> Tensors:
        """Return the tensors that the server starts with. It is called on a new learner."""
        return self.dump()

    def initial_personal(self) -> Tensors | None:
        """Return a client's first personal tensors, or None if the method has none.

        It matters where the first weights are pretrained or come from an earlier phase.
        """
        return None

    def train_round(self, visit: Visit) -> Outcome:
        """Run one client's round: load the global model, train it, and return it to be sent."""
        self.receive(visit)
        loss = self.fit(visit)
        return Outcome(self.dump(), None, loss)

    def receive(self, visit: Visit) -> None:
        """Load the model that the server sent into `self.network`."""
        self.load(visit.shared)

    def personalize(self, visit: Visit) -> None:
        """Leave the model that scores this client in `self.network`: the global one, fine-tuned."""
        self.receive(visit)
        self.fit(visit, adapting=True)

    def batches(self, feed: Feed) -> Iterator[Any]:
        """Yield one epoch's inputs of `training_step`, which are shuffled and augmented batches."""
        return feed.shuffled()

    @collector_paused()
    def training_step(self, batch: Any) -> None:
        """Take one optimizer step on a `Batch`, or on (images, labels) from a user's loader."""
        self.descend(self.objective(Batch(*batch) if self.under_users_trainer else batch))

    def objective(self, batch: Batch) -> Tensor:
        """Run the network on a training batch, and return the scalar loss to be minimised."""
        with self.precision():
            return self.loss(self.training_network(batch.images), batch.labels)

    def compress(self, sent: Tensors, received: Tensors) -> Mapping[str, Tensor]:
        """Encode a client's update for upload. By default it is sent as it is.

        Args:
            sent: The trained tensors that the server is to get.
            received: The tensors that the client got from the server in this round.

        Returns:
            The tensors that are really transmitted, and counted as traffic.
        """
        return sent

    def decompress(self, form: Mapping[str, Tensor], received: Tensors) -> Mapping[str, Tensor]:
        """Recover a client's trained tensors on the server, which undoes `compress`.

        Args:
            form: What `compress` returned at the client.
            received: The tensors that the client got from the server in this round.
        """
        return form

    def server_step(self, previous: Tensors, average: Tensors) -> Tensors:
        """Correct the clients' average on the server. By default it is returned unchanged.

        Args:
            previous: The global tensors at the round's start.
            average: The same tensors, averaged over the round's clients.
        """
        return average

    def is_increment(self, name: str) -> bool:
        """Tell whether clients send a change to the tensor `name`, and not its new value.

        The server then adds the sum of those changes, divided by the number of all clients.
        """
        return False

    def images_behind(self, name: str, class_counts: np.ndarray) -> int:
        """Count the client's training images that a sent tensor describes, by default all.

        That count is the tensor's weight in the average. A real site's `--min-images`, the fewest
        images that anything it reveals may describe, applies to it too.

        Args:
            name: The tensor's name.
            class_counts: The client's number of training images in each class.
        """
        return int(class_counts.sum())

    def describe_shared(self, shared: Tensors) -> dict[str, float]:
        """Return further columns for a round's row in metrics.csv, from the server's tensors."""
        return {}

    def describe_client(self) -> dict[str, Any]:
        """Return further JSON fields for a client's results. It is called after `personalize`."""
        return {}

    # What all methods share.

    @classmethod
    def trains_alone(cls) -> bool:
        """Tell whether this method's clients share nothing, neither weights nor features."""
        return not (cls.has_global_model or cls.sends_features)

    @cached_property
    def port(self) -> Port:
        """A helper that copies all of the network's tensors in or out, as one flat vector."""
        return Port(self.network.state_dict())

    @cached_property
    def weights(self) -> list[nn.Parameter]:
        """The parameters that the optimizer trains."""
        return [weight for weight in self.network.parameters() if weight.requires_grad]

    @cached_property
    def head_weights(self) -> list[nn.Parameter]:
        """The trainable parameters of the network's head."""
        names = set(head(self.network))
        parameters = self.network.named_parameters()
        return [weight for name, weight in parameters if name in names and weight.requires_grad]

    @cached_property
    def body_weights(self) -> list[nn.Parameter]:
        """The network's trainable parameters outside its head."""
        in_head = set(self.head_weights)
        parameters = self.network.parameters()
        return [weight for weight in parameters if weight.requires_grad and weight not in in_head]

    @cached_property
    def linear_head(self) -> LinearHead:
        """A view of the network's head, through which a method reads or overwrites that layer."""
        return LinearHead(self.network)

    @contextmanager
    def training_only(self, weights: Sequence[nn.Parameter]) -> Iterator[None]:
        """Make `fit` train only these weights inside the `with` block, and freeze the others.

        They may include parameters that belong to the learner itself, outside its network.
        """
        _ = self.head_weights, self.body_weights  # cache these while no weight is frozen
        usual_weights = self.weights
        trained = set(weights)
        paused = [weight for weight in usual_weights if weight not in trained]
        self.weights = list(weights)
        for weight in paused:
            weight.requires_grad = False
        try:
            yield
        finally:
            self.weights = usual_weights
            for weight in paused:
                weight.requires_grad = True

    @cached_property
    def sharing(self) -> Sharing:
        """The division of the tensors into those that stay local, are frozen, or are sent.

        It records the tensors' initial values, so it must first be read on a new learner.
        """
        network = self.network
        entries = (*self.settings.keep_local, *self.always_local)
        local = [name for entry in entries for name in match_tensors(network, entry)]
        frozen = [name for name, weight in network.named_parameters() if not weight.requires_grad]
        if self.settings.frozen_body:
            frozen += [name for name, _ in network.named_buffers()]
        initial = hooks.as_tensors(self.initial_shared, self.initial_shared())
        # Patterns match only the network's tensors. An extra one stays if it is named in full.
        local += [name for name in initial if entry_for(name) in entries]
        return Sharing(initial, local, frozen)

    @property
    def sent_layout(self) -> Layout:
        """The names and shapes of the tensors that the server sends to a client in each round."""
        return self.sharing.sent_layout

    def first_personal(self) -> Tensors | None:
        """Return what a client stores at the start: `initial_personal`, and the local tensors."""
        learner_state = self.initial_personal()
        if learner_state is not None:
            learner_state = hooks.as_tensors(self.initial_personal, learner_state)
        _, personal = self.sharing.split(self.sharing.initial, learner_state)
        return personal

    def train(self, mode: bool = True) -> Self:
        """Set training or evaluation mode, as `nn.Module.train` does.

        A network with a frozen body always stays in evaluation mode, to keep its BN statistics.
        """
        super().train(mode)
        if self.settings.frozen_body:
            self.network.eval()
        return self

    def trains_global_model(self) -> bool:
        """Tell whether the fit that is starting trains the global model, and does not adapt it.

        FedProx's proximal term applies only then.
        """
        return not self.adapting

    @cached_property
    def training_network(self) -> Callable[[Tensor], Any]:
        """The network that training steps call, which is compiled if the settings ask for that.

        Scoring always calls the plain network, as an exported model would run.
        """
        return torch.compile(self.network) if self.settings.compile else self.network

    def precision(self) -> AbstractContextManager[Any]:
        """Return the context for a training pass: autocast to bfloat16, or nothing for float32."""
        if self.settings.precision == "float32":
            return nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16)

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Copy all of the network's tensors into it, by name. Any further tensors are ignored."""
        if not isinstance(tensors, Tensors):
            tensors = Tensors.of(tensors)
        if tensors.layout != self.port.layout:
            tensors = tensors.only(self.port.layout.order)
            missing = [name for name in self.port.layout.names if name not in tensors]
            if missing:
                raise FedNASError(
                    f"{type(self).__name__}.load needs all of the network's tensors, and lacks "
                    f"{missing[0]!r}. Start initial_shared from self.dump()."
                )
        self.port.load(tensors)

    def dump(self) -> Tensors:
        """Return a copy of all the network's parameters and buffers, on the CPU."""
        return self.port.dump()

    def fit(self, visit: Visit, adapting: bool = False, epochs: int | None = None) -> float:
        """Train the loaded network on the visiting client's images, with new optimizers.

        Args:
            adapting: Whether this fine-tunes the client's own model. The rate is then `adapt_lr`,
                with no schedule and no proximal term.
            epochs: The passes over the images. By default `local_epochs`, or `adapt_epochs`.

        Returns:
            The mean loss of the steps, or 0 if there were none.
        """
        self.round = visit.round
        self.adapting = adapting
        self._losses = []
        self._class_counts = np.bincount(visit.feed.shard.labels)
        anneal = getattr(self.network, "anneal", None)  # such as a drop path rate that ramps up
        if anneal:
            anneal(self.settings.progress(visit.round))
        feed = visit.feed.keyed("adapt" if adapting else "train", visit.round)
        self._proximal_pairs = self._copy_proximal_starts()
        if epochs is None:
            epochs = self.settings.adapt_epochs if adapting else self.settings.local_epochs
        epoch_batches = [partial(self.batches, feed.keyed(epoch)) for epoch in range(epochs)]
        if epoch_batches:
            with seeded_torch(feed.rng("torch"), feed.device):
                visit.trainer.fit(self, epoch_batches, build_callbacks(self.settings.callbacks))
        return torch.stack(self._losses).mean().item() if self._losses else 0.0

    def _copy_proximal_starts(self) -> list[tuple[nn.Parameter, Tensor]]:
        """Pair each shared weight with a copy of its present value, for FedProx to pull it towards.

        The list is empty if the proximal term does not apply to this fit.
        """
        if not (self.settings.proximal and self.trains_global_model()):
            return []
        local = self.sharing.local
        shared = {weight for name, weight in self.network.named_parameters() if name not in local}
        return [(weight, weight.detach().clone()) for weight in self.weights if weight in shared]

    def refresh_norms(self, visit: Visit) -> None:
        """Measure BN's running statistics on the client's images, if the settings ask for that.

        After a client's few steps, those statistics still describe earlier weights.
        """
        settings = self.settings
        if settings.refresh_norms and settings.adapt_epochs and not settings.frozen_body:
            measure_norms(self.network, visit.feed.keyed("norms", visit.round).shuffled())

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        """Make a new SGD or AdamW optimizer for `self.weights`. Either is stored as `self.sgd`."""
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
        """Set the epoch's learning rate: the schedule's in training, or `adapt_lr` to adapt."""
        if not self.adapting:
            rate = self.settings.learning_rate(self.round, self.current_epoch)
            self.sgd.param_groups[0]["lr"] = rate
        elif self.settings.adapt_lr:
            self.sgd.param_groups[0]["lr"] = self.settings.adapt_lr

    def loss(self, output: Tensor | tuple[Tensor, Tensor], labels: Tensor) -> Tensor:
        """Compute the mean cross-entropy, weighted by class if the settings ask for that.

        Args:
            output: The logits, images × classes, or a pair of those and an auxiliary head's.
            labels: The images' class numbers.
        """
        if isinstance(output, tuple):
            return self.loss(output[0], labels) + AUXILIARY_WEIGHT * self.loss(output[1], labels)
        if not self.settings.class_weights:
            return F.cross_entropy(output, labels)
        losses = F.cross_entropy(output, labels, reduction="none")
        by_class = torch.from_numpy(class_weights(self._class_counts)).to(losses.dtype)
        by_image = to_device(by_class, losses.device)[labels]
        return (by_image * losses).mean()

    def descend(self, loss: Tensor) -> None:
        """Backpropagate a batch's scalar loss to the weights, and take one optimizer step."""
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise hooks.wrong_result_error(
                self.objective, "one number, as a tensor with a gradient", loss
            )
        self.sgd.zero_grad()
        self.backpropagate(loss, self.weights)
        self.step(loss)

    def step(self, loss: Tensor) -> None:
        """Apply the gradients that the weights hold, after any proximal term and clipping.

        `loss` is the batch's loss that they came from. It is only recorded here.
        """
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
        """Pass a training batch's images through the network, and drop any auxiliary output.

        Returns:
            Their features, images × width, and their logits, images × classes.
        """
        if self.settings.compile:  # compiled code does not notice a new hook
            raise FedNASError("This baseline reads the network's features. Remove compile=true.")
        with self.precision(), head_inputs(self.network) as batch_features:
            output = self.network(images)
        logits = output[0] if isinstance(output, tuple) else output
        dtype = self.linear_head.layer.weight.dtype
        return batch_features[0].to(dtype), logits.to(dtype)

    def features_of(self, feed: Feed) -> Tensor:
        """Compute the features of all the feed's images in evaluation mode.

        Returns:
            A tensor of images × width, on the CPU.
        """
        return torch.from_numpy(features(self.network, feed)[0])

    @torch.no_grad()
    @without_tf32()
    def logits(self, feed: Feed) -> Tensor:
        """Compute the logits of all the feed's images in evaluation mode.

        Returns:
            A tensor of images × classes, on the CPU.
        """
        if self.network.training:
            self.network.eval()
        outputs = [self.network(batch.images) for batch in feed.in_order()]
        return torch.cat(outputs).cpu() if outputs else torch.empty(0, 0)
