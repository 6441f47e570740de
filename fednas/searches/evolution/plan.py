"""The stages that pick a network for each budget: by evolution, or by a control's rule."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

from fednas.config.settings import Evolving
from fednas.errors import FedNASError
from fednas.federation.federated import Federated
from fednas.federation.roster import Member, largest_first
from fednas.federation.server_rules import FEDAVG
from fednas.federation.stage import Stage, StageResult
from fednas.heads.sampling import Sample
from fednas.searches.evolution.evolve import Evolution, Tier
from fednas.searches.evolution.shared_training import SharedTraining
from fednas.searches.final_training import FinalTraining, network_solver
from fednas.searches.recipe import Recipe, Step
from fednas.searches.setup import Setup
from fednas.seeding import stream
from fednas.site.blueprint import Blueprint
from fednas.spaces import picking
from fednas.spaces.budget import Cost, budgets_of
from fednas.spaces.space import Point


def evolution_recipe(setup: Setup) -> Recipe:
    """Train shared weights if wanted, pick a network for each budget, and train those."""
    settings, search, space = setup.settings, setup.settings.search, setup.blueprints.space
    assert isinstance(search, Evolving)
    budgets = _budgets_in_macs(setup)
    # A global network must suit the weakest client.
    allowed = budgets if settings.mode.personalized else [min(budgets)] * len(budgets)
    if set(allowed) - {allowed[client.index] for client in setup.members}:
        raise FedNASError(
            "unseen_clients leaves one of search.budgets without a client that trains, so its "
            "network would never be trained. Lower it, or give that budget more clients."
        )
    rule: Any = "random" if search.pick == "best" else search.pick
    picked = {}
    for macs in set(allowed):
        point = picking.control(space, rule, macs, stream(settings.seed, "control", macs))
        picked[macs] = space.genotype(point)
    genotypes = [picked[macs] for macs in allowed]

    steps: list[Step] = []
    if search.shared_rounds_of(settings):  # for a control too, or it would have had less training
        steps.append(partial(_shared_training, setup, search, allowed))
    if search.pick == "best":
        steps.append(partial(_evolution, setup, search, allowed))
    steps += FinalTraining(setup, genotypes[0]).steps()
    return Recipe(setup, steps, genotypes, [Cost(macs=macs) for macs in budgets])


def _budgets_in_macs(setup: Setup) -> list[int]:
    space, ids = setup.blueprints.space, [client.id for client in setup.roster.clients]
    written = budgets_of(setup.settings.search.budgets, ids, space.whole_cost)
    if any(budget.megabytes or budget.latency_ms for budget in written):
        raise FedNASError(
            f"space={space.name} takes budgets as shares or in MMAC. For ms and MB, use "
            "space=backbones."
        )
    macs = [budget.macs or space.whole_cost for budget in written]
    smallest = space.cost(space.smallest())
    if smallest > min(macs):
        enough = math.ceil(1000 * smallest / space.whole_cost) / 1000
        raise FedNASError(
            f"A budget of {min(macs) / space.whole_cost:.3g} cannot be met: the smallest network "
            f"of space={space.name} costs more. Give search.budgets of {enough:g} or more, or "
            f"{math.ceil(smallest / 1000) / 1000:g}MMAC."
        )
    return macs


def _shared_training(
    setup: Setup, search: Evolving, allowed: list[int], previous: StageResult
) -> Stage:
    settings, space = setup.settings, setup.blueprints.space
    training = settings.training().model_copy(update={"rounds": search.shared_rounds_of(settings)})

    def blueprints(points: Iterable[Point]) -> list[Blueprint]:
        return [setup.blueprints.plain(space.genotype(x), training, previous) for x in points]

    def drawn(round: int) -> Federated:
        points = []
        for client, macs in enumerate(allowed):
            rng = stream(settings.seed, "draw", round, client)
            points.append(picking.drawn(space, search.fill * macs, macs, rng))
        fields = setup.federated_fields("shared", previous, blueprints(points), training, False)
        fields.update(rule=FEDAVG, eval_every=0)
        return Federated(**fields)

    return SharedTraining(
        name="shared",
        rounds=training.rounds,
        previous=previous,
        tasks_per_round=setup.clients_per_round,
        max_seconds=settings.max_seconds,
        cover=blueprints(space.cover()),
        drawn=drawn,
    )


def _evolution(setup: Setup, search: Evolving, allowed: list[int], previous: StageResult) -> Stage:
    settings, tiers = setup.settings, []
    for macs in sorted(set(allowed)):  # every candidate of a budget meets the same clients
        clients = [client for client in setup.members if allowed[client.index] == macs]
        order = stream(settings.seed, "judges", macs).permutation(len(clients))
        judges = largest_first(clients[place] for place in order[: setup.clients_per_round])
        tiers.append(Tier(macs, judges))

    def sample_of(site: Member) -> Sample:
        return Sample(train=min(site.train, search.images), val=min(site.sizes[1], search.images))

    epochs, judge_count = search.trial_epochs_of(settings), sum(len(x.clients) for x in tiers)
    return Evolution(
        name="evolution",
        rounds=search.generations,
        previous=previous,
        tasks_per_round=judge_count * search.population * (1 + epochs),
        max_seconds=settings.max_seconds,
        summary="search=evolution",
        chooses=True,
        seed=settings.seed,
        population=search.population,
        fill=search.fill,
        space=setup.blueprints.space,
        budgets=allowed,
        tiers=tiers,
        trial_epochs=epochs,
        trial_images=search.images,
        solver=partial(
            network_solver,
            setup,
            previous,
            stage="evolution",
            sample_of=sample_of,
            measures_norms=True,
        ),
    )
