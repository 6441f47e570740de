"""The stages that pick a network for each budget: by evolution, or by a control's rule."""

import math
from functools import partial
from typing import TYPE_CHECKING, Any

from fednas.config.settings import Evolving
from fednas.errors import FedNASError
from fednas.federation.evolution import Evolution, Tier
from fednas.federation.federated import Federated
from fednas.federation.roster import largest_first
from fednas.federation.server_rules import FEDAVG
from fednas.federation.shared_training import SharedTraining
from fednas.federation.stage import Stage, StageResult
from fednas.seeding import stream
from fednas.spaces import picking
from fednas.spaces.budget import Cost, budgets_of

if TYPE_CHECKING:
    from fednas.planning.plan import Maker, Plan


def within_budgets(plan: "Plan") -> tuple[list[Cost], list[Any], list["Maker"]]:
    """Each client's budget, a network within it, and the stages that come before its training."""
    settings, search, space = plan.settings, plan.settings.search, plan.blueprints.space
    assert isinstance(search, Evolving)
    written = budgets_of(search.budgets, [x.id for x in plan.roster.clients], space.whole_cost)
    if any(each.megabytes or each.latency_ms for each in written):
        raise FedNASError(
            f"space={space.name} takes budgets as shares or in MMAC. For ms and MB, use "
            "space=backbones."
        )
    macs = [each.macs or space.whole_cost for each in written]
    if (least := space.cost(space.smallest())) > min(macs):
        enough = math.ceil(1000 * least / space.whole_cost) / 1000
        raise FedNASError(
            f"A budget of {min(macs) / space.whole_cost:.3g} cannot be met: the smallest network "
            f"of space={space.name} costs more. Give search.budgets of {enough:g} or more, or "
            f"{math.ceil(least / 1000) / 1000:g}MMAC."
        )
    # A global network must suit the weakest client.
    allowed = macs if settings.mode.personalized else [min(macs)] * len(macs)
    if set(allowed) - {allowed[client.index] for client in plan.members}:
        raise FedNASError(
            "unseen_clients leaves one of search.budgets without a client that trains, so its "
            "network would never be trained. Lower it, or give that budget more clients."
        )
    rule: Any = "random" if search.pick == "best" else search.pick
    picked = {}
    for most in set(allowed):
        point = picking.control(space, rule, most, stream(settings.seed, "control", most))
        picked[most] = space.genotype(point)
    makers: list[Maker] = []
    if search.shared_rounds_of(settings):  # for a control too, or it would have had less training
        makers.append(partial(_shared, plan, search, allowed))
    if search.pick == "best":
        makers.append(partial(_evolution, plan, search, allowed))
    return [Cost(macs=each) for each in macs], [picked[most] for most in allowed], makers


def _shared(plan: "Plan", search: Evolving, allowed: list[int], given: StageResult) -> Stage:
    settings, space = plan.settings, plan.blueprints.space
    training = settings.training().model_copy(update={"rounds": search.shared_rounds_of(settings)})

    def blueprints(points: Any) -> list[Any]:
        return [plan.blueprints.plain(space.genotype(each), training, given) for each in points]

    def drawn(round: int) -> Federated:
        points = (
            picking.drawn(space, search.fill * most, most, stream(settings.seed, "draw", round, at))
            for at, most in enumerate(allowed)
        )
        fields = plan.federated("shared", given, blueprints(points), training, tested=False)
        fields.update(rule=FEDAVG, eval_every=0)
        return Federated(**fields)

    return SharedTraining(
        name="shared",
        rounds=training.rounds,
        given=given,
        tasks_per_round=plan.clients_per_round,
        max_seconds=settings.max_seconds,
        cover=blueprints(space.cover()),
        drawn=drawn,
    )


def _evolution(plan: "Plan", search: Evolving, allowed: list[int], given: StageResult) -> Stage:
    settings, tiers = plan.settings, []
    for most in sorted(set(allowed)):  # every candidate of a budget meets the same clients
        clients = [client for client in plan.members if allowed[client.index] == most]
        order = stream(settings.seed, "judges", most).permutation(len(clients))
        tiers.append(Tier(most, largest_first(clients[x] for x in order[: plan.clients_per_round])))
    epochs, judges = search.trial_epochs_of(settings), sum(len(tier.clients) for tier in tiers)
    trial = True, search.images, epochs
    return Evolution(
        name="evolution",
        rounds=search.generations,
        given=given,
        tasks_per_round=judges * search.population * (1 + epochs),
        max_seconds=settings.max_seconds,
        summary="search=evolution",
        chooses=True,
        seed=settings.seed,
        population=search.population,
        fill=search.fill,
        space=plan.blueprints.space,
        budgets=allowed,
        tiers=tiers,
        probing=lambda network, clients: plan.probing("evolution", given, network, clients, *trial),
    )
