"""Tensors that only one site trains. They have no sum to hide in, so they stay at that site."""

from collections import Counter, defaultdict
from dataclasses import replace
from operator import ge
from typing import TypeVar

from fednas.errors import FedNASError
from fednas.federation.federated import Federated
from fednas.learners.sharing import entry_for
from fednas.learners.supervised import Learner
from fednas.site.blueprint import Blueprint

Training = TypeVar("Training", bound=Federated)


def keeping_unshared_local(stage: Training) -> Training:
    """Give the same stage, with such tensors added to their site's `keep_local`."""
    owners = Counter(stage.genotype_of(client.index) for client in stage.members)
    if min(owners.values()) > 1:
        return stage
    # By a tensor's name on the server: the shape in which each site holds it.
    shapes: dict[str, dict[int, tuple[int, ...]]] = defaultdict(dict)
    for client in stage.members:
        layout = stage.part(client.index).on_server
        for name, shape in zip(layout.names, layout.shapes, strict=True):
            shapes[name][client.index] = shape
    unshared = {name: _without_partner(by_site) for name, by_site in shapes.items()}

    changed: dict[object, Blueprint] = {}
    for client in stage.members:
        part = stage.part(client.index)
        pairs = zip(part.on_client.names, part.on_server.names, strict=True)
        if names := [name for name, on_server in pairs if client.index in unshared[on_server]]:
            if not _can_stay(stage.learner, set(names) - part.network_tensors):
                raise FedNASError(
                    f"Client {client.id!r} alone has its network, and this baseline cannot keep "
                    "all its tensors there, as secure_aggregation needs. Give more sites that "
                    "budget, or use another baseline."
                )
            changed[stage.genotype_of(client.index)] = _keeping(part.blueprint, names)
    by_client = zip(stage.previous.genotypes, stage.blueprints, strict=True)
    return replace(stage, blueprints=[changed.get(genotype, old) for genotype, old in by_client])


def _can_stay(learner: Learner, extra_names: set[str]) -> bool:
    """One site's average is its own value, unless the server does more with that tensor."""
    steps = type(learner).server_step is not Learner.server_step
    return not any(steps or learner.is_increment(name) for name in extra_names)


def _without_partner(shapes: dict[int, tuple[int, ...]]) -> set[int]:
    """The sites whose tensor no other that shares it covers. A wider one covers a narrower one."""
    sharing = dict(shapes)

    def is_covered(site: int) -> bool:
        others = (shape for other, shape in sharing.items() if other != site)
        return any(all(map(ge, shape, sharing[site])) for shape in others)

    while uncovered := [site for site in sharing if not is_covered(site)]:
        for site in uncovered:
            del sharing[site]
    return shapes.keys() - sharing.keys()


def _keeping(blueprint: Blueprint, names: list[str]) -> Blueprint:
    keep_local = (*blueprint.training.keep_local, *map(entry_for, names))
    training = blueprint.training.model_copy(update={"keep_local": keep_local})
    return blueprint.model_copy(update={"training": training})
