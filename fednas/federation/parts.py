"""One network's part of the global tensors: what its clients are sent, and what they may send."""

from functools import cached_property

import torch

from fednas.federation.stage import StageResult
from fednas.learners import hooks
from fednas.learners.norms import statistics
from fednas.learners.sharing import head
from fednas.learners.supervised import Learner
from fednas.models.architecture import is_architecture
from fednas.models.backbone import Backbone
from fednas.models.size import count_macs, count_parameters
from fednas.site import messages
from fednas.site.blueprint import Blueprint
from fednas.site.messages import START, Arrays, Update
from fednas.spaces.budget import Cost
from fednas.tensors import Layout, Tensors, leading


class Part:
    """Networks with different marks share no head and no BN statistics."""

    def __init__(
        self, blueprint: Blueprint, given: StageResult, genotype: object, mark: str
    ) -> None:
        self.blueprint, self._own_file, self._mark = blueprint, given.own_file, mark
        learner = blueprint.build(own_file=given.own_file)
        network, sharing, start = learner.network, learner.sharing, given.start_of(genotype)
        self._apart = {*head(network), *statistics(network)} if mark else set()
        if isinstance(network, Backbone):  # whose names say nothing of another architecture's
            self._apart = set(network.state_dict())
        self.on_client, self.on_server = sharing.travelling, self._marked(sharing.travelling)
        weights = {name for name, _ in network.named_parameters() if not is_architecture(name)}
        self.weights = self._marked(self.on_client.part(weights)).names  # w
        # What a site builds by itself, and so is never sent unless it has changed.
        self._frozen = sharing.initial.only(sharing.frozen)
        self.frozen = self._marked(self._frozen.layout)
        own = network.state_dict()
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

    def payload(self, shared: Tensors, with_start: bool) -> bytes:
        held = Tensors(self._frozen.layout, shared.select(self.frozen).flat)
        changed = {name: held[name] for name in held if not held[name].equal(self._frozen[name])}
        start = (self._start if with_start else {}) | changed
        arrays = messages.as_arrays(self.received(shared), self.on_client)
        return messages.packed(arrays | {START + name: start[name].numpy() for name in start})

    @property
    def most(self) -> int:
        """Bytes in an answer. A compressed form may well have an index beside each value."""
        return 4 * self.on_client.nbytes + 256 * len(self.on_client.names)

    def sent(self, update: Update, arrays: Arrays, shared: Tensors, learner: Learner) -> Tensors:
        """A client's tensors, under the server's names. Raises ValueError if they are no good."""
        if update.loss is None:
            raise ValueError("its update is not finite")
        whole = messages.as_tensors(arrays, self.on_client)
        form = {name: torch.from_numpy(arrays[name]) for name in arrays} if whole is None else whole
        try:
            found = learner.decompress(form, self.received(shared))
            tensors = hooks.tensors(learner.decompress, found, self.on_client)
        except Exception as error:  # of the user's hook, on whatever a site has sent
            raise ValueError("its tensors have the wrong names, shapes or form") from error
        if not tensors.is_finite():
            raise ValueError("its update is not finite")
        return self.on_the_server(tensors)

    @cached_property
    def cost(self) -> Cost:
        merged = self.blueprint.tuned("full")  # as it is exported
        network = merged.model_copy(update={"weights": None}).build().network
        macs = count_macs(network, self.blueprint.spec)
        return Cost.model_construct(parameters=count_parameters(network), macs=macs)

    def _marked(self, layout: Layout) -> Layout:
        return layout.marked(self._apart, self._mark) if self._mark else layout
