"""The limits that a run's genotypes must keep, and the genotypes that it starts with."""

import os
from pathlib import Path
from typing import Any

from fednas.config.settings import Settings
from fednas.data.splits import Federation
from fednas.errors import FedNASError
from fednas.models.space import CELL_KINDS, EDGES
from fednas.models.spec import NetworkSpec
from fednas.seeding import stream
from fednas.spaces import genotype_text, picking
from fednas.spaces.cost import Cost, Measure
from fednas.spaces.genotype import Genotype
from fednas.spaces.limits import Budget, Limits
from fednas.spaces.space import Space
from fednas.store.stored import RESULTS, StoredRun

UNITS = {"parameters": "parameters", "macs": "multiply-accumulates"}


def limits_of(settings: Settings, spec: NetworkSpec) -> Limits:
    """Refuses a budget that no genotype can meet."""
    search, measure = settings.search, _measure(settings)
    most = search.max_macs or search.max_parameters
    if most is None:
        return Limits(identities=search.max_identities)
    trains_it_as_model = settings.mode.name == "personalized" and settings.model.name == "derived"
    key, size = ("model", settings.model) if trains_it_as_model else ("retrain", settings.retrain)
    cost = Cost.of(measure, spec, size.channels, size.cells, search.candidates)
    limits = Limits(Budget(cost, most), search.max_identities)
    if (least := limits.least_cost(cost, search.candidates)) > most and not settings.genotype:
        raise FedNASError(
            f"search.max_{measure}={most} cannot be met: the smallest network has {least:,} "
            f"{UNITS[measure]}. Use search.max_{measure}={least} or more, or lower "
            f"{key}.channels or {key}.cells."
        )
    return limits


def random_genotype(settings: Settings, limits: Limits) -> Genotype:
    candidates = settings.search.candidates
    shape = len(CELL_KINDS), len(EDGES), len(candidates)
    return limits.derive(stream(settings.seed, "genotype").random(shape), candidates)


def space_of(settings: Settings, spec: NetworkSpec) -> Space:
    """At the size of the network that is trained."""
    as_model = settings.picks_networks or settings.mode.name == "personalized"
    size, choice = settings.model if as_model else settings.retrain, settings.space
    candidates = settings.search.candidates
    return choice.space_class(choice.name, spec, size.channels, size.cells, candidates)


def given_genotypes(
    settings: Settings, federation: Federation, limits: Limits, space: Space
) -> list[Any]:
    """None, one for all clients, or in mode=transfer one for each."""
    if settings.baseline.name == "random":
        if settings.in_darts:
            return [random_genotype(settings, limits)]
        return [space.genotype(picking.any_network(space, stream(settings.seed, "genotype")))]
    if settings.genotype is None:
        return []
    own = _clients_own(settings.genotype, federation) if settings.mode.name == "transfer" else []
    genotypes = own or [genotype_text.load(settings.genotype)]
    for genotype in genotypes:
        space.require(genotype)
        if settings.in_darts:
            _require_within(limits, genotype, _measure(settings))
    return genotypes


def _clients_own(given: str, federation: Federation) -> list[Genotype]:
    """Each client's genotype, if `given` is a personalized search's folder or results file."""
    path = os.path.expanduser(given)
    folder = os.path.dirname(path) if os.path.basename(path) == RESULTS else path
    if not os.path.isfile(os.path.join(folder, RESULTS)):
        return []
    results = StoredRun(Path(folder)).results
    found = {each["id"]: each["genotype"] for each in results["clients"] if "genotype" in each}
    if not found:
        return []
    if missing := [client.id for client in federation.clients if client.id not in found]:
        raise FedNASError(
            f"{folder} has no genotype for client {missing[0]!r}. Use that run's dataset and "
            f"partition, or give every client its global one with {Path(folder, 'genotype.json')}."
        )
    return [genotype_text.from_json(found[client.id]) for client in federation.clients]


def _require_within(limits: Limits, genotype: Genotype, measure: Measure) -> None:
    if limits.budget and not limits.budget.allows(genotype):
        raise FedNASError(
            f"The given genotype's network has {limits.budget.cost(genotype):,} {UNITS[measure]}, "
            f"over search.max_{measure}={limits.budget.most}. Raise that, or shrink the network."
        )
    identities = max(map(genotype.identities, CELL_KINDS))
    if limits.identities is not None and identities > limits.identities:
        raise FedNASError(
            f"The given genotype has {identities} identities in a cell, over "
            f"search.max_identities={limits.identities}. Raise that, or remove it."
        )


def _measure(settings: Settings) -> Measure:
    return "macs" if settings.search.max_macs else "parameters"
