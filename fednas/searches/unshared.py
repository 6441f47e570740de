"""Keeps a tensor at its site if no other site trains it.

Secure aggregation hides a site's update in a sum over sites. Where sites have different networks, a
tensor may belong to one site alone, and its sum would be that site's own value.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from operator import ge
from typing import TypeVar

from fednas.errors import FedNASError
from fednas.federation.federated import Federated
from fednas.learners.sharing import entry_for
from fednas.learners.supervised import Learner
from fednas.site.blueprint import Blueprint

FederatedStage = TypeVar("FederatedStage", bound=Federated)


def keeping_unshared_local(stage: FederatedStage) -> FederatedStage:
    """Return the training stage, with each site's unshared tensors added to its `keep_local`."""
    clients_per_network = Counter(stage.genotype_of(client.index) for client in stage.members)
    if min(clients_per_network.values()) > 1:
        return stage
    # By a tensor's name on the server: the shape in which each site holds it.
    shapes: dict[str, dict[int, tuple[int, ...]]] = defaultdict(dict)
    for client in stage.members:
        layout = stage.part(client.index).on_server
        for name, shape in zip(layout.names, layout.shapes, strict=True):
            shapes[name][client.index] = shape
    unshared = {name: _sites_without_partner(by_site) for name, by_site in shapes.items()}

    changed: dict[object, Blueprint] = {}
    for client in stage.members:
        part = stage.part(client.index)
        pairs = zip(part.on_client.names, part.on_server.names, strict=True)
        names = [name for name, on_server in pairs if client.index in unshared[on_server]]
        if names:
            if not _can_stay(stage.learner, set(names) - part.network_tensors):
                raise FedNASError(
                    f"Client {client.id!r} alone has its network, and this baseline cannot keep "
                    "all its tensors there, as secure_aggregation needs. Give more sites that "
                    "budget, or use another baseline."
                )
            changed[stage.genotype_of(client.index)] = _with_local_tensors(part.blueprint, names)
    by_client = zip(stage.previous.genotypes, stage.blueprints, strict=True)
    return replace(stage, blueprints=[changed.get(genotype, old) for genotype, old in by_client])


def _can_stay(learner: Learner, extra_names: set[str]) -> bool:
    """Tell whether a learner's extra tensors, those outside its network, can stay at one site.

    The average over one site is that site's own value, so they can, unless the server does more
    with them than average them.
    """
    has_server_step = type(learner).server_step is not Learner.server_step
    return not any(has_server_step or learner.is_increment(name) for name in extra_names)


def _sites_without_partner(shapes: dict[int, tuple[int, ...]]) -> set[int]:
    """Find the sites whose copy of one tensor is not covered by another sharing site's copy.

    A copy covers another if it is at least as large in every dimension.

    Args:
        shapes: The tensor's shape at each site that holds it, by the site's index.
    """
    sharing = dict(shapes)

    def is_covered(site: int) -> bool:
        others = (shape for other, shape in sharing.items() if other != site)
        return any(all(map(ge, shape, sharing[site])) for shape in others)

    while uncovered := [site for site in sharing if not is_covered(site)]:
        for site in uncovered:
            del sharing[site]
    return shapes.keys() - sharing.keys()


def _with_local_tensors(blueprint: Blueprint, names: list[str]) -> Blueprint:
    """Return a copy of a site's blueprint, in which the named tensors are never sent."""
    keep_local = (*blueprint.training.keep_local, *map(entry_for, names))
    training = blueprint.training.model_copy(update={"keep_local": keep_local})
    return blueprint.model_copy(update={"training": training})
