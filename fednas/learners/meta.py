"""Meta-learning baselines: Per-FedAvg (Fallah et al., 2020) and MAML (Finn et al., 2017).

Both learn global weights w that adapt well. "Inner" steps are plain gradient steps from w on a
"support" batch. The "outer" step then moves w to lower the adapted weights' loss on a "query"
batch. An episode is the batches of one outer step. A `Feed` gives a client's training images in
batches, and F is the loss.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from fednas.data.batches import Batch, Feed
from fednas.learners.supervised import Learner
from fednas.learners.training import Training
from fednas.models.levels import portable
from fednas.on_device import without_tf32
from fednas.options import Count, Positive

# One tensor for each of the network's trainable weights: its value, or a gradient for it.
WeightVector = Sequence[Tensor]


def add_scaled(start: WeightVector, direction: WeightVector, scale: float) -> list[Tensor]:
    """Return `start + scale * direction`, tensor by tensor."""
    return [tensor.add(step, alpha=scale) for tensor, step in zip(start, direction, strict=True)]


def differentiate(loss: Tensor, weights: WeightVector, create_graph: bool = False) -> WeightVector:
    """Compute the loss's gradient for `weights`, with zeros for those that it does not use.

    With `create_graph`, that gradient can be differentiated again.
    """
    return torch.autograd.grad(loss, weights, create_graph=create_graph, materialize_grads=True)


class MetaLearner(Learner):
    """The base of both methods. A client's own model is the global w after the inner steps."""

    only_personalized = True

    def __init__(
        self,
        network: nn.Module,
        settings: Training,
        inner_lr: Positive = 0.2,
        inner_steps: Count = 1,
    ) -> None:
        """Set up a client that adapts by `inner_steps` plain gradient steps of rate `inner_lr`."""
        super().__init__(network, settings)
        self.inner_lr = inner_lr
        self.inner_steps = inner_steps
        self.weight_names = [
            name for name, weight in network.named_parameters() if weight.requires_grad
        ]

    @abstractmethod
    def episodes(self, feed: Feed) -> Iterator[tuple[Batch, ...]]:
        """Yield one epoch's episodes, each with its query batch first.

        Every image of the feed is in exactly one query batch.
        """

    @abstractmethod
    def meta_gradient(self, episode: tuple[Batch, ...]) -> tuple[Tensor, WeightVector]:
        """Compute the query loss after the inner steps, and its gradient for w before them."""

    def batches(self, feed: Feed) -> Iterator[Any]:
        """Yield one epoch's inputs of `training_step`.

        In training those are episodes. In adaptation, each inner step gets the whole feed.
        """
        if self.adapting:
            return map(feed.keyed, range(self.inner_steps))
        return self.episodes(feed)

    def training_step(self, batch: Any) -> None:
        """Take an outer step on an episode, or in adaptation an inner step on a whole feed."""
        if self.adapting:
            self.inner_step_on_all(batch)
            return
        loss, gradients = self.meta_gradient(batch)
        for weight, gradient in zip(self.weights, gradients, strict=True):
            weight.grad = torch.empty_like(weight).copy_(gradient)  # fused SGD needs equal strides
        self.step(loss)

    def inner_step_on_all(self, feed: Feed) -> None:
        """Take one inner step on the network itself, for the mean loss of all the feed's images."""
        adapted: WeightVector = [weight.detach() for weight in self.weights]
        image_count = len(feed.shard)
        for index, batch in enumerate(feed.shuffled()):
            # Not the batch's length: the feed repeats the image in a last batch of one.
            batch_images = min(feed.batch_size, image_count - index * feed.batch_size)
            share = batch_images / image_count
            gradient = self.gradient_at(self.weights, batch)
            adapted = add_scaled(adapted, gradient, -self.inner_lr * share)
        with torch.no_grad():
            for weight, value in zip(self.weights, adapted, strict=True):
                weight.copy_(value)

    def loss_at(self, weights: WeightVector, batch: Batch, is_query: bool = False) -> Tensor:
        """Compute a batch's loss with `weights` in place of the network's own.

        Only a query batch, marked by `is_query`, updates batch norm's running statistics.
        """
        tensors = dict(zip(self.weight_names, weights, strict=True))
        if not is_query:
            tensors |= {name: buffer.clone() for name, buffer in self.network.named_buffers()}
        with self.precision():
            return self.loss(functional_call(self.network, tensors, batch.images), batch.labels)

    def gradient_at(
        self, weights: WeightVector, batch: Batch, create_graph: bool = False
    ) -> WeightVector:
        """Compute ∇F(weights; batch). With `create_graph`, it can be differentiated again."""
        return differentiate(self.loss_at(weights, batch), weights, create_graph)


