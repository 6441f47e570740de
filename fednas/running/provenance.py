"""What a run is made from: its settings, the content of its inputs, and the software."""

import hashlib
import inspect
import os
import sys
from dataclasses import replace
from typing import Any

import torch

from fednas.config.settings import Settings
from fednas.models.space import is_own
from fednas.options import locate
from fednas.planning.plan import Plan
from fednas.store.identity import Identity, flattened

# Raise a device's number with every change to what the built-in code computes there, rounding
# included. A run that began with another number then warns, and gives no head start.
NUMERICS = {"cpu": 2, "cuda": 2, "mps": 2}
LIBRARIES = {"fednas", "torch", "lightning", "pydantic", *sys.stdlib_module_names}


def of_settings(settings: Settings) -> Identity:
    config = settings.as_config()
    chosen = settings.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    return Identity(config, defaulted=frozenset(flattened(config).keys() - flattened(chosen)))


def of_plan(plan: Plan, device: torch.device) -> Identity:
    settings, decoding = plan.settings, plan.federation.images.pixels.decoding
    return replace(
        of_settings(settings),
        content={
            "data": plan.federation.fingerprint(),
            "genotype": _digest("\n".join(map(str, plan.given))),
            **({"pretrained weights": plan.pretrained.sha256} if plan.pretrained else {}),
        },
        environment={
            "device": device.type,
            "threads": str(settings.threads),
            "torch": str(torch.__version__),
            "numerics": str(NUMERICS[device.type]),
            **_own_code(settings),
            **({"decoding": str(decoding.version)} if decoding else {}),
        },
        totals=_totals(plan),
        noise_key=plan.noise_key,
        working_folder=os.getcwd() if _has_relative_paths(settings) else None,
    )


def _has_relative_paths(settings: Settings) -> bool:
    paths = settings.dataset.root, settings.pretrained, *getattr(settings.dataset, "images", ())
    return any(isinstance(p, str) and os.path.exists(p) and not os.path.isabs(p) for p in paths)


def _totals(plan: Plan) -> dict[str, list[str]]:
    """Whatever reads `Training.rounds` or `Training.progress` must be listed here."""
    settings = plan.settings
    cosine = ["schedule=cosine_rounds"] if settings.schedule == "cosine_rounds" else []
    totals = {}
    if plan.searches or not plan.retrains:
        sampled = settings.search.name == "sampled"
        totals["rounds"] = cosine + (["search=sampled's temperature"] if sampled else [])
    if plan.retrains:
        ramped = settings.retrain.ramp_drop_path and settings.retrain.drop_path > 0
        totals["retrain.rounds"] = cosine + (["retrain.ramp_drop_path"] if ramped else [])
    return totals


def _own_code(settings: Settings) -> dict[str, str]:
    """Checksums of the user's code. FedNAS's own counts by `NUMERICS`, so that files may move."""
    parts: dict[str, list[Any]] = {
        "learner code": [settings.baseline.learner_class],
        "server code": [type(settings.server)],
        "network code": [locate(settings.model.target), locate(settings.search.target)],
        "space code": [
            settings.space.space_class,
            settings.space.space_class.network,
            *map(locate, filter(is_own, settings.search.candidates)),
        ],
    }
    sources = {name: "".join(map(_source, code)) for name, code in parts.items()}
    return {name: _digest(source)[:12] for name, source in sources.items() if source}


def _source(code: Any) -> str:
    """The text of its module, and for a class of those that it inherits from, libraries apart."""
    sources = []
    for each in getattr(code, "__mro__", [code]):
        if each.__module__.partition(".")[0] not in LIBRARIES:
            try:
                sources.append(inspect.getsource(inspect.getmodule(each) or each))
            except (OSError, TypeError):  # defined in a notebook or at the prompt
                sources.append(getattr(each, "__qualname__", ""))
    return "".join(sources)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
