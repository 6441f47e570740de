"""What a run is made from: its settings, the content of its inputs, and the software."""

import hashlib
import inspect
from dataclasses import replace

import torch

from fednas.learners.supervised import Learner
from fednas.outputs.identity import Identity, flattened
from fednas.plan import Plan
from fednas.settings import Settings


def of_settings(settings: Settings) -> Identity:
    config = settings.as_config()
    chosen = settings.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    return Identity(config, defaulted=frozenset(flattened(config).keys() - flattened(chosen)))


def of_plan(plan: Plan, device: torch.device) -> Identity:
    settings = plan.settings
    return replace(
        of_settings(settings),
        content={
            "data": plan.federation.fingerprint(),
            "genotype": _digest("\n".join(map(str, plan.given))),
        },
        environment={
            "device": device.type,
            "threads": str(settings.threads),
            "torch": str(torch.__version__),
            "learner source": _digest(_source(settings.baseline.learner_class))[:12],
        },
        totals=_totals(plan),
    )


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


def _source(learner: type[Learner]) -> str:
    """The code of the learner's module and of those that it inherits from."""
    sources = []
    for ancestor in learner.__mro__:
        if issubclass(ancestor, Learner):
            try:
                sources.append(inspect.getsource(inspect.getmodule(ancestor) or ancestor))
            except (OSError, TypeError):  # defined in a notebook or at the prompt
                sources.append(ancestor.__qualname__)
    return "".join(sources)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
