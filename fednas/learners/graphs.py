"""A network's training passes, recorded once as CUDA graphs and then replayed.

A GPU takes less time to run our thousands of small kernels than Python takes to start them. Only
the network is recorded. The loss and the optimizers run as written, so any learner may change them.
"""

import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch._utils import _unflatten_dense_tensors
from torch.func import functional_call

from fednas.collector import collector_paused
from fednas.errors import is_out_of_memory
from fednas.models.levels import is_forced
from fednas.on_device import tf32_settings

# Recordings keep a pass's memory for good, and passes that are not recorded need as much again.
MEMORY_IN_PASSES = 3


class Replayed:
    """Called like the network, which must have `pass_key()`.

    That gives whatever decides a pass's kernels besides the shape of its images, or None if the
    pass cannot be recorded. A kind of pass runs as usual once, and is recorded the second time.
    """

    def __init__(self, network: nn.Module) -> None:
        self.network: Any = network
        self.names, self.weights = zip(*network.named_parameters(), strict=True)
        self._setting: object = None
        self._has_room = True
        self._claim: weakref.ref[_Claim] | None = None
        self._forget()

    def __call__(self, images: Tensor) -> Any:
        recording = self._recording_for(images)
        if recording is None:
            return self.network(images)
        claim = _Claim()
        self._claim = weakref.ref(claim)
        outputs = _Replay.apply(recording, claim, images, *recording.trained)
        return outputs if recording.gives_tuple else outputs[0]

    def _forget(self) -> None:
        self._recordings: dict[Hashable, _Recording | None] = {}
        self._gradients: dict[Hashable, Tensor] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def _recording_for(self, images: Tensor) -> "_Recording | None":
        trains = self.network.training and torch.is_grad_enabled() and not images.requires_grad
        # All recordings share their memory, which a pass holds until its backward pass has run.
        claim = self._claim and self._claim()
        if not (trains and self._has_room) or is_forced() or (claim and claim.open):
            return None
        # A recording also knows the weights by their addresses, which a move changes.
        kind = self.network.pass_key()
        if (setting := (kind, [each.data_ptr() for each in self.weights])) != self._setting:
            self._setting = setting
            self._forget()
        wanted = tuple([weight.requires_grad for weight in self.weights])
        if kind is None or not any(wanted):
            return None
        autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        key = images.shape, images.dtype, wanted, autocast, tf32_settings()
        if key not in self._recordings:
            self._recordings[key] = None
        elif self._recordings[key] is None:
            return self._record(key, images, wanted)
        return self._recordings[key]

    def _record(self, key: Hashable, images: Tensor, wanted: Sequence[bool]) -> "_Recording | None":
        device = images.device
        pairs = zip(self.names, self.weights, wanted, strict=True)
        trained = {name: weight for name, weight, wants in pairs if wants}
        try:
            if not self._gradients:
                usable = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
                if usable < MEMORY_IN_PASSES * torch.cuda.max_memory_allocated(device):
                    raise MemoryError
                torch.cuda.empty_cache()  # recordings cannot use what is cached
            if wanted not in self._gradients:
                size = sum(weight.numel() for weight in trained.values())
                self._gradients[wanted] = self.weights[0].new_empty(size)
            recording = _Recording(
                self.network, images, trained, self._gradients[wanted], self._pool
            )
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self._has_room = False
            self._forget()
            return None
        self._recordings[key] = recording
        return recording


class _Claim:
    """A pass's hold on the recordings' memory. It also ends if the pass's result is dropped."""

    open = True


class _Recording:
    """Recording runs no kernel, so it moves neither BN's statistics nor the random generator."""

    def __init__(
        self,
        network: nn.Module,
        images: Tensor,
        trained: dict[str, Tensor],
        flat: Tensor,
        pool: Any,
    ) -> None:
        self.images, self.trained = images.clone(), list(trained.values())
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        # New leaves: the weights' own belong to the default stream, which cannot be recorded.
        leaves = {name: weight.detach().requires_grad_() for name, weight in trained.items()}
        with _recorded(self.forward, pool, images.device):
            result = functional_call(network, leaves, self.images)
        self.gives_tuple = isinstance(result, tuple)
        outputs = result if self.gives_tuple else (result,)
        self.slopes = [torch.empty_like(output) for output in outputs]
        with _recorded(self.backward, pool, images.device), torch.autocast("cuda", enabled=False):
            found = torch.autograd.grad(
                outputs, list(leaves.values()), self.slopes, allow_unused=True
            )
            used = [index for index, gradient in enumerate(found) if gradient is not None]
            self.trained = [self.trained[index] for index in used]
            self.gradients = flat[: sum(weight.numel() for weight in self.trained)]
            torch.cat([found[index].flatten() for index in used], out=self.gradients)
        self.outputs = [output.detach() for output in outputs]


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _recorded(graph: torch.cuda.CUDAGraph, pool: Any, device: torch.device) -> Iterator[None]:
    """Not `torch.cuda.graph`, which empties the GPU's cache for every graph."""
    usual, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(usual)  # beginning resets the generator's state, which earlier replays read
    # Autocast's cached copies of the weights would be read long after the weights have changed.
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    # A collection might free another graph, which CUDA does not allow while it records.
    with collector_paused(), torch.cuda.stream(side):
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield
        finally:
            torch.set_autocast_cache_enabled(cached)
            graph.capture_end()
    usual.wait_stream(side)


class _Replay(torch.autograd.Function):
    """Hands out copies, since the next replay writes over what a recording holds."""

    @staticmethod
    def forward(
        ctx: Any, recording: _Recording, claim: _Claim, images: Tensor, *trained: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.recording, ctx.claim = recording, claim
        recording.images.copy_(images)
        recording.forward.replay()
        return tuple(output.clone() for output in recording.outputs)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() or not ctx.claim.open:
            raise RuntimeError(
                "A replayed pass gives first derivatives, once. For create_graph or "
                "retain_graph, run the forward pass under fednas.models.levels.portable()."
            )
        recording, ctx.claim.open = ctx.recording, False
        for recorded, slope in zip(recording.slopes, slopes, strict=True):
            recorded.copy_(slope)
        recording.backward.replay()
        gradients = _unflatten_dense_tensors(recording.gradients.clone(), recording.trained)
        return None, None, None, *gradients
