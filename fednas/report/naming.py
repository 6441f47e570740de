"""Labels that tell rows and tables apart, and no more than that takes."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import PureWindowsPath
from typing import Any

from fednas.report.method import Method
from fednas.report.trial import BALANCED, CONTENT, Trial
from fednas.store.identity import NEUTRAL, checksum

BASELINES = {  # in the order of their rows
    "fednas": "FedNAS",
    "fedavg": "FedAvg",
    "fedprox": "FedProx",
    "fedper": "FedPer",
    "fedbn": "FedBN",
    "ditto": "Ditto",
    "perfedavg": "Per-FedAvg",
    "maml": "MAML",
    "scaffold": "SCAFFOLD",
    "fedrep": "FedRep",
    "fedbabu": "FedBABU",
    "fedrod": "FedRoD",
    "fedproto": "FedProto",
    "fedala": "FedALA",
    "feddbe": "FedDBE",
    "local": "Local",
    "random": "Random genotype",
}
# Fine-tuning is no part of these methods, so a row says where it was added.
WITHOUT_ADAPTATION = ("fedavg", "fedprox", "fedper", "fedbn")
DATASETS = {"cifar10": "CIFAR-10", "cifar100": "CIFAR-100", "digits": "Digits"} | dict.fromkeys(
    ("folder", "table", "npz"), "Own data"
)
PARTITIONS = {"lda": "LDA", "auto": "LDA", "iid": "IID", "label_skew": "label skew"}
PARTITIONS["paper"] = "the paper's partition"


def name(trial: Trial) -> str:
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
    elif baseline in WITHOUT_ADAPTATION and trial.personalized and settings.get("adapt_epochs"):
        base += " + adaptation"
    details = ", ".join(_details(trial))
    return f"{base} ({details})" if details else base


def _details(trial: Trial) -> Iterator[str]:
    settings = trial.settings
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
    for key in ("space.name", "server.name", "keep_local"):
        if key in settings and (key != "space.name" or trial.results["model"] == "derived"):
            yield _assignment(key, settings)
    if settings.get("proximal") and settings["baseline.name"] != "fedprox":
        yield "proximal"
    if settings.get("baseline.hessian_free"):
        yield "Hessian-free"


def _genotype_name(trial: Trial) -> str:
    given = trial.settings["genotype"]
    if "Genotype(" in given or given.lstrip().startswith("{"):
        return f"Genotype {trial.method_settings[CONTENT]}"
    path = PureWindowsPath(given)  # reads both kinds of separator
    return (path.parent.name if path.stem in ("genotype", "results") else "") or path.name or given


def label_and_sort(tables: Sequence[list[Method]]) -> None:
    """A method has one label in all tables, so that the summary can give it one row."""
    for table in tables:
        table.sort(key=place)
    homes, methods = zip(*((n, m) for n, table in enumerate(tables) for m in table), strict=True)
    names = [(_users_label(each) or name(each.typical)) + _epsilon(each) for each in methods]
    facts = [
        m.first.method_settings | {"data": m.first.results["data_sha256"][:8]} for m in methods
    ]
    for method, label in zip(methods, told_apart(names, facts, homes), strict=True):
        method.label = label


def _users_label(method: Method) -> str:
    """What `label` calls the row's runs, or nothing if none has one."""
    labels = (trial.run.config.get("label") for trial in method.trials)
    return " / ".join(dict.fromkeys(str(label) for label in labels if label is not None))


def _epsilon(method: Method) -> str:
    words = {"epsilon": "ε", "nominal_epsilon": "nominal ε"}
    return "".join(f", {words[kind]} = {value:.3g}" for kind, value in method.privacy.items())


def place(method: Method) -> tuple[Any, ...]:
    trial, order = method.first, list(BASELINES)
    baseline = trial.settings["baseline.name"]
    rank = order.index(baseline) if baseline in order else len(order)
    numbers = [value for value in trial.method_settings.values() if isinstance(value, int | float)]
    kind = rank, trial.settings["mode.name"], bool(trial.settings["genotype"])
    plainness = "search.pick" in trial.settings, len(list(_details(trial)))
    return *kind, *plainness, name(trial), -max(method.privacy.values(), default=1e9), numbers


