"""What a run is made from: its settings, the content of its inputs, and the software."""

import hashlib
import os
from collections.abc import Mapping
from typing import Any

import torch

from fednas.config.settings import Settings
from fednas.models.space import is_own
from fednas.options import locate
from fednas.planning.plan import Plan
from fednas.planning.stored import targets
from fednas.running.own_code import checksum_of
from fednas.site.origin import Origin
from fednas.store import migrate
from fednas.store.identity import FREE, Identity

# Raise these with every change to what the built-in code computes, rounding included. A run that
# began with another number then warns. The second is for runs that solve heads or use keep_better.
NUMERICS, HEAD_NUMERICS = 2, 3


def identity_of(plan: Plan, device: torch.device, origins: Mapping[str, list[Origin]]) -> Identity:
    settings, weights = plan.settings, plan.first_handover.pretrained
    has_heads = settings.closed_form_head or settings.keep_better or plan.budgets
    code, aliases = own_code(settings)
    return Identity(
        settings.as_config(),
        content={
            "data": plan.roster.facts["splits_sha256"],
            "genotype": hashlib.sha256("\n".join(map(str, plan.given)).encode()).hexdigest(),
            **({"pretrained weights": weights.sha256} if weights else {}),
        },
        environment={
            "device": device.type,
            "threads": str(settings.threads),
            "torch": str(torch.__version__),
            "numerics": str(HEAD_NUMERICS if has_heads else NUMERICS),
            "decoding": str(settings.dataset.version),
        },
        totals={each.rounds_key: each.stretched for each in plan.stages if each.rounds_key},
        code=code,
        aliases=aliases,
        noise_key=plan.noise_key,
        origin={
            key: [x.model_dump(mode="json") for x in each] for key, each in origins.items() if each
        },
        working_folder=os.getcwd() if _has_relative_paths(settings) else None,
    )


def own_code(settings: Settings) -> tuple[str, tuple[str, ...]]:
    """A checksum of the user's code, with those that stored runs may have for it.

    A reader and a partition count by the data that they give.
    """
    config = settings.as_config()
    computing = {key: config[key] for key in config.keys() - {*FREE, "dataset", "partition"}}
    space, operations = settings.space.space_class, filter(is_own, settings.search.candidates)
    parts: dict[str, list[Any]] = {
        "learner code": [settings.baseline.learner_class],
        "server code": [type(settings.server)],
        "network code": [locate(settings.model.target), locate(settings.search.target)],
        "space code": [space, space.network, *map(locate, operations)],
    }
    return checksum_of(map(locate, sorted(targets(computing)))), (migrate.released_code(parts),)


def _has_relative_paths(settings: Settings) -> bool:
    dataset = settings.dataset
    paths = dataset.root, settings.pretrained, settings.genotype, *getattr(dataset, "images", ())
    return any(isinstance(p, str) and os.path.exists(p) and not os.path.isabs(p) for p in paths)
