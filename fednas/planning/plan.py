"""From settings to phases. This is the one place that knows what each mode consists of."""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from fednas.config.settings import Settings
from fednas.data.splits import Federation
from fednas.errors import FedNASError
from fednas.federation.accounting import noise_for
from fednas.federation.ending import EarlyEnd
from fednas.federation.phase import Phase
from fednas.federation.privacy import PrivateServer
from fednas.federation.server import Server
from fednas.federation.state import State
from fednas.federation.tasks import Blueprint
from fednas.learners.local_alpha import LocalAlphaSearch
from fednas.learners.search import SearchLearner, SearchRules
from fednas.learners.sharing import matched
from fednas.learners.supervised import Learner
from fednas.learners.training import Training
from fednas.models.derived import DerivedNetwork
from fednas.models.spec import NetworkSpec, Norm
from fednas.options import locate
from fednas.planning.budgets import budgets_of, refuse_budgets_without_training
from fednas.planning.clients import unseen_clients
from fednas.planning.given_genotypes import given_genotypes, limits_of, space_of
from fednas.planning.pretrained import Pretrained
from fednas.planning.retrainer import first_step_fault, own_retrainer, plain_retrainer
from fednas.seeding import stream
from fednas.spaces import genotype_text, picking
from fednas.spaces.genotype import Genotype
from fednas.store.identity import BY_CONTENT, EXTENDABLE, checksum, computed_settings

