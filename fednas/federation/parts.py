"""One network's part of the global tensors: what its clients are sent, and what they may send."""

from functools import cached_property

import numpy as np
import torch

from fednas.federation.stage import StageResult
from fednas.learners import hooks
from fednas.learners.norms import statistics
from fednas.learners.sharing import head
from fednas.learners.supervised import Learner
from fednas.models.architecture import is_architecture
from fednas.models.size import count_macs, count_parameters
from fednas.site import messages
from fednas.site.blueprint import Blueprint
from fednas.site.messages import START, Arrays
from fednas.spaces.budget import Cost
from fednas.tensors import Layout, Tensors, leading


class Part:
    """Networks with different marks share no head and no BN statistics.

    Args:
        apart: Whether they share nothing at all, as their tensors' names match only by chance.
    """

    def __init__(
        self, blueprint: Blueprint, previous: StageResult, genotype: object, mark: str, apart: bool
    ) -> None:
        self.blueprint, self._own_file, self._mark = blueprint, previous.own_file, mark
        learner = blueprint.build(own_file=previous.own_file)
        network, sharing, start = learner.network, learner.sharing, previous.start_of(genotype)
        self._apart = set(sharing.initial) if apart else {*head(network), *statistics(network)}
        self.on_client, self.on_server = sharing.travelling, self._marked(sharing.travelling)
        weights = {name for name, _ in network.named_parameters() if not is_architecture(name)}
        self.weights = self._marked(self.on_client.part(weights)).names  # w
        # What a site builds by itself, and so is never sent unless it has changed.
        self._frozen = sharing.initial.only(sharing.frozen)
        self.frozen = self._marked(self._frozen.layout)
        own = network.state_dict()
        self.network_tensors = set(own)  # a learner may send others too
        self._start = {name: leading(start[name], own[name].shape) for name in start if name in own}
        # Whether a client that has kept nothing yet must be told the first weights.
        self.needs_start = bool(self._start) and learner.first_personal() is not None

    def first_global(self) -> Tensors:
        learner = self.blueprint.build(own_file=self._own_file, start=self._start)
        return self.on_the_server(learner.sharing.first_global())

    def on_the_server(self, tensors: Tensors) -> Tensors:
        """Under the names that they have there."""
        return Tensors(self._marked(tensors.layout), tensors.flat)

    def received(self, shared: Tensors) -> Tensors:
        return Tensors(self.on_client, shared.select(self.on_server).flat)

    def arrays(self, shared: Tensors, with_start: bool) -> dict[str, np.ndarray]:
        """Give what its clients are sent: the tensors that travel, and any they cannot build."""
        held = Tensors(self._frozen.layout, shared.select(self.frozen).flat)
        start = {name: held[name] for name in held if not held[name].equal(self._frozen[name])}
        if with_start:
            start = self._start | start
        arrays = messages.as_arrays(self.received(shared), self.on_client)
        return arrays | {START + name: start[name].numpy() for name in start}

    @property
    def max_bytes(self) -> int:
        """Of an answer. A compressed form may well have an index beside each value."""
        return 4 * self.on_client.nbytes + 256 * len(self.on_client.names)

    def trained(self, arrays: Arrays, shared: Tensors, learner: Learner) -> Tensors:
        """Read a client's tensors that came in the clear. Raises ValueError if they are no good."""
        whole = messages.as_tensors(arrays, self.on_client)
        form = {name: torch.from_numpy(arrays[name]) for name in arrays} if whole is None else whole
        try:
            decompressed = learner.decompress(form, self.received(shared))
            tensors = hooks.tensors(learner.decompress, decompressed, self.on_client)
        except Exception as error:  # of the user's hook, on whatever a site has sent
            raise ValueError("its tensors have the wrong names, shapes or form") from error
        if not tensors.is_finite():
            raise ValueError("its update is not finite")
        return tensors

    @cached_property
    def cost(self) -> Cost:
        merged = self.blueprint.tuned("full")  # as it is exported
        network = merged.model_copy(update={"weights": None}).build().network
        macs = count_macs(network, self.blueprint.spec)
        return Cost.model_construct(parameters=count_parameters(network), macs=macs)

    def _marked(self, layout: Layout) -> Layout:
        return layout.marked(self._apart, self._mark) if self._mark else layout
