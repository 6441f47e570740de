"""Build a run's `Identity`: the record of its settings, its inputs' checksums and its software.

The identity is stored in the run's folder. A later command is compared with it, to decide whether
that command continues the same run. A genotype is the description of a searched architecture.
"""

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

# Versions of what the built-in code computes. Raise them with every change to that, rounding
# included. A run that began with another number then warns that its bits may differ.
NUMERICS = 2
KEEP_BETTER_NUMERICS = 3  # for runs that use keep_better
HEAD_NUMERICS = 4  # for runs that solve closed-form heads or use LoRA


def identity_from_settings(settings: Settings) -> Identity:
    """Build the part of a run's identity that is known before its data is read."""
    config = settings.as_config()
    # The code that reads and partitions the data is not hashed, since the data itself is.
    hashed_keys = config.keys() - {*FREE, "dataset", "partition"}
    return Identity(
        config,
        code=checksum_of(targets({key: config[key] for key in hashed_keys})),
        released_code=migrate.released_code(settings),
        working_folder=os.getcwd() if _has_relative_path(settings) else None,
    )


def complete_identity(
    identity: Identity, plan: Plan, device: torch.device, origins: Mapping[str, list[Origin]]
) -> Identity:
    """Return the identity with the inputs' checksums and the software's versions added.

    Args:
        identity: The part that was known before the data was read.
        plan: The run's settings, clients and stages.
        device: The device that the run uses.
        origins: The data splits that a given genotype or given weights were trained on, under the
            keys "genotype" and "pretrained".
    """
    settings = plan.settings
    weights = plan.recipe.start.pretrained
    content = {
        "data": plan.roster.facts["splits_sha256"],
        "genotype": hashlib.sha256("\n".join(map(str, plan.named_genotypes)).encode()).hexdigest(),
    }
    revisions = {}
    if weights:
        content["pretrained weights"] = weights.sha256
        if weights.revision:
            revisions[str(weights.architecture)] = weights.revision
    return replace(
        identity,
        content=content,
        environment={
            "device": device.type,
            "threads": str(settings.threads),
            "torch": str(torch.__version__),
            "numerics": str(_numerics_version(settings)),
            "decoding": str(settings.dataset.version),
        },
        totals={
            stage.rounds_key: stage.round_schedules for stage in plan.stages if stage.rounds_key
        },
        noise_key=plan.noise_key,
        revisions=revisions,
        origin={
            key: ORIGINS.dump_python(splits, mode="json")
            for key, splits in origins.items()
            if splits
        },
    )


def _has_relative_path(settings: Settings) -> bool:
    """Tell whether the data, the weights or the genotype is given by an existing relative path."""
    dataset = settings.dataset
    paths = dataset.root, settings.pretrained, settings.genotype, *getattr(dataset, "images", ())
    return any(
        isinstance(path, str) and os.path.exists(path) and not os.path.isabs(path) for path in paths
    )


def _numerics_version(settings: Settings) -> int:
    """Return the version of the built-in computations that a run with these settings uses."""
    if settings.closed_form_head or settings.picks_networks or settings.tuning == "lora":
        return HEAD_NUMERICS
    return KEEP_BETTER_NUMERICS if settings.keep_better else NUMERICS
