"""What a run's training starts from: each client's network, and its first weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn

from fednas.config.settings import Evolving
from fednas.data.splits import Client
from fednas.federation.closed_form import ClosedFormHeads, solved
from fednas.federation.evolution import Evolution, Tier, winner
from fednas.federation.phase import Phase, largest_first
from fednas.federation.preparation import Preparation
from fednas.federation.probing import Prober
from fednas.federation.server import Server
from fednas.federation.shared_training import SharedTraining
from fednas.federation.state import State
from fednas.federation.tasks import Blueprint, Start
from fednas.learners.supervised import Learner
from fednas.learners.training import Training
from fednas.planning.plan import Plan, Stage
from fednas.seeding import stream
from fednas.spaces import picking
from fednas.tensors import leading

CarryOut = Callable[[Preparation], State]  # runs it, or loads its end


@dataclass
class Outset:
    """Runs a plan's preparations, and gives the stage that follows them."""

    plan: Plan
    planned: Stage | None = None  # `plan.first_stage()`, if the caller has made it already

    def first_stage(self, carry_out: CarryOut) -> Stage:
        plan, start = self.plan, self._pretrained_start
        if plan.evolves:
            if shared := self.shared_training():
                trained = carry_out(shared).latest.shared
                start = _inheriting(lambda: trained)
            searched = carry_out(self.evolution(start))
            genotypes = [plan.space.genotype(winner(searched, most)) for most in plan.allowances]
            stage = plan.first_stage(genotypes)
        else:
            stage = self.planned or plan.first_stage()
        if plan.settings.closed_form_head:
            heads = self.closed_form_heads(stage, start)
            start = _with_heads(start, heads, carry_out(heads).latest.shared)
        return replace(stage, phase=replace(stage.phase, start=start))

    @cached_property
    def _pretrained_start(self) -> Start | None:
        """It reads the file on first use: rebuilding a client's model seldom needs it."""
        pretrained, spec = self.plan.pretrained, self.plan.spec
        return _inheriting(cache(lambda: pretrained.weights(spec))) if pretrained else None

    @property
    def _search(self) -> Evolving:
        assert isinstance(self.plan.settings.search, Evolving)
        return self.plan.settings.search

    def shared_training(self) -> SharedTraining | None:
        plan, search, seed = self.plan, self._search, self.plan.settings.seed
        if not (rounds := search.shared_rounds_of(plan.settings)):
            return None
        training = self._plain_training(rounds=rounds)

        def blueprint(point: Any) -> Blueprint:
            return Blueprint(
                plan.space.builder(plan.space.genotype(point)), Learner, training, seed
            )

        def drawn(round: int) -> Phase:
            points = (
                picking.drawn(plan.space, search.fill * most, most, stream(seed, "draw", round, at))
                for at, most in enumerate(plan.allowances)
            )
            return Phase(
                SharedTraining.name,
                plan.federation,
                plan.dataset.augment,
                list(map(blueprint, points)),
                Server(seed, plan.clients_per_round),
                unseen=plan.unseen,
                dropout=plan.settings.client_dropout,
            )

        cover = list(map(blueprint, plan.space.cover()))
        return SharedTraining(rounds, plan.clients_per_round, cover, drawn)

    def evolution(self, start: Start | None) -> Evolution:
        search = self._search
        tiers = [Tier(most, self._judges(most)) for most in sorted(set(self.plan.allowances))]
        epochs = search.trial_epochs_of(self.plan.settings)
        prober = replace(self._prober(start, measures_norms=True), trial_epochs=epochs)
        return Evolution(
            search.generations, search.population, search.fill, self.plan.space, tiers, prober
        )

    def _judges(self, most: int) -> list[Client]:
        """The same clients and images for every candidate of a budget, so that scores compare."""
        plan, images = self.plan, self._search.images
        rng = stream(plan.settings.seed, "judges", most)
        clients = [
            client
            for client in plan.federation.clients
            if plan.allowances[client.index] == most and client.index not in plan.unseen
        ]
        judges = []
        for at in rng.permutation(len(clients))[: plan.clients_per_round]:
            train, val = (s[rng.permutation(len(s))[:images]] for s in clients[at].shards[:2])
            judges.append(replace(clients[at], train=train, val=val))
        return largest_first(judges)

    def closed_form_heads(self, stage: Stage, start: Start | None) -> ClosedFormHeads:
        phase = stage.phase
        clients: dict[Any, list[Client]] = {}
        for client in largest_first(phase.members):
            clients.setdefault(phase.blueprints[client.index].network, []).append(client)
        # Only a frozen network will go on using the statistics that it came with.
        prober = self._prober(start, measures_norms=not self.plan.settings.freeze_backbone)
        return ClosedFormHeads(prober, list(clients.items()), stage.networks)

    def _prober(self, start: Start | None, measures_norms: bool) -> Prober:
        plan = self.plan
        pixels, seed = plan.federation.images.pixels, plan.settings.seed
        training = self._plain_training(local_epochs=1, schedule="constant", proximal=0.0)
        return Prober(pixels, plan.dataset.augment, training, seed, start, measures_norms)

    def _plain_training(self, **changes: Any) -> Training:
        return self.plan.settings.training().model_copy(update={"keep_local": ()} | changes)


def _inheriting(weights: Callable[[], Mapping[str, Tensor]]) -> Start:
    return lambda _, network: _inherit(network, weights())


def _with_heads(start: Start | None, heads: ClosedFormHeads, result: Mapping[str, Tensor]) -> Start:
    numbers = {network: number for number, (network, _) in enumerate(heads.questions)}

    def started(blueprint: Blueprint, network: nn.Module) -> None:
        if start:
            start(blueprint, network)
        _inherit(network, solved(result, numbers[blueprint.network], network))

    return started


@torch.no_grad()
def _inherit(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    for name, tensor in network.state_dict().items():
        if name in weights:
            tensor.copy_(leading(weights[name], tensor.shape))