def clients(trial: Trial) -> tuple[str, str]:
    """How many there are, and where they come from."""
    count, partition = len(trial.clients), trial.settings["partition.name"]
    if trial.natural:
        sites = len(set(map(trial.site_of, trial.clients)))
        return f"{sites:,} site{'s' * (sites > 1)}", f"split into {count:,} clients" * (
            count > sites
        )
    detail = trial.settings.get("partition.alpha", trial.settings.get("partition.classes"))
    return f"{count:,} clients", f"{PARTITIONS.get(partition, partition)} {detail or ''}".strip()


def setting(trials: Sequence[Trial]) -> tuple[str, ...]:
    first = trials[0]
    dataset = DATASETS.get(first.settings["dataset.name"], first.settings["dataset.name"])
    if dataset == "Own data" and (root := first.settings.get("dataset.root")):
        dataset = PureWindowsPath(str(root)).name or dataset
    return dataset, "personalized" if first.personalized else "global", *clients(first)


def image_size(trial: Trial) -> str | None:
    size = trial.results.get("image_size") or trial.settings.get("dataset.image_size")
    return size and "×".join(map(str, dict.fromkeys(size if isinstance(size, list) else [size])))


def _title(trials: Sequence[Trial]) -> str:
    dataset, mode, *who = setting(trials)
    first = [trial for trial in trials if trial.seed == trials[0].seed]
    counts = sorted({sum(client["train"] for client in t.clients.values()) for t in first})
    images = " or ".join(f"{count:,}" for count in counts) + " training images"
    sizes = " or ".join(dict.fromkeys(filter(None, map(image_size, trials))))
    images += f" of {sizes} px" * bool(sizes)
    return f"{dataset} ({images}), {mode}: {', '.join(filter(None, who))}"


def titles(tables: Sequence[Sequence[Trial]]) -> Iterator[tuple[str, str]]:
    """Each table's title, and a short heading that has only what the tables differ in."""
    facts = [
        {
            k: v
            for k, v in each[0].method_settings.items()
            if k.startswith(("dataset.", "partition."))
        }
        | {"data": each[0].results["data_sha256"][:8], "seeds": sorted({t.seed for t in each})}
        | {"splits": checksum(str(sorted({trial.results["splits_sha256"] for trial in each})))}
        for each in tables
    ]
    parts = [
        (*setting(each), "balanced" * any(trial.measure == BALANCED for trial in each))
        for each in tables
    ]
    varied = [at for at, values in enumerate(zip(*parts, strict=True)) if len(set(values)) > 1]
    headings = [", ".join(each[at] for at in varied if each[at]) or each[0] for each in parts]
    return zip(
        told_apart(list(map(_title, tables)), facts), told_apart(headings, facts), strict=True
    )


def told_apart(
    names: Sequence[str], facts: Sequence[Mapping[str, Any]], homes: Sequence[int] = ()
) -> list[str]:
    """Add `key=value` to equal names, for each key that separates some that share a home."""

    def distinct(labels: Sequence[str]) -> int:
        return len(set(zip_longest(labels, homes)))

    labels = list(names)
    for shared in dict.fromkeys(names):
        for key in differing(
            [its for each, its in zip(names, facts, strict=True) if each == shared]
        ):
            longer = [
                f"{label}, {_assignment(key, its)}" if each == shared else label
                for each, its, label in zip(names, facts, labels, strict=True)
            ]
            labels = max(labels, longer, key=distinct)
    return labels


def differing(facts: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys whose values differ. Choices of a group come first, and their classes last."""
    keys = dict.fromkeys(key for each in facts for key in each)
    varied = (key for key in keys if len({value_text(each, key) for each in facts}) > 1)
    return sorted(varied, key=lambda key: key.endswith("._target_") - key.endswith(".name"))


def value_text(facts: Mapping[str, Any], key: str) -> str:
    value = facts.get(key, NEUTRAL.get(key, "unset"))
    if isinstance(value, list):
        return f"[{','.join(map(str, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def _assignment(key: str, facts: Mapping[str, Any]) -> str:
    return f"{key.removesuffix('.name')}={value_text(facts, key)}"
