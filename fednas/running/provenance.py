"""What a run is made from: its settings, the content of its inputs, and the software."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import replace

import torch

from fednas.config.settings import Settings
from fednas.planning.origin import ORIGINS
from fednas.planning.plan import Plan
from fednas.planning.stored import targets
from fednas.running.own_code import checksum_of
from fednas.site.origin import Origin
from fednas.store import migrate
from fednas.store.identity import FREE, Identity

# Raise these with every change to what the built-in code computes, rounding included. A run that
# began with another number then warns. The others are for runs that use keep_better, and for
# those that solve heads or use LoRA.
NUMERICS, KEEP_BETTER_NUMERICS, HEAD_NUMERICS = 2, 3, 4


def of_settings(settings: Settings) -> Identity:
    """All that is known before the data is read. A reader and a partition count by that data."""
    config, dataset = settings.as_config(), settings.dataset
    computing = {key: config[key] for key in config.keys() - {*FREE, "dataset", "partition"}}
    paths = dataset.root, settings.pretrained, settings.genotype, *getattr(dataset, "images", ())
    relative = any(isinstance(p, str) and os.path.exists(p) and not os.path.isabs(p) for p in paths)
    return Identity(
        config,
        code=checksum_of(targets(computing)),
        released_code=migrate.released_code(settings),
        working_folder=os.getcwd() if relative else None,
    )


def completed(
    identity: Identity, plan: Plan, device: torch.device, origins: Mapping[str, list[Origin]]
) -> Identity:
    settings, weights = plan.settings, plan.recipe.start.pretrained
    has_heads = settings.closed_form_head or settings.picks_networks
    numerics = KEEP_BETTER_NUMERICS if settings.keep_better else NUMERICS
    if has_heads or settings.tuning == "lora":
        numerics = HEAD_NUMERICS
    revisions = (
        {str(weights.architecture): weights.revision} if weights and weights.revision else {}
    )
    return replace(
        identity,
        content={
            "data": plan.roster.facts["splits_sha256"],
            "genotype": hashlib.sha256("\n".join(map(str, plan.given)).encode()).hexdigest(),
            **({"pretrained weights": weights.sha256} if weights else {}),
        },
        environment={
            "device": device.type,
            "threads": str(settings.threads),
            "torch": str(torch.__version__),
            "numerics": str(numerics),
            "decoding": str(settings.dataset.version),
        },
        totals={each.rounds_key: each.stretched for each in plan.stages if each.rounds_key},
        noise_key=plan.noise_key,
        revisions=revisions,
        origin={key: ORIGINS.dump_python(x, mode="json") for key, x in origins.items() if x},
    )