class PerFedAvg(MetaLearner):
    """Per-FedAvg, whose outer gradient is ∇F(w − a∇F(w; support); query)."""

    def __init__(
        self,
        network: nn.Module,
        settings: Training,
        inner_lr: Positive = 0.1,
        hessian_free: bool = False,
        delta: Positive = 0.001,
    ) -> None:
        """Set up Per-FedAvg's client, which takes one inner step.

        Args:
            inner_lr: a, the inner step's learning rate.
            hessian_free: Whether to multiply the outer gradient by (I − a∇²F(w)), where the
                Hessian's product is estimated on a third batch by central differences.
            delta: The step of those differences.
        """
        super().__init__(network, settings, inner_lr)
        self.hessian_free = hessian_free
        self.delta = delta

    def episodes(self, feed: Feed) -> Iterator[tuple[Batch, ...]]:
        """Yield independently drawn (query, support) batches, and a third if `hessian_free`."""
        purposes = ("support", "curvature") if self.hessian_free else ("support",)
        other_batches = [feed.keyed(purpose).cycled() for purpose in purposes]
        return zip(feed.shuffled(), *other_batches, strict=False)

    def meta_gradient(self, episode: tuple[Batch, ...]) -> tuple[Tensor, WeightVector]:
        """Compute the query loss after one inner step, and the outer gradient for w."""
        query, support = episode[:2]
        adapted = add_scaled(self.weights, self.gradient_at(self.weights, support), -self.inner_lr)
        loss = self.loss_at(adapted, query, is_query=True)
        gradient = differentiate(loss, adapted)
        if self.hessian_free:
            curvature = self.hessian_times(gradient, episode[2])
            gradient = add_scaled(gradient, curvature, -self.inner_lr)
        return loss, gradient

    @without_tf32()  # its rounding is as large as the difference that is measured here
    def hessian_times(self, vector: WeightVector, batch: Batch) -> WeightVector:
        """Estimate the Hessian-vector product ∇²F(w; batch)·vector by central differences."""
        ahead = self.gradient_at(add_scaled(self.weights, vector, self.delta), batch)
        behind = self.gradient_at(add_scaled(self.weights, vector, -self.delta), batch)
        return [change / (2 * self.delta) for change in add_scaled(ahead, behind, -1)]


class Maml(MetaLearner):
    """MAML, whose outer gradient goes exactly through the inner steps, with second derivatives."""

    def episodes(self, feed: Feed) -> Iterator[tuple[Batch, ...]]:
        """Yield (query, support) batches from two halves of the images, which then swap roles."""
        halves = feed.halves(fixed=False)
        for query, support in (halves, halves[::-1]):
            yield from zip(query.shuffled(), support.cycled(), strict=False)

    def meta_gradient(self, episode: tuple[Batch, ...]) -> tuple[Tensor, WeightVector]:
        """Compute the query loss after the inner steps, and its exact gradient for w."""
        query, support = episode
        adapted: WeightVector = self.weights
        # Neither our fused kernels nor PyTorch's for attention have second derivatives.
        with portable(), sdpa_kernel(SDPBackend.MATH):
            for _ in range(self.inner_steps):
                gradient = self.gradient_at(adapted, support, create_graph=True)
                adapted = add_scaled(adapted, gradient, -self.inner_lr)
        loss = self.loss_at(adapted, query, is_query=True)
        return loss, differentiate(loss, self.weights)
