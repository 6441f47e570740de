"""The genotypes (architectures) that a run starts with, and the size limits that they must keep.

They come from the `genotype=` setting, or are drawn at random. `Blueprints` holds the run's
settings, its clients and its search space.
"""

from typing import Any

from fednas.errors import FedNASError
from fednas.models.space import CELL_KINDS, EDGES
from fednas.planning.origin import run_behind
from fednas.searches.blueprints import Blueprints
from fednas.seeding import stream
from fednas.spaces import genotype_text, picking
from fednas.spaces.budget import UNITS
from fednas.spaces.limits import Limits
from fednas.store.stored import GENOTYPE


def random_genotype(blueprints: Blueprints) -> Any:
    """Draw a genotype from the run's search space, by its seed. DARTS cells keep to its limits."""
    settings, space = blueprints.settings, blueprints.space
    rng = stream(settings.seed, "genotype")
    if not settings.in_darts:
        return space.genotype(picking.any_network(space, rng))
    candidates = settings.search.candidates
    strengths = rng.random((len(CELL_KINDS), len(EDGES), len(candidates)))
    return blueprints.searching.limits(space.spec).derive(strengths, candidates)


def given_genotypes(blueprints: Blueprints) -> list[Any]:
    """Load the genotypes that the run's settings name, and refuse any that breaks a limit.

    Returns:
        No genotype, one for all clients, or in mode=transfer perhaps one for each client.
        baseline=random gets one that is drawn.
    """
    settings = blueprints.settings
    limits = blueprints.searching.limits(blueprints.spec)
    measure = next(iter(blueprints.searching.budget.known()), "")
    if settings.genotype is None:
        _require_reachable(blueprints, limits, measure)
        return [random_genotype(blueprints)] if settings.baseline.name == "random" else []

    genotypes = []
    if settings.mode.name == "transfer":
        client_ids = [client.id for client in blueprints.roster.clients]
        genotypes = _personal_genotypes(settings.genotype, client_ids)
    if not genotypes:
        genotypes = [genotype_text.load(settings.genotype)]
    for genotype in genotypes:
        blueprints.space.require(genotype)
        _require_within(genotype, limits, measure)
    return genotypes


def _require_reachable(blueprints: Blueprints, limits: Limits, measure: str) -> None:
    """Raise an error if even the search space's smallest network is over the size limit.

    Args:
        blueprints: The run's settings and search space.
        limits: The limits that `search.max_*` set.
        measure: What the size limit counts: "macs" or "parameters", or "" if there is none.
    """
    if not limits.prices:
        return
    smallest = limits.least_cost(limits.prices, blueprints.searching.candidates)
    if smallest > limits.max_cost:
        key, group = f"search.max_{measure}", blueprints.settings.limited_size
        raise FedNASError(
            f"{key}={limits.max_cost} cannot be met: the smallest network has {smallest:,} "
            f"{UNITS[measure]}. Use {key}={smallest} or more, or lower {group}.channels or "
            f"{group}.cells."
        )


def _require_within(genotype: Any, limits: Limits, measure: str) -> None:
    """Raise an error if a genotype's network is too large, or has too many skip connections.

    Args:
        genotype: The architecture that the user gave.
        limits: The limits that `search.max_*` set.
        measure: What the size limit counts: "macs" or "parameters", or "" if there is none.
    """
    if limits.prices and not limits.affords(genotype):
        raise FedNASError(
            f"The given genotype's network has {limits.prices(genotype):,} {UNITS[measure]}, "
            f"over search.max_{measure}={limits.max_cost}. Raise that, or shrink the network."
        )
    if limits.identities is not None:
        identities = max(map(genotype.identities, CELL_KINDS))
        if identities > limits.identities:
            raise FedNASError(
                f"The given genotype has {identities} identities in a cell, over "
                f"search.max_identities={limits.identities}. Raise that, or remove it."
            )


def _personal_genotypes(genotype_setting: str, client_ids: list[str]) -> list[Any]:
    """Load each client's own genotype from a personalized search, in the order of `client_ids`.

    Args:
        genotype_setting: The value of `genotype=`. Unless it is the folder or the results.json of
            such a search, the list is empty.
        client_ids: This run's clients, which that search must all have had.
    """
    run = None if genotype_setting.endswith(GENOTYPE) else run_behind(genotype_setting)
    if run is None:
        return []
    clients = run.results["clients"]
    by_id = {client["id"]: client["genotype"] for client in clients if "genotype" in client}
    if not by_id:
        return []
    missing = [client_id for client_id in client_ids if client_id not in by_id]
    if missing:
        raise FedNASError(
            f"{run.folder} has no genotype for client {missing[0]!r}. Use that run's dataset and "
            f"partition, or give every client its global one with {run.folder / GENOTYPE}."
        )
    return [genotype_text.from_json(by_id[client_id]) for client_id in client_ids]
