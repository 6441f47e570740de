"""The architecture parameters α, and the three ways in which they mix a supernet's candidates.

A supernet is a stack of DARTS cells, of two kinds: normal and reduce. A cell is a small graph whose
every edge holds all candidate operations. α has a logit for each cell kind, edge and candidate. A
relaxation (`Dense`, `Partial` or `Sampled`) turns α into the candidates' mixing weights. w is the
supernet's ordinary weights, and a genotype is the discrete architecture that α leads to.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn

from fednas.models.space import CELL_KINDS, EDGES, NODES, OPERATIONS, rows_into
from fednas.models.spec import NetworkSpec
from fednas.models.supernet import Mixing, Supernet
from fednas.on_device import to_device

INITIAL_SCALE = 1e-3  # the standard deviation of α and β at the start


def is_architecture(name: str) -> bool:
    """Tell whether the `SearchNetwork` tensor of that name is α or β, and so not part of w."""
    return name.startswith("architecture.")


class Dense(nn.Module):
    """DARTS's relaxation, where an edge is the softmax-weighted sum of all its candidates."""

    channel_groups = 1  # one in this many of an edge's channels goes through the candidates

    def __init__(self, candidates: Sequence[str] = OPERATIONS) -> None:
        """Start α near zero, for the candidate operations of those names."""
        super().__init__()
        self.candidates = tuple(candidates)
        shape = len(CELL_KINDS), len(EDGES), len(candidates)
        self.alpha = nn.Parameter(INITIAL_SCALE * torch.randn(shape))

    def begin_step(self, progress: float) -> None:
        """Prepare for a search step, at `progress` from 0 to 1 through the search. A no-op here."""

    def forward(self) -> dict[str, Mixing]:
        """Return the mixing weights for each cell kind: α's softmax over the candidates."""
        return dict(zip(CELL_KINDS, map(Mixing, self.alpha.softmax(-1)), strict=True))

    def strengths(self) -> Tensor:
        """Return the scores from which a genotype is derived: cell kinds × edges × candidates."""
        return self.alpha.softmax(-1)

    def entropy(self) -> Tensor:
        """Return the mean entropy of an edge's mixing weights, in nats."""
        return torch.special.entr(self.alpha.softmax(-1)).sum(-1).mean()


class Partial(Dense):
    """PC-DARTS's relaxation, where a quarter of the channels go through the candidates.

    A second parameter, β, weighs the edges that end in the same node against each other.
    """

    channel_groups = 4

    def __init__(self, candidates: Sequence[str] = OPERATIONS) -> None:
        """Start α and β near zero, for the candidate operations of those names."""
        super().__init__(candidates)
        self.beta = nn.Parameter(INITIAL_SCALE * torch.randn(len(CELL_KINDS), len(EDGES)))

    def edge_weights(self) -> Tensor:
        """Return β's softmax over each node's incoming edges: cell kinds × edges."""
        return torch.cat([self.beta[:, rows_into(node)].softmax(-1) for node in NODES], dim=1)

    def forward(self) -> dict[str, Mixing]:
        """Return the candidates' and the edges' mixing weights for each cell kind."""
        mixings = map(Mixing, self.alpha.softmax(-1), self.edge_weights())
        return dict(zip(CELL_KINDS, mixings, strict=True))

    def strengths(self) -> Tensor:
        """Return each candidate's weight times its edge's: cell kinds × edges × candidates."""
        return super().strengths() * self.edge_weights()[..., None]


class Sampled(Dense):
    """GDAS's relaxation, which computes only one candidate per edge in each step.

    That candidate is drawn by a straight-through Gumbel softmax.
    """

    first_temperature = 10.0
    last_temperature = 0.1

    def __init__(self, candidates: Sequence[str] = OPERATIONS) -> None:
        """Start at the first temperature without noise, for the candidates of those names."""
        super().__init__(candidates)
        self.temperature = self.first_temperature
        self.noise = torch.zeros(self.alpha.shape)

    def begin_step(self, progress: float) -> None:
        """Draw new Gumbel noise, and set the temperature for `progress`, from 0 to 1."""
        first, last = self.first_temperature, self.last_temperature
        self.temperature = first + (last - first) * progress
        self.noise = -torch.empty(self.alpha.shape).exponential_().clamp_min(1e-20).log()

    def forward(self) -> dict[str, Mixing]:
        """Pick one candidate per edge, and return one-hot mixing weights for each cell kind.

        Training picks with the step's noise. Evaluation picks the likeliest, so it is repeatable.
        """
        logits: Tensor = self.alpha
        if self.training:
            logits = logits + to_device(self.noise, logits.device).to(logits.dtype)
        soft = (logits / self.temperature).softmax(-1)
        picks = logits.argmax(-1)
        # One-hot in value, with the gradient of the softmax.
        hard = nn.functional.one_hot(picks, len(self.candidates)) + (soft - soft.detach())
        if torch.compiler.is_compiling() and not self.training:
            # An exported graph cannot branch on α. The zero weights give the same answer.
            return dict(zip(CELL_KINDS, map(Mixing, hard), strict=True))
        chosen = picks.tolist()  # the one wait for a GPU in a pass
        return {
            kind: Mixing(hard[index], picks=chosen[index]) for index, kind in enumerate(CELL_KINDS)
        }


class SearchNetwork(nn.Module):
    """The network that a search trains: a supernet's weights w together with α."""

    def __init__(
        self,
        spec: NetworkSpec,
        channels: int,
        cells: int,
        candidates: Sequence[str] = OPERATIONS,
        relaxation: type[Dense] = Dense,
    ) -> None:
        """Build the supernet and its α.

        Args:
            spec: The images' shape, the number of classes and the kind of norm.
            channels: The width of the first cells. It doubles at each reduce cell.
            cells: The number of cells.
            candidates: The names of the operations on each edge.
            relaxation: The class that holds α and turns it into mixing weights.
        """
        super().__init__()
        self.architecture = relaxation(candidates)
        self.supernet = Supernet(spec, channels, cells, candidates, relaxation.channel_groups)

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits for a batch of images, with the candidates mixed by the current α."""
        return self.supernet(images, self.architecture())

    @contextmanager
    def weights_frozen(self) -> Iterator[None]:
        """Turn off w's gradients inside the block, for passes that need only α's.

        Autograd then saves nothing for w.
        """
        for weight in self._weights:
            weight.requires_grad = False
        try:
            yield
        finally:
            for weight in self._weights:
                weight.requires_grad = True

    @cached_property
    def _weights(self) -> list[nn.Parameter]:
        """The supernet's trainable parameters, w.

        They are cached, as walking thousands of modules costs as much as a small forward pass.
        """
        return [weight for weight in self.supernet.parameters() if weight.requires_grad]
