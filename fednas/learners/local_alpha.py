"""A search in which α never leaves its client."""

from functools import cached_property

from fednas.learners.search import SearchLearner, SearchRules
from fednas.learners.supervised import Outcome, Visit
from fednas.learners.training import Training
from fednas.models.architecture import SearchNetwork, is_architecture
from fednas.tensors import Port, Tensors


class LocalAlphaSearch(SearchLearner):
    """Only w is shared. Each client keeps its own α from round to round."""

    def __init__(self, network: SearchNetwork, settings: Training, search: SearchRules) -> None:
        super().__init__(network, settings, search)
        tensors = network.state_dict()
        self.initial_alpha = Tensors.of({n: tensors[n] for n in filter(is_architecture, tensors)})

    @cached_property
    def port(self) -> Port:
        return self._port(architecture=False)

    @cached_property
    def alpha_port(self) -> Port:
        return self._port(architecture=True)

    def receive(self, visit: Visit) -> None:
        super().receive(visit)
        self.alpha_port.load(self.initial_alpha if visit.personal is None else visit.personal)

    def train_round(self, visit: Visit) -> Outcome:
        return super().train_round(visit)._replace(personal=self.alpha_port.dump())

    def global_genotype(self, shared: Tensors) -> None:
        return None

    def describe_shared(self, shared: Tensors) -> dict[str, float]:
        return {}

    def _port(self, architecture: bool) -> Port:
        tensors = self.network.state_dict().items()
        return Port({name: each for name, each in tensors if is_architecture(name) == architecture})
