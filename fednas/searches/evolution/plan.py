"""The stages that pick a network for each client's budget.

Evolution picks it, or a simple rule such as "the largest that fits", which serves as a control. A
point is a set of choices in the search space, and a genotype is the architecture that they give.
"""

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
    """Return the recipe that trains shared weights, picks networks and trains those."""
    settings = setup.settings
    search = settings.search
    space = setup.blueprints.space
    assert isinstance(search, Evolving)
    budgets = _budgets_in_macs(setup)
    # A global network must suit the weakest client.
    max_macs = budgets if settings.mode.personalized else [min(budgets)] * len(budgets)
    if set(max_macs) - {max_macs[client.index] for client in setup.members}:
        raise FedNASError(
            "unseen_clients leaves one of search.budgets without a client that trains, so its "
            "network would never be trained. Lower it, or give that budget more clients."
        )
    rule: Any = "random" if search.pick == "best" else search.pick
    picked = {}
    for macs in set(max_macs):
        point = picking.pick_by_rule(space, rule, macs, stream(settings.seed, "control", macs))
        picked[macs] = space.genotype(point)
    genotypes = [picked[macs] for macs in max_macs]

    steps: list[Step] = []
    if search.shared_rounds_of(settings):  # for a control too, or it would have had less training
        steps.append(partial(_shared_training, setup, search, max_macs))
    if search.pick == "best":
        steps.append(partial(_evolution, setup, search, max_macs))
    steps += FinalTraining(setup, genotypes[0]).steps()
    return Recipe(setup, steps, genotypes, [Cost(macs=macs) for macs in budgets])


def _budgets_in_macs(setup: Setup) -> list[int]:
    """Return each client's budget in multiply-accumulates. Raise if one cannot be met."""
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
    setup: Setup, search: Evolving, max_macs: list[int], previous: StageResult
) -> Stage:
    """Make the stage that trains the weights which all candidates inherit.

    Args:
        setup: The run's settings, applied to its clients.
        search: The settings of the evolutionary search.
        max_macs: The most multiply-accumulates that each client's network may have.
        previous: What the earlier stages decided.
    """
    settings, space = setup.settings, setup.blueprints.space
    training = settings.training().model_copy(update={"rounds": search.shared_rounds_of(settings)})

    def blueprints(points: Iterable[Point]) -> list[Blueprint]:
        """Describe the network of each point, trained by FedAvg."""
        return [
            setup.blueprints.plain(space.genotype(point), training, previous) for point in points
        ]

    def stage_for_round(round: int) -> Federated:
        """Draw a network within each client's budget, and make a FedAvg stage for that round."""
        points = []
        for client, macs in enumerate(max_macs):
            rng = stream(settings.seed, "draw", round, client)
            points.append(picking.draw_network(space, search.fill * macs, macs, rng))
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
        stage_for_round=stage_for_round,
    )


def _evolution(setup: Setup, search: Evolving, max_macs: list[int], previous: StageResult) -> Stage:
    """Make the stage of the evolutionary search.

    Args:
        setup: The run's settings, applied to its clients.
        search: The settings of the evolutionary search.
        max_macs: The most multiply-accumulates that each client's network may have.
        previous: What the earlier stages decided.
    """
    settings = setup.settings
    tiers = []
    for macs in sorted(set(max_macs)):  # every candidate of a budget meets the same clients
        clients = [client for client in setup.members if max_macs[client.index] == macs]
        order = stream(settings.seed, "judges", macs).permutation(len(clients))
        judges = largest_first(clients[place] for place in order[: setup.clients_per_round])
        tiers.append(Tier(macs, judges))

    def sample_of(site: Member) -> Sample:
        """Limit the images on which a site solves and scores a candidate's head."""
        return Sample(train=min(site.train, search.images), val=min(site.sizes[1], search.images))

    epochs = search.trial_epochs_of(settings)
    judge_count = sum(len(tier.clients) for tier in tiers)
    return Evolution(
        name="evolution",
        rounds=search.generations,
        previous=previous,
        tasks_per_round=judge_count * search.population * (1 + epochs),
        max_seconds=settings.max_seconds,
        summary="search=evolution",
        is_search=True,
        seed=settings.seed,
        population=search.population,
        fill=search.fill,
        space=setup.blueprints.space,
        budgets=max_macs,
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
