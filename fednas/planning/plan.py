"""From settings to a list of stages. This is the one place that knows what a mode consists of."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from fednas.config.settings import Settings
from fednas.errors import FedNASError
from fednas.federation.accounting import noise_for
from fednas.federation.closed_form import ClosedFormHeads
from fednas.federation.federated import Federated
from fednas.federation.privacy import PrivateServer
from fednas.federation.probing import Probing
from fednas.federation.roster import Member, Roster, largest_first
from fednas.federation.search import Search
from fednas.federation.server import Server
from fednas.federation.stage import Stage, StageResult
from fednas.learners.training import Training
from fednas.planning import picking
from fednas.planning.backbones import AmongBackbones
from fednas.planning.blueprints import Blueprints, pretrained_weights
from fednas.planning.given_genotypes import given_genotypes, random_genotype
from fednas.planning.simulation import unseen_clients
from fednas.site.blueprint import Blueprint, Method
from fednas.spaces.budget import Cost
from fednas.store.identity import BY_CONTENT, EXTENDABLE, checksum, computed_settings

FOR_TRAINING = {"drop_path", "ramp_drop_path", "auxiliary"}  # of the `retrain` keys
Maker = Callable[[StageResult], Stage]  # a stage is made once the one before it has ended


class Plan:
    def __init__(self, settings: Settings, roster: Roster) -> None:
        self.settings, self.roster, self.blueprints = settings, roster, Blueprints(settings, roster)
        self.unseen = unseen_clients(settings, len(roster.clients))
        self.members = [client for client in roster.clients if client.index not in self.unseen]
        self.clients_per_round = settings.clients_per_round or len(self.members)
        if self.clients_per_round > (clients := len(self.members)):
            raise FedNASError(
                f"clients_per_round={self.clients_per_round}, but there are {clients} clients"
                f"{' that train' * bool(self.unseen)}. "
                f"Use clients_per_round={clients} or fewer."
            )
        self.sampling_rate = self.clients_per_round / clients
        self.given = given_genotypes(self.blueprints)
        self.budgets: Sequence[Cost] = ()  # by client, where networks are picked for them
        self.makers: list[Maker] = []
        self._genotypes = self.given or [None]

        searches = settings.trains_alpha
        self.backbones = AmongBackbones(self) if settings.among_backbones else None
        retrains = settings.mode.name != "personalized" and (searches or bool(self.given))
        if self.backbones:
            self.budgets, self.makers = self.backbones.budgets, self.backbones.makers
            self._genotypes = list(self.backbones.foreseen.genotypes)
            return
        if settings.picks_networks:
            self.budgets, self._genotypes, self.makers = picking.within_budgets(self)
        if searches:
            self.makers.append(partial(self._search, is_last=not retrains))
            self._genotypes = [random_genotype(self.blueprints)]
        if settings.closed_form_head:
            self.makers.append(self._heads)
        if retrains or not searches:
            self.makers.append(partial(self._training, retraining=retrains))
        self._private_rounds = settings.rounds * (searches or not retrains)
        self._private_rounds += settings.retrain.rounds * retrains

    @cached_property
    def stages(self) -> list[Stage]:
        """As they can be foreseen: with stand-ins for a search's result, and random weights."""
        given = (
            self.first_handover if self.backbones else StageResult(self._by_client(self._genotypes))
        )
        return [make(given) for make in self.makers]

    def foresee(self, given: StageResult) -> None:
        """Once a stage has narrowed what the later ones may meet."""
        self.stages = [make(replace(given, files={})) for make in self.makers]

    @property
    def training_stages(self) -> list[Federated]:
        return [stage for stage in self.stages if isinstance(stage, Federated)]

    @cached_property
    def first_handover(self) -> StageResult:
        if self.backbones:
            return self.backbones.foreseen
        return StageResult(self._by_client(self._genotypes), *pretrained_weights(self.settings))

    @cached_property
    def noise(self) -> float:
        """The noise multiplier under privacy: one for all stages, as they share one budget."""
        privacy = self.settings.privacy
        if privacy.epsilon is None:
            return privacy.noise or 0.0
        return noise_for(privacy.epsilon, self.sampling_rate, self._private_rounds, privacy.delta)

    @cached_property
    def noise_key(self) -> str | None:
        """Repeatable runs that differ must not share noise, or comparing them would cancel it."""
        if not self.settings.privacy.repeatable:
            return None
        settings = computed_settings(self.settings.as_config())
        own = {key: settings[key] for key in settings.keys() - {*EXTENDABLE, *BY_CONTENT}}
        parts = self.roster.facts.get("splits_sha256"), self.noise, own, list(map(str, self.given))
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    @cached_property
    def method(self) -> Method:
        """Of the last stage, if that is no search."""
        sample = self.blueprints.plain(
            self._genotypes[0], self.settings.training(), StageResult(())
        )
        return self.blueprints.without_search(sample)

    def _search(self, given: StageResult, is_last: bool) -> Stage:
        settings, training = self.settings, self.settings.training()
        blueprints = self._by_client([self.blueprints.supernet(training)])
        fields = self.federated("search", given, blueprints, training, settings.mode.personalized)
        fields["stores"] &= is_last
        return Search(
            **fields,
            summary=f"{settings.model.name} (C={settings.model.channels} L={settings.model.cells})",
            rounds_key="rounds",
            stretched=settings.schedules(searching=True, retraining=False),
        )

    def _training(self, given: StageResult, retraining: bool) -> Stage:
        settings, training = self.settings, self.settings.training(retraining)
        of_darts = retraining and settings.in_darts
        options = settings.retrain.model_dump(include=FOR_TRAINING, exclude_defaults=True)
        changes = {"method": self.method, "for_training": options if of_darts else {}}
        distinct = {
            genotype: self.blueprints.plain(genotype, training, given).model_copy(update=changes)
            for genotype in dict.fromkeys(given.genotypes)
        }
        blueprints = [distinct[each] for each in given.genotypes]
        name = folder = "retrain" if retraining else "train"
        if settings.trains_alpha:  # a longer search leads to another retraining, beside the first
            folder = f"retrain-after-{given.searched_rounds or settings.rounds}"
        # DARTS's cells share all that they have in common, unless each gets a head of its own.
        share_all = len(distinct) == 1 or (of_darts and not settings.closed_form_head)
        return Federated(
            **self.federated(name, given, blueprints, training, True, folder),
            marks={} if share_all else {each: checksum(str(each)) for each in distinct},
            networks=_checksum_of(given.genotypes),
            summary=self._in_words(blueprints[0], len(distinct)),
            rounds_key="retrain.rounds" if retraining else "rounds",
            stretched=settings.schedules(searching=False, retraining=retraining),
        )

    def _heads(self, given: StageResult) -> Stage:
        clients: dict[Any, list[Member]] = {}
        for client in largest_first(self.members):
            clients.setdefault(given.genotypes[client.index], []).append(client)
        # Only a frozen network will go on using the statistics that it came with.
        measures = not self.settings.frozen_body
        return ClosedFormHeads(
            name="head",
            rounds=1,
            given=given,
            tasks_per_round=len(self.members),
            networks=_checksum_of(given.genotypes),
            probings={x: self.probing("head", given, x, clients[x], measures) for x in clients},
        )

    def probing(
        self, stage: str, given: StageResult, genotype: Any, clients: Sequence[Member], *more: Any
    ) -> Probing:
        once = {"local_epochs": 1, "schedule": "constant", "proximal": 0.0}
        training = self.settings.training().model_copy(update=once)
        blueprint = self.blueprints.plain(genotype, training, given)
        return Probing(stage, blueprint, given, clients, *more)

    def federated(
        self,
        name: str,
        given: StageResult,
        blueprints: Sequence[Blueprint],
        training: Training,
        tested: bool,
        folder: str = "",
    ) -> dict[str, Any]:
        """The fields that all stages of federated training have in common."""
        settings, personalized = self.settings, self.settings.mode.personalized
        # Under privacy, choosing a round by clients' scores would bypass the noise.
        selects = tested and not settings.privacy.private
        return {
            "name": name,
            "folder": folder,
            "rounds": training.rounds,
            "given": given,
            "tasks_per_round": self.clients_per_round,
            "eval_every": settings.eval_every,
            "select": settings.select if selects else "last",
            "patience": settings.patience,
            "watched": "val_accuracy" if settings.select == "last" else f"val_{settings.select}",
            "max_seconds": settings.max_seconds,
            "roster": self.roster,
            "blueprints": blueprints,
            "server": self._server(folder or name),
            "rule": settings.server,
            "unseen": self.unseen,
            "dropout": settings.client_dropout,
            "personalized": personalized,
            "tested": tested,
            "keep_better": settings.select if settings.keep_better else None,
            "stores": tested and (personalized or not self.roster.simulated),
        }

    def _server(self, stage: str) -> Server:
        privacy, common = self.settings.privacy, (self.settings.seed, self.clients_per_round)
        if not privacy.private:
            return Server(*common)
        bounds = self.noise, privacy.clip, privacy.alpha_share
        return PrivateServer(*common, *bounds, stage, privacy.repeatable, self.noise_key)

    def _in_words(self, blueprint: Blueprint, networks: int) -> str:
        settings, network = self.settings, blueprint.network
        name = settings.model.name if network.genotype is None else "derived"
        if network.genotype and (self.budgets or not settings.in_darts):
            name = f"a network of space={settings.space.name}"
        if self.budgets:
            name += " for each budget" * (networks > 1)
            name += f", by search.pick={settings.search.pick}" * (settings.search.pick != "best")
        name += ", pretrained" * bool(settings.pretrained) + ", frozen" * settings.freeze_backbone
        name += f", tuning={settings.tuning}" * (settings.tuning != "full")
        return name + f" (C={network.channels} L={network.cells})" * bool(network.cells)

    def _by_client(self, one_or_each: Sequence[Any]) -> list[Any]:
        return list(one_or_each) * (len(self.roster.clients) if len(one_or_each) == 1 else 1)


def _checksum_of(genotypes: Sequence[Any]) -> str:
    return "" if genotypes[0] is None else checksum("\n".join(map(str, genotypes)))