DERIVED_OPTIONS = {"channels", "cells", "drop_path", "ramp_drop_path", "auxiliary"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    """A phase, with the genotype that each client trains, if its network has one."""

    phase: Phase
    checkpoint_name: str
    genotypes: Sequence[Any] = ()

    @property
    def networks(self) -> str:
        """A checksum that its checkpoints carry, so that no other networks continue from them."""
        return checksum("\n".join(map(str, self.genotypes))) if self.genotypes else ""


class Plan:
    def __init__(self, settings: Settings, federation: Federation) -> None:
        self.settings, self.federation = settings, federation
        channels, height, width = federation.images.pixels.open().shape[1:]
        self.pretrained = Pretrained(settings) if settings.pretrained else None
        self.dataset = settings.dataset  # with the normalisation that the network expects
        if self.pretrained:
            augment = self.pretrained.augmentation(channels)
            self.dataset = self.dataset.model_copy(update={"augment": augment})
        self.dataset.augment.require_channels(channels)
        # BN's running statistics are an average of clients' images, which privacy must not send.
        measures_images = not (settings.pretrained or settings.freeze_backbone)
        norm: Norm = "group" if settings.privacy.private and measures_images else "batch"
        imagenet = bool(settings.pretrained) and settings.has_known_weights
        classes = len(federation.images.classes)
        self.spec = NetworkSpec(channels, (height, width), classes, norm, imagenet)
        self.unseen = unseen_clients(settings, federation)
        clients = len(federation.clients) - len(self.unseen)
        self.clients_per_round = settings.clients_per_round or clients
        if self.clients_per_round > clients:
            raise FedNASError(
                f"clients_per_round={self.clients_per_round}, but there are {clients} clients"
                f"{' that train' * bool(self.unseen)}. "
                f"Use clients_per_round={clients} or fewer."
            )
        self.sampling_rate = self.clients_per_round / clients
        self.limits = limits_of(settings, self.spec)
        self.space = space_of(settings, self.spec)
        self.given = given_genotypes(settings, federation, self.limits, self.space)
        self.budgets: list[int] = []  # by client, where networks are picked for them
        if settings.picks_networks:
            self.budgets = budgets_of(settings, federation, self.space)
            refuse_budgets_without_training(self.allowances, self.unseen)

    @cached_property
    def allowances(self) -> list[int]:
        """What each client's network may cost. A global one must suit the weakest client."""
        if self.settings.mode.personalized:
            return self.budgets
        return [min(self.budgets, default=0)] * len(self.budgets)

    @property
    def evolves(self) -> bool:
        return bool(self.budgets) and self.settings.search.pick == "best"

    @property
    def searches(self) -> bool:
        """Whether it trains a supernet's α."""
        return self.settings.model.name == "supernet" and not (self.given or self.budgets)

    @property
    def retrains(self) -> bool:
        return self.settings.mode.name != "personalized" and (self.searches or bool(self.given))

    def trainings(self) -> dict[str, Training]:
        """Each phase's settings, by its name and in order."""
        found = {}
        if self.searches or not self.retrains:
            found["search" if self.searches else "train"] = self.settings.training()
        if self.retrains:
            found["retrain"] = self.settings.training(retraining=True)
        return found

    @cached_property
    def noise(self) -> float:
        """The noise multiplier under privacy: one for all phases, as they share one budget."""
        privacy = self.settings.privacy
        if privacy.epsilon is None:
            return privacy.noise or 0.0
        rounds = sum(training.rounds for training in self.trainings().values())
        return noise_for(privacy.epsilon, self.sampling_rate, rounds, privacy.delta)

    @cached_property
    def noise_key(self) -> str | None:
        """Runs that differ must not share noise, or comparing them would cancel it."""
        if not self.settings.privacy.private:
            return None
        settings = computed_settings(self.settings.as_config())
        own = {key: settings[key] for key in settings.keys() - {*EXTENDABLE, *BY_CONTENT}}
        files = [*map(str, self.given), self.pretrained and self.pretrained.sha256]
        parts = [self.federation.fingerprint(), self.noise, own, files]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def first_stage(self, winners: Sequence[Any] | None = None) -> Stage:
        """From random weights. Until a search has given its `winners`, random networks stand in."""
        if self.budgets:
            stage = self._picked_networks(winners or self._controls())
        elif self.searches:
            stage = self._search()
        else:
            stage = self.retraining(self.given) if self.retrains else self._fixed_network()
        _refuse_unmatched(self.settings.keep_local, stage.phase)
        return stage

    def next_stage(self, stage: Stage, state: State) -> Stage | None:
        """What follows a stage that has ended in that state."""
        if stage.phase.name != "search" or not self.retrains or state.diverged:
            return None
        if state.selected and stage.phase.personalized:
            clients = state.selected.scores["clients"]
            return self.retraining(
                [genotype_text.from_json(client) for client in clients], state.round
            )
        genotype = searched_genotype(stage.phase, state)
        return self.retraining([genotype], state.round) if genotype else None

    def retraining(self, genotypes: Sequence[Genotype], after: int | None = None) -> Stage:
        """Trains one genotype on all clients, or one on each, after that many rounds of search."""
        settings = self.settings
        options = settings.retrain.model_dump(include=DERIVED_OPTIONS, exclude_defaults=True)
        make = settings.model.network() if settings.model.name == "derived" else DerivedNetwork
        options |= getattr(make, "keywords", {})
        training = settings.training(retraining=True)
        # A longer search leads to another retraining, which leaves the earlier one in place.
        name = f"retrain-after-{after or settings.rounds}" if self.searches else "retrain"
        # DARTS's cells share all that they have in common, unless each gets a head of its own.
        marks = {} if settings.in_darts and not settings.closed_form_head else _marks(genotypes)

        def stage(learner: Callable[..., Learner]) -> Stage:
            networks = {
                each: partial(make, self.spec, genotype=each, **options)
                if settings.in_darts
                else self.space.builder(each)
                for each in genotypes
            }
            blueprints = {
                each: Blueprint(network, learner, training, settings.seed, mark=marks.get(each, ""))
                for each, network in networks.items()
            }
            phase = self._phase("retrain", name, [blueprints[each] for each in genotypes])
            return Stage(phase, name, self._by_client(genotypes))

        return self._without_alpha(stage)

    def _controls(self) -> list[Any]:
        pick, seed, space = self.settings.search.pick, self.settings.seed, self.space
        rule: picking.Control = "random" if pick == "best" else pick
        points = {
            most: picking.control(space, rule, most, stream(seed, "control", most))
            for most in set(self.allowances)
        }
        return [space.genotype(points[most]) for most in self.allowances]

    def _picked_networks(self, genotypes: Sequence[Any]) -> Stage:
        training, seed = self.settings.training(), self.settings.seed

        def stage(learner: Callable[..., Learner]) -> Stage:
            blueprints = {
                each: Blueprint(self.space.builder(each), learner, training, seed, mark=mark)
                for each, mark in _marks(genotypes).items()
            }
            phase = self._phase("train", "train", [blueprints[each] for each in genotypes])
            return Stage(phase, "train", genotypes)

        return self._without_alpha(stage)

    def _without_alpha(self, stage: Callable[[Callable[..., Learner]], Stage]) -> Stage:
        """The stage, with the baseline's learner less any search."""
        settings = self.settings
        if not issubclass(settings.baseline.learner_class, SearchLearner):
            return stage(settings.baseline.learner())
        if own := own_retrainer(settings, self._search_rules()):
            if not (fault := first_step_fault((its := stage(own)).phase)):
                return its
            log.warning(
                "%s cannot train a derived network (%s), so retraining goes without its changes.",
                *(settings.baseline.target, fault),
            )
        return stage(plain_retrainer(settings))

    def _search_rules(self) -> SearchRules:
        search = self.settings.search
        return SearchRules(
            self.settings.alpha_lr,
            search.alpha_weight_decay,
            search.train_weight,
            search.warmup_rounds,
            self.limits,
            search.cost_weight,
            search.halves,
            search.simultaneous,
        )

    def _search(self) -> Stage:
        settings, search, model = self.settings, self.settings.search, self.settings.model
        network = partial(
            model.network(),
            self.spec,
            channels=model.channels,
            cells=model.cells,
            candidates=search.candidates,
            relaxation=locate(search.target),
        )
        searcher: Callable[..., Learner] = settings.baseline.learner()
        if settings.privacy.local_alpha:
            searcher = LocalAlphaSearch
        learner = partial(searcher, search=self._search_rules())
        blueprint = Blueprint(network, learner, settings.training(), settings.seed)
        tested = settings.mode.personalized
        return Stage(self._phase("search", "search", [blueprint], tested), "search")

    def _fixed_network(self) -> Stage:
        settings, model = self.settings, self.settings.model
        network = partial(model.network(), self.spec)
        if self.given and not settings.in_darts:
            network = self.space.builder(self.given[0])
        elif self.given:
            network = partial(network, model.channels, model.cells, self.given[0])
        learner = settings.baseline.learner()
        blueprint = Blueprint(network, learner, settings.training(), settings.seed)
        phase = self._phase("train", "train", [blueprint])
        return Stage(phase, "train", self._by_client(self.given))

    def _phase(
        self, name: str, stage: str, blueprints: list[Blueprint], tested: bool = True
    ) -> Phase:
        settings = self.settings
        # Under privacy, choosing a round by clients' scores would bypass the noise.
        selects = tested and not settings.privacy.private
        watched = "val_accuracy" if settings.select == "last" else f"val_{settings.select}"
        return Phase(
            name,
            self.federation,
            self.dataset.augment,
            self._by_client(blueprints),
            self._server(stage),
            personalized=settings.mode.personalized,
            eval_every=settings.eval_every,
            select=settings.select if selects else "last",
            tested=tested,
            rule=settings.server,
            unseen=self.unseen,
            dropout=settings.client_dropout,
            early_end=EarlyEnd(settings.patience, watched, settings.max_seconds),
            keep_better=settings.select if settings.keep_better else None,
        )

    def _server(self, stage: str) -> Server:
        privacy, common = self.settings.privacy, (self.settings.seed, self.clients_per_round)
        if not privacy.private:
            return Server(*common)
        return PrivateServer(
            *common, self.noise, privacy.clip, privacy.alpha_share, stage, self.noise_key
        )

    def _by_client(self, one_or_each: Sequence[Any]) -> list[Any]:
        repeats = len(self.federation.clients) if len(one_or_each) == 1 else 1
        return list(one_or_each) * repeats


def searched_genotype(phase: Phase, state: State) -> Genotype | None:
    """The genotype of the global α: the last round's, or the selected one's if that is tested."""
    assert isinstance(phase.learner, SearchLearner)
    snapshot = state.selected.snapshot if state.selected else state.latest
    model = phase.as_model(snapshot.shared)
    return None if model is None else phase.learner.global_genotype(model)


def _marks(genotypes: Sequence[Any]) -> dict[Any, str]:
    """See `Blueprint.mark`. A lone network needs none."""
    distinct = dict.fromkeys(genotypes)
    return {each: checksum(str(each)) * (len(distinct) > 1) for each in distinct}


def _refuse_unmatched(keep_local: Sequence[str], phase: Phase) -> None:
    for entry in keep_local:
        if not matched(network := phase.learner.network, entry):
            names = list(network.state_dict())
            raise FedNASError(
                f"keep_local: {entry!r} matches no tensor of this network. Use norms, head, alpha, "
                f"or a pattern for names such as {names[0]} and {names[-1]}."
            )
