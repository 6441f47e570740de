"""The genotypes that a run starts with, and the limits that they must keep."""

from typing import Any

from fednas.errors import FedNASError
from fednas.models.space import CELL_KINDS, EDGES
from fednas.planning.origin import run_behind
from fednas.searches.blueprints import Blueprints
from fednas.seeding import stream
from fednas.spaces import genotype_text, picking
from fednas.spaces.budget import UNITS
from fednas.store.stored import GENOTYPE


def random_genotype(blueprints: Blueprints) -> Any:
    settings, space = blueprints.settings, blueprints.space
    rng, candidates = stream(settings.seed, "genotype"), settings.search.candidates
    if not settings.in_darts:
        return space.genotype(picking.any_network(space, rng))
    strengths = rng.random((len(CELL_KINDS), len(EDGES), len(candidates)))
    return blueprints.searching.limits(space.spec).derive(strengths, candidates)


def given_genotypes(blueprints: Blueprints) -> list[Any]:
    """None, one for all clients, or in mode=transfer one for each. Refuses what breaks a limit."""
    settings, searching = blueprints.settings, blueprints.searching
    limits, measure = searching.limits(blueprints.spec), next(iter(searching.budget.known()), "")
    prices, key = limits.prices, f"search.max_{measure}"
    if settings.genotype is None:
        if prices and (least := limits.least_cost(prices, searching.candidates)) > limits.most:
            size = settings.limited_size
            raise FedNASError(
                f"{key}={limits.most} cannot be met: the smallest network has {least:,} "
                f"{UNITS[measure]}. Use {key}={least} or more, or lower {size}.channels or "
                f"{size}.cells."
            )
        return [random_genotype(blueprints)] if settings.baseline.name == "random" else []
    ids = [client.id for client in blueprints.roster.clients]
    own = _clients_own(settings.genotype, ids) if settings.mode.name == "transfer" else []
    genotypes = own or [genotype_text.load(settings.genotype)]
    for genotype in genotypes:
        blueprints.space.require(genotype)
        if prices and not limits.affords(genotype):
            raise FedNASError(
                f"The given genotype's network has {prices(genotype):,} {UNITS[measure]}, "
                f"over {key}={limits.most}. Raise that, or shrink the network."
            )
        most = limits.identities
        if most is not None and (identities := max(map(genotype.identities, CELL_KINDS))) > most:
            raise FedNASError(
                f"The given genotype has {identities} identities in a cell, over "
                f"search.max_identities={most}. Raise that, or remove it."
            )
    return genotypes


def _clients_own(given: str, ids: list[str]) -> list[Any]:
    """Each client's genotype, if `given` is a personalized search's folder or results file."""
    run = None if given.endswith(GENOTYPE) else run_behind(given)
    clients = run.results["clients"] if run else ()
    found = {each["id"]: each["genotype"] for each in clients if "genotype" in each}
    if run and found and (missing := [each for each in ids if each not in found]):
        raise FedNASError(
            f"{run.folder} has no genotype for client {missing[0]!r}. Use that run's dataset and "
            f"partition, or give every client its global one with {run.folder / GENOTYPE}."
        )
    return [genotype_text.from_json(found[each]) for each in ids if found]
