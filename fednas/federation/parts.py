"""One network's part of the global tensors: what its clients are sent, and what they may send."""

from collections.abc import Callable, Mapping
from functools import cached_property

import torch
from torch import Tensor

from fednas.federation.stage import Handover
from fednas.learners.norms import statistics
from fednas.learners.sharing import head
from fednas.models.size import count_macs, count_parameters
from fednas.site import messages
from fednas.site.blueprint import Blueprint
from fednas.site.messages import START, Arrays, Update
from fednas.spaces.budget import Cost
from fednas.tensors import Layout, Tensors, leading

Decompress = Callable[[Mapping[str, Tensor], Tensors], Mapping[str, Tensor]]


class Part:
    """Networks with different marks share no head and no BN statistics."""

    def __init__(self, blueprint: Blueprint, given: Handover, genotype: object, mark: str) -> None:
        self.blueprint, self._given, self._start = blueprint, given, given.start_of(genotype)
        self._mark = mark
        learner = blueprint.build(own_file=given.own_file)
        network, sharing = learner.network, learner.sharing
        self._apart = {*head(network), *statistics(network)} if mark else set()
        self.on_client, self.on_server = learner.travelling, self._marked(learner.travelling)
        trains = [name for name, each in network.named_parameters() if name in self.on_client.order]
        self.weights = self._marked(self.on_client.part(set(trains))).names
        # What a site builds by itself, and so is never sent unless it has changed.
        self._frozen = sharing.initial.only(sharing.frozen) if sharing else Tensors.of({})
        self.frozen = self._marked(self._frozen.layout)
        self._has_personal = learner.first_personal() is not None
        self._shapes = {name: each.shape for name, each in network.state_dict().items()}
        self._payloads: dict[bool, tuple[Tensors, bytes]] = {}

    def first_global(self) -> Tensors:
        learner = self.blueprint.build(own_file=self._given.own_file, start=self._start)
        first = learner.first_global()
        return Tensors(self._marked(first.layout), first.flat)

    def received(self, shared: Tensors) -> Tensors:
        return Tensors(self.on_client, shared.select(self.on_server).flat)

    def payload(self, shared: Tensors, is_new: bool) -> bytes:
        """A client that has kept nothing yet also gets the first values of what it will keep."""
        is_new = is_new and self._has_personal and bool(self._start)
        if is_new not in self._payloads or self._payloads[is_new][0] is not shared:
            start = (self._own_start if is_new else {}) | self._changed_frozen(shared)
            arrays = messages.as_arrays(self.received(shared), self.on_client)
            arrays |= {START + name: each.contiguous().numpy() for name, each in start.items()}
            self._payloads[is_new] = shared, messages.packed(arrays)
        return self._payloads[is_new][1]

    def forget_payloads(self) -> None:
        self._payloads.clear()

    @property
    def most(self) -> int:
        """Bytes in an answer. A compressed form may well have an index beside each value."""
        return 4 * self.on_client.nbytes + 256 * len(self.on_client.names)

    def sent(
        self, update: Update, arrays: Arrays, shared: Tensors, decompress: Decompress
    ) -> Tensors:
        """A client's tensors, under the server's names. Raises ValueError if they are no good."""
        if update.loss is None:
            raise ValueError("its update is not finite")
        whole = messages.as_tensors(arrays, self.on_client)
        form = {name: torch.from_numpy(arrays[name]) for name in arrays} if whole is None else whole
        try:
            found = decompress(form, self.received(shared))
            tensors = found if isinstance(found, Tensors) else Tensors.of(found)
        except Exception as error:  # of the user's hook, on whatever a site has sent
            raise ValueError(f"decompress failed with {error!r}") from error
        if tensors.layout != self.on_client:  # a learner may send only some of its tensors
            known = self.on_client.part(tensors)
            if (known.names, known.shapes) != (tensors.layout.names, tensors.layout.shapes):
                raise ValueError("its tensors have the wrong names or shapes")
            tensors = Tensors(known, tensors.flat.to(known.flat_dtype))
        if not tensors.is_finite():
            raise ValueError("its update is not finite")
        return Tensors(self._marked(tensors.layout), tensors.flat) if self._mark else tensors

    @cached_property
    def cost(self) -> Cost:
        network = self.blueprint.model_copy(update={"weights": None}).build().network
        macs = count_macs(network, self.blueprint.spec)
        return Cost.model_construct(parameters=count_parameters(network), macs=macs)

    @cached_property
    def _own_start(self) -> dict[str, Tensor]:
        names = self._start.keys() & self._shapes.keys()
        return {name: leading(self._start[name], self._shapes[name]) for name in names}

    def _changed_frozen(self, shared: Tensors) -> dict[str, Tensor]:
        if not self._frozen:
            return {}
        held = Tensors(self._frozen.layout, shared.select(self.frozen).flat)
        return {name: held[name] for name in held if not held[name].equal(self._frozen[name])}

    def _marked(self, layout: Layout) -> Layout:
        return layout.marked(self._apart, self._mark) if self._mark else layout
