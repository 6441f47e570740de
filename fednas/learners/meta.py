"""A start that adapts well: Per-FedAvg (Fallah et al., 2020) and MAML (Finn et al., 2017)."""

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

Point = Sequence[Tensor]  # a value for each of the network's weights


def moved(start: Point, direction: Point, distance: float) -> list[Tensor]:
    return [each.add(step, alpha=distance) for each, step in zip(start, direction, strict=True)]


def gradient(loss: Tensor, point: Point, create_graph: bool = False) -> Point:
    return torch.autograd.grad(loss, point, create_graph=create_graph, materialize_grads=True)


class MetaLearner(Learner):
    """SGD on the loss after a few plain inner steps. A client's model is w after those steps."""

    only_personalized = True

    def __init__(
        self,
        network: nn.Module,
        settings: Training,
        inner_lr: Positive = 0.2,
        inner_steps: Count = 1,
    ) -> None:
        super().__init__(network, settings)
        self.inner_lr, self.inner_steps = inner_lr, inner_steps
        self.names = [name for name, each in network.named_parameters() if each.requires_grad]

    @abstractmethod
    def episodes(self, feed: Feed) -> Iterator[tuple[Batch, ...]]:
        """The batches of each outer step. In an epoch, every image is in one query batch."""

    @abstractmethod
    def meta_gradient(self, episode: tuple[Batch, ...]) -> tuple[Tensor, Point]:
        """The query loss after the inner steps, and its gradient for the weights before them."""

    def batches(self, feed: Feed) -> Iterator[Any]:
        return map(feed.keyed, range(self.inner_steps)) if self.adapting else self.episodes(feed)

    def training_step(self, batch: Any) -> None:
        if self.adapting:
            self.inner_step_on_all(batch)
            return
        loss, slopes = self.meta_gradient(batch)
        for weight, slope in zip(self.weights, slopes, strict=True):
            weight.grad = torch.empty_like(weight).copy_(slope)  # fused SGD needs equal strides
        self.step(loss)

    def inner_step_on_all(self, feed: Feed) -> None:
        """One plain step on the mean loss of all the client's training images."""
        adapted: Point = [weight.detach() for weight in self.weights]
        images, size = len(feed.shard), feed.batch_size
        for index, batch in enumerate(feed.shuffled()):
            share = min(size, images - index * size) / images
            adapted = moved(adapted, self.slope_at(self.weights, batch), -self.inner_lr * share)
        with torch.no_grad():
            for weight, value in zip(self.weights, adapted, strict=True):
                weight.copy_(value)

    def loss_at(self, point: Point, batch: Batch, is_query: bool = False) -> Tensor:
        tensors = dict(zip(self.names, point, strict=True))
        if not is_query:  # only the query pass may move BN's running statistics
            tensors |= {name: buffer.clone() for name, buffer in self.network.named_buffers()}
        with self.precision():
            return self.loss(functional_call(self.network, tensors, batch.images), batch.labels)

    def slope_at(self, point: Point, batch: Batch, create_graph: bool = False) -> Point:
        return gradient(self.loss_at(point, batch), point, create_graph)


class PerFedAvg(MetaLearner):
    """∇F(w − a∇F(w; D₁); D₂), times (I − a∇²F(w; D₃)) by central differences if `hessian_free`."""

    def __init__(
        self,
        network: nn.Module,
        settings: Training,
        inner_lr: Positive = 0.1,
        hessian_free: bool = False,
        delta: Positive = 0.001,
    ) -> None:
        super().__init__(network, settings, inner_lr)
        self.hessian_free, self.delta = hessian_free, delta

    def episodes(self, feed: Feed) -> Iterator[tuple[Batch, ...]]:
        purposes = ("support", "curvature") if self.hessian_free else ("support",)
        return zip(feed.shuffled(), *(feed.keyed(each).cycled() for each in purposes), strict=False)

    def meta_gradient(self, episode: tuple[Batch, ...]) -> tuple[Tensor, Point]:
        query, support = episode[:2]
        adapted = moved(self.weights, self.slope_at(self.weights, support), -self.inner_lr)
        loss = self.loss_at(adapted, query, is_query=True)
        slope = gradient(loss, adapted)
        if self.hessian_free:
            slope = moved(slope, self.hessian_times(slope, episode[2]), -self.inner_lr)
        return loss, slope

    @without_tf32()  # its rounding is as large as the difference that is measured here
    def hessian_times(self, vector: Point, batch: Batch) -> Point:
        ahead = self.slope_at(moved(self.weights, vector, self.delta), batch)
        behind = self.slope_at(moved(self.weights, vector, -self.delta), batch)
        return [change / (2 * self.delta) for change in moved(ahead, behind, -1)]


class Maml(MetaLearner):
    """The exact gradient through the inner steps, second derivatives included."""

    def episodes(self, feed: Feed) -> Iterator[tuple[Batch, ...]]:
        halves = feed.halves(fixed=False)
        for query, support in (halves, halves[::-1]):
            yield from zip(query.shuffled(), support.cycled(), strict=False)

    def meta_gradient(self, episode: tuple[Batch, ...]) -> tuple[Tensor, Point]:
        query, support = episode
        point: Point = self.weights
        # Neither our fused kernels nor PyTorch's for attention have second derivatives.
        with portable(), sdpa_kernel(SDPBackend.MATH):
            for _ in range(self.inner_steps):
                slope = self.slope_at(point, support, create_graph=True)
                point = moved(point, slope, -self.inner_lr)
        loss = self.loss_at(point, query, is_query=True)
        return loss, gradient(loss, self.weights)
