"""Labels that tell rows and tables apart, and no more than that takes."""

import hashlib
import json
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any

from fednas.report.method import Method
from fednas.report.trial import CONTENT, Trial
from fednas.store.identity import NEUTRAL

BASELINES = {  # in the order of their rows
    "fednas": "FedNAS",
    "fedavg": "FedAvg",
    "ditto": "Ditto",
    "perfedavg": "Per-FedAvg",
    "maml": "MAML",
    "scaffold": "SCAFFOLD",
    "fedrep": "FedRep",
    "local": "Local",
    "random": "Random genotype",
}
DATASETS = {"cifar10": "CIFAR-10", "digits": "Digits"} | dict.fromkeys(
    ("folder", "table", "npz"), "Own data"
)
PARTITIONS = {"lda": "LDA", "iid": "IID", "label_skew": "label skew", "paper": "the paper's"}
UNSET = "unset"


def name(trial: Trial, omitted: Container[str] = ()) -> str:
    """What the method is, whichever others stand beside it. Privacy is not part of it."""
    settings = trial.settings
    baseline = settings["baseline.name"]
    base = BASELINES.get(baseline, baseline)
    if settings["mode.name"] == "transfer":
        shared = settings.get("retrain.share_weights", True)
        base = f"{base} transfer, {'shared weights' if shared else 'each alone'}"
    elif "search.pick" in settings:
        base = f"Control: {settings['search.pick']}"
    elif settings["genotype"]:
        genotype = _genotype_name(trial)
        searcher = settings["model.name"] == "supernet"
        base = f"{genotype} retrained" if searcher else f"{base} on {genotype}"
    elif baseline == "fedavg" and trial.personalized and settings.get("adapt_epochs"):
        base += " + adaptation"
    details = ", ".join(detail for detail in _details(trial) if detail not in omitted)
    return f"{base} ({details})" if details else base


def _details(trial: Trial) -> Iterator[str]:
    settings = trial.settings
    if trial.picks_networks and "search.pick" not in settings:
        yield "evolution"
    if "space.name" in settings and trial.results["model"] == "derived":
        yield _assignment("space.name", settings)
    if "pretrained" in settings:
        yield "pretrained" + ", frozen" * ("freeze_backbone" in settings)
    if trial.searches and not trial.retrains:
        yield "adapted supernet" if settings.get("adapt_epochs") else "supernet"
    if trial.searches and settings["search.name"] != "dense":
        yield f"{settings['search.name']} search"
    if trial.searches and settings["alpha_lr"] == 0:
        yield "α frozen"
    if settings.get("privacy.local_alpha"):
        yield "α kept on clients"
    if settings["genotype"] and settings["mode.name"] == "transfer":
        yield f"from {_genotype_name(trial)}"
    for key in ("server.name", "keep_local", "proximal", "optimizer"):
        if key in settings:  # which holds no key at its neutral value
            yield _assignment(key, settings)
    if settings.get("baseline.hessian_free"):
        yield "Hessian-free"


def _genotype_name(trial: Trial) -> str:
    given = trial.settings["genotype"]
    if "Genotype(" in given or given.lstrip().startswith("{"):
        return f"Genotype {trial.method_settings[CONTENT]}"
    path = PureWindowsPath(given)  # reads both kinds of separator
    return (path.parent.name if path.stem in ("genotype", "results") else "") or path.name or given


def label_and_sort(methods: list[Method]) -> None:
    methods.sort(key=_place)
    shared = set.intersection(*(set(_details(each.typical)) for each in methods))
    omitted = {detail for detail in shared if "=" in detail and len(methods) > 1}
    names = [
        name(each.typical, omitted)
        + ("" if (e := each.mean("epsilon")) is None else f", ε = {e:.3g}")
        for each in methods
    ]
    labels = told_apart(names, [method.first.method_settings for method in methods])
    for method, label in zip(methods, labels, strict=True):
        method.label = label


def _place(method: Method) -> tuple[Any, ...]:
    trial, order = method.first, list(BASELINES)
    baseline = trial.settings["baseline.name"]
    rank = order.index(baseline) if baseline in order else len(order)
    numbers = [value for value in trial.method_settings.values() if isinstance(value, int | float)]
    kind = rank, trial.settings["mode.name"], bool(trial.settings["genotype"])
    is_control = "search.pick" in trial.settings
    plainness = is_control, len(list(_details(trial)))
    return *kind, *plainness, name(trial), -(method.mean("epsilon") or 1e9), numbers


def setting(trial: Trial) -> str:
    dataset, partition = trial.settings["dataset.name"], trial.settings["partition.name"]
    detail = trial.settings.get("partition.alpha", trial.settings.get("partition.classes"))
    return (
        f"{DATASETS.get(dataset, dataset)} ({_images(trial)}), "
        f"{'personalized' if trial.personalized else 'global'}: "
        f"{len(trial.results['clients']):,} clients, {PARTITIONS.get(partition, partition)} "
        f"partition{'' if detail is None else f' ({detail})'}"
    )


def _images(trial: Trial) -> str:
    count = sum(client["train"] for client in trial.results["clients"])
    size = trial.results.get("image_size") or trial.settings.get("dataset.image_size")
    sides = dict.fromkeys(size if isinstance(size, list) else [size])
    return f"{count:,} training images" + f" of {'×'.join(map(str, sides))} px" * bool(size)


def titles(tables: Sequence[Sequence[Trial]]) -> list[str]:
    def facts(trials: Sequence[Trial]) -> dict[str, Any]:
        settings, groups = trials[0].method_settings, ("dataset.", "partition.")
        splits = sorted({trial.results["splits_sha256"] for trial in trials})
        return {key: value for key, value in settings.items() if key.startswith(groups)} | {
            "data": trials[0].results["data_sha256"][:8],
            "seeds": sorted({trial.seed for trial in trials}),
            "splits": hashlib.sha256("".join(splits).encode()).hexdigest()[:8],
        }

    return told_apart([setting(each[0]) for each in tables], [facts(each) for each in tables])


def told_apart(names: Sequence[str], facts: Sequence[Mapping[str, Any]]) -> list[str]:
    """Add `key=value` to equal names, for each key that separates some that were still equal."""
    labels = list(names)
    for shared in set(names):
        alike = [at for at, each in enumerate(names) if each == shared]
        for key in differing([facts[at] for at in alike]):
            longer = {at: f"{labels[at]}, {_assignment(key, facts[at])}" for at in alike}
            if len(set(longer.values())) > len({labels[at] for at in alike}):
                labels = [longer.get(at, label) for at, label in enumerate(labels)]
    return labels


def differing(facts: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys whose values differ. Choices of a group come first, and their classes last."""
    keys = dict.fromkeys(key for each in facts for key in each)
    varied = (key for key in keys if len({value_text(each, key) for each in facts}) > 1)
    return sorted(varied, key=lambda key: key.endswith("._target_") - key.endswith(".name"))


def value_text(facts: Mapping[str, Any], key: str) -> str:
    value = facts.get(key, NEUTRAL.get(key, UNSET))
    if isinstance(value, list):
        return f"[{','.join(map(str, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def _assignment(key: str, facts: Mapping[str, Any]) -> str:
    return f"{key.removesuffix('.name')}={value_text(facts, key)}"
