"""From settings to phases. This is the one place that knows what each mode consists of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from fednas.data.splits import Federation
from fednas.errors import FedNASError
from fednas.federation.phase import Phase
from fednas.federation.server import Server
from fednas.federation.state import State
from fednas.federation.tasks import Blueprint
from fednas.learners.search import SearchLearner, SearchRules
from fednas.learners.supervised import Learner
from fednas.models import genotype_text
from fednas.models.architecture import SearchNetwork
from fednas.models.derived import DerivedNetwork
from fednas.models.genotype import Genotype, derive
from fednas.models.space import CELL_KINDS, EDGES
from fednas.models.spec import NetworkSpec
from fednas.seeding import stream
from fednas.settings import Settings, locate


@dataclass(frozen=True)
class Stage:
    """A phase, with the genotypes that it trains: none, one for all, or one for each client."""

    phase: Phase
    genotypes: Sequence[Genotype] = ()
    searched_rounds: int = 0

    @property
    def checkpoint_name(self) -> str:
        """A longer search leads to another retraining, which leaves the earlier one in place."""
        after = f"-after-{self.searched_rounds}" if self.searched_rounds else ""
        return self.phase.name + after


class Plan:
    def __init__(self, settings: Settings, federation: Federation) -> None:
        self.settings, self.federation = settings, federation
        channels, height, width = federation.images.pixels.open().shape[1:]
        self.spec = NetworkSpec(channels, (height, width), len(federation.images.classes))
        clients = len(federation.clients)
        self.clients_per_round = settings.clients_per_round or clients
        if self.clients_per_round > clients:
            raise FedNASError(
                f"clients_per_round={self.clients_per_round}, but there are {clients} clients. "
                f"Use clients_per_round={clients} or fewer."
            )
        self.given = self._given_genotypes()

    @property
    def searches(self) -> bool:
        return self.settings.model.name == "supernet" and not self.given

    @property
    def retrains(self) -> bool:
        return self.settings.mode.name != "personalized" and (self.searches or bool(self.given))

    def first_stage(self) -> Stage:
        if self.searches:
            return self._search()
        return self.retraining(self.given) if self.retrains else self._fixed_network()

    def next_stage(self, stage: Stage, state: State) -> Stage | None:
        """What follows a stage that has ended in that state."""
        if stage.phase.name == "search" and self.retrains and not state.diverged:
            return self.retraining([searched_genotype(stage.phase, state)])
        return None

    def retraining(self, genotypes: Sequence[Genotype]) -> Stage:
        settings = self.settings
        options = settings.retrain.model_dump(exclude={"rounds", "local_epochs", "lr"})
        searcher = issubclass(settings.baseline.learner_class, SearchLearner)
        learner = Learner if searcher else settings.baseline.learner()
        network = partial(DerivedNetwork, self.spec, genotype=genotypes[0], **options)
        blueprint = Blueprint(network, learner, settings.training(retraining=True), settings.seed)
        searched_rounds = settings.rounds if self.searches else 0
        return Stage(self._phase("retrain", [blueprint]), genotypes, searched_rounds)

    def random_genotype(self) -> Genotype:
        candidates = self.settings.search.candidates
        shape = len(CELL_KINDS), len(EDGES), len(candidates)
        return derive(stream(self.settings.seed, "genotype").random(shape), candidates)

    def _search(self) -> Stage:
        settings, search, model = self.settings, self.settings.search, self.settings.model
        rules = SearchRules(settings.alpha_lr, search.alpha_weight_decay, search.train_weight)
        relaxation = locate(search.target)
        network = partial(
            SearchNetwork, self.spec, model.channels, model.cells, search.candidates, relaxation
        )
        learner = partial(settings.baseline.learner(), search=rules)
        tested = settings.mode.personalized
        return Stage(self._phase("search", [self._blueprint(network, learner)], tested))

    def _fixed_network(self) -> Stage:
        model = self.settings.model
        network = partial(locate(model.target), self.spec)
        if self.given:
            network = partial(network, model.channels, model.cells, self.given[0])
        blueprint = self._blueprint(network, self.settings.baseline.learner())
        return Stage(self._phase("train", [blueprint]), self.given)

    def _blueprint(
        self, network: Callable[[], nn.Module], learner: Callable[..., Any]
    ) -> Blueprint:
        return Blueprint(network, learner, self.settings.training(), self.settings.seed)

    def _phase(self, name: str, blueprints: list[Blueprint], tested: bool = True) -> Phase:
        settings = self.settings
        return Phase(
            name,
            self.federation,
            settings.dataset.augment,
            blueprints * (len(self.federation.clients) // len(blueprints)),
            Server(settings.seed, self.clients_per_round),
            personalized=settings.mode.personalized,
            eval_every=settings.eval_every,
            select=settings.select if tested else "last",
            tested=tested,
        )

    def _given_genotypes(self) -> list[Genotype]:
        if self.settings.baseline.name == "random":
            return [self.random_genotype()]
        return [genotype_text.load(self.settings.genotype)] if self.settings.genotype else []


def searched_genotype(phase: Phase, state: State) -> Genotype:
    """The genotype of the global α: the last round's, or the selected one's if that is tested."""
    assert isinstance(phase.learner, SearchLearner)
    phase.learner.load((state.selected.snapshot if state.selected else state.latest).shared)
    return phase.learner.genotype()
