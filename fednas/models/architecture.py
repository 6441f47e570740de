"""The architecture parameters α, and the three ways in which they mix a supernet's candidates."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn

from fednas.models.space import CELL_KINDS, EDGES, NODES, OPERATIONS, rows_into
from fednas.models.spec import NetworkSpec
from fednas.models.supernet import Mixing, Supernet
from fednas.on_device import sent

INITIAL_SCALE = 1e-3


def is_architecture(name: str) -> bool:
    """Whether that tensor of a `SearchNetwork` is α or β, and not part of w."""
    return name.startswith("architecture.")


class Dense(nn.Module):
    """DARTS: every edge is the softmax-weighted sum of all its candidates."""

    channel_groups = 1

    def __init__(self, candidates: Sequence[str] = OPERATIONS) -> None:
        super().__init__()
        self.candidates = tuple(candidates)
        shape = len(CELL_KINDS), len(EDGES), len(candidates)
        self.alpha = nn.Parameter(INITIAL_SCALE * torch.randn(shape))

    def begin_step(self, progress: float) -> None:
        """Called before each search step, with how far the search has come, from 0 to 1."""

    def forward(self) -> dict[str, Mixing]:
        return dict(zip(CELL_KINDS, map(Mixing, self.alpha.softmax(-1)), strict=True))

    def strengths(self) -> Tensor:
        """What a genotype ranks by: cell kinds × edges × candidates."""
        return self.alpha.softmax(-1)

    def entropy(self) -> Tensor:
        """The mean entropy of an edge's weights, in nats."""
        return torch.special.entr(self.alpha.softmax(-1)).sum(-1).mean()


class Partial(Dense):
    """PC-DARTS: a quarter of the channels meet the candidates, and β weighs each node's edges."""

    channel_groups = 4

    def __init__(self, candidates: Sequence[str] = OPERATIONS) -> None:
        super().__init__(candidates)
        self.beta = nn.Parameter(INITIAL_SCALE * torch.randn(len(CELL_KINDS), len(EDGES)))

    def edge_weights(self) -> Tensor:
        return torch.cat([self.beta[:, rows_into(node)].softmax(-1) for node in NODES], dim=1)

    def forward(self) -> dict[str, Mixing]:
        mixings = map(Mixing, self.alpha.softmax(-1), self.edge_weights())
        return dict(zip(CELL_KINDS, mixings, strict=True))

    def strengths(self) -> Tensor:
        return super().strengths() * self.edge_weights()[..., None]


class Sampled(Dense):
    """GDAS: one candidate per edge and step, drawn by a straight-through Gumbel softmax."""

    first_temperature, last_temperature = 10.0, 0.1

    def __init__(self, candidates: Sequence[str] = OPERATIONS) -> None:
        super().__init__(candidates)
        self.temperature = self.first_temperature
        self.noise = torch.zeros(self.alpha.shape)

    def begin_step(self, progress: float) -> None:
        first, last = self.first_temperature, self.last_temperature
        self.temperature = first + (last - first) * progress
        self.noise = -torch.empty(self.alpha.shape).exponential_().clamp_min(1e-20).log()

    def forward(self) -> dict[str, Mixing]:
        # Scoring takes each edge's likeliest candidate, so that it has one answer.
        logits: Tensor = self.alpha
        if self.training:
            logits = logits + sent(self.noise, logits.device).to(logits.dtype)
        soft = (logits / self.temperature).softmax(-1)
        picks = logits.argmax(-1)
        hard = nn.functional.one_hot(picks, len(self.candidates)) + (soft - soft.detach())
        if torch.compiler.is_compiling() and not self.training:
            # An exported graph cannot branch on α. The zero weights give the same answer.
            return dict(zip(CELL_KINDS, map(Mixing, hard), strict=True))
        chosen = picks.tolist()  # the one wait for a GPU in a pass
        return {
            kind: Mixing(hard[index], picks=chosen[index]) for index, kind in enumerate(CELL_KINDS)
        }


class SearchNetwork(nn.Module):
    """A supernet's weights w together with an architecture α."""

    def __init__(
        self,
        spec: NetworkSpec,
        channels: int,
        cells: int,
        candidates: Sequence[str] = OPERATIONS,
        relaxation: type[Dense] = Dense,
    ) -> None:
        super().__init__()
        self.architecture = relaxation(candidates)
        self.supernet = Supernet(spec, channels, cells, candidates, relaxation.channel_groups)

    def forward(self, images: Tensor) -> Tensor:
        return self.supernet(images, self.architecture())

    @contextmanager
    def weights_frozen(self) -> Iterator[None]:
        """For passes that need α's gradient alone: nothing is saved for w's."""
        for weight in self._weights:
            weight.requires_grad = False
        try:
            yield
        finally:
            for weight in self._weights:
                weight.requires_grad = True

    @cached_property
    def _weights(self) -> list[nn.Parameter]:
        """Walking thousands of modules for each step would cost as much as a small pass."""
        return [weight for weight in self.supernet.parameters() if weight.requires_grad]
