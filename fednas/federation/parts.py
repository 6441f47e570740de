"""Which of the global tensors belong to one network: what its clients are sent, and may send back.

Clients may train different networks. The server holds the union of their tensors, and a narrower
network takes the leading channels of a wider one's tensor. A tensor that must not be shared with
other networks has the network's "mark", a suffix, after its name on the server.
"""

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
    """One network's part of the global tensors.

    Attributes:
        blueprint: The description from which the network and its learner are built.
        on_client: The names and shapes of the tensors that are exchanged, as clients call them.
        on_server: The same tensors, under their names on the server.
        weight_names: The server's names of those that are weights, and not α or statistics.
        frozen: The tensors that are never trained, under their names on the server.
        network_tensors: The names in the network's state_dict. A learner may send others too.
        needs_start: Whether a client that has no personal tensors yet must be sent the weights
            that this stage inherits.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        previous: StageResult,
        genotype: object,
        mark: str,
        shares_nothing: bool,
    ) -> None:
        """Build the network once, to learn which tensors it has.

        Args:
            blueprint: The description from which the network and its learner are built.
            previous: The earlier stages' result, which holds any weights to start from.
            genotype: The network's architecture, by which its inherited head is looked up.
            mark: The suffix for its head and BatchNorm statistics, or "" to share those too.
            shares_nothing: Whether all of its tensors get the mark, because other networks'
                names match them only by chance.
        """
        self.blueprint = blueprint
        self._weights_file = previous.own_file
        learner = blueprint.build(own_file=previous.own_file)
        network, sharing = learner.network, learner.sharing

        self._mark = mark
        if shares_nothing:
            self._marked_names = set(sharing.initial)
        else:
            self._marked_names = {*head(network), *statistics(network)}
        self.on_client = sharing.sent_layout
        self.on_server = self._server_layout(sharing.sent_layout)
        weights = {name for name, _ in network.named_parameters() if not is_architecture(name)}
        self.weight_names = self._server_layout(self.on_client.part(weights)).names
        # A site builds these by itself, so they are only sent where the server's values differ.
        self._built_frozen = sharing.initial.only(sharing.frozen)
        self.frozen = self._server_layout(self._built_frozen.layout)

        state_dict = network.state_dict()
        self.network_tensors = set(state_dict)
        self._inherited = {
            name: leading(tensor, state_dict[name].shape)
            for name, tensor in previous.inherited_weights(genotype).items()
            if name in state_dict
        }
        self.needs_start = bool(self._inherited) and learner.first_personal() is not None

    def first_global(self) -> Tensors:
        """Build this network's global tensors for round 0, under their names on the server."""
        learner = self.blueprint.build(own_file=self._weights_file, start=self._inherited)
        return self.with_server_names(learner.sharing.first_global())

    def with_server_names(self, tensors: Tensors) -> Tensors:
        """Rename a client's tensors to the names that they have on the server."""
        return Tensors(self._server_layout(tensors.layout), tensors.flat)

    def received(self, shared: Tensors) -> Tensors:
        """Select from all global tensors (`shared`) those that a client gets, under its names."""
        return Tensors(self.on_client, shared.select(self.on_server).flat)

    def arrays(self, shared: Tensors, with_start: bool) -> dict[str, np.ndarray]:
        """Return the arrays that a client of this network is sent with a task.

        They are the exchanged tensors, and any frozen ones that the client cannot build itself.

        Args:
            shared: All global tensors.
            with_start: Whether to add the weights that this stage inherits from earlier ones.
        """
        frozen = Tensors(self._built_frozen.layout, shared.select(self.frozen).flat)
        start = {
            name: tensor
            for name, tensor in frozen.items()
            if not tensor.equal(self._built_frozen[name])
        }
        if with_start:
            start = self._inherited | start
        arrays = messages.as_arrays(self.received(shared), self.on_client)
        return arrays | {START + name: start[name].numpy() for name in start}

    @property
    def max_bytes(self) -> int:
        """The size limit of a client's update. A compressed one may have an index by each value."""
        return 4 * self.on_client.nbytes + 256 * len(self.on_client.names)

    def read_trained(self, arrays: Arrays, shared: Tensors, learner: Learner) -> Tensors:
        """Decode the trained tensors in a client's unmasked update.

        Args:
            arrays: The payload of the client's answer, which may be compressed.
            shared: All global tensors, as the round began.
            learner: The server's instance of the training method, which decompresses.

        Raises:
            ValueError: If the tensors do not fit this network, or are not finite.
        """
        as_sent: Tensors | dict[str, torch.Tensor] | None
        as_sent = messages.as_tensors(arrays, self.on_client)
        if as_sent is None:  # they came by name, and not as one vector
            as_sent = {name: torch.from_numpy(arrays[name]) for name in arrays}
        try:
            decompressed = learner.decompress(as_sent, self.received(shared))
            tensors = hooks.as_tensors(learner.decompress, decompressed, self.on_client)
        except Exception as error:  # a user's hook may raise anything on what a site has sent
            raise ValueError("its tensors have the wrong names, shapes or form") from error
        if not tensors.is_finite():
            raise ValueError("its update is not finite")
        return tensors

    @cached_property
    def cost(self) -> Cost:
        """The network's parameters, and its multiply-accumulates for one image."""
        without_adapters = self.blueprint.with_tuning("full")  # as it is exported
        network = without_adapters.model_copy(update={"weights": None}).build().network
        macs = count_macs(network, self.blueprint.spec)
        return Cost.model_construct(parameters=count_parameters(network), macs=macs)

    def _server_layout(self, layout: Layout) -> Layout:
        """Return a client's `layout` with this network's mark on the names that are not shared."""
        return layout.marked(self._marked_names, self._mark) if self._mark else layout
