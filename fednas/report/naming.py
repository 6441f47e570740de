"""Makes the labels of a report's rows and the titles of its tables, as short as keeps them apart.

A trial is one stored run, and a method is the trials that make one row. Settings are flat
dictionaries with dotted keys. A genotype describes a network's architecture, α is the architecture
weights of a DARTS search, and ε is the budget of differential privacy.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from fednas.report.method_runs import MethodRuns
from fednas.report.score_names import BALANCED
from fednas.report.trial import GENOTYPE_CHECKSUM, Trial
from fednas.store.identity import NEUTRAL, checksum  # NEUTRAL: defaults of keys that old runs lack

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
# Fine-tuning on each client is no part of these methods, so a label says where it was added.
WITHOUT_ADAPTATION = ("fedavg", "fedprox", "fedper", "fedbn")
OWN_DATA = "Own data"
DATASETS = {
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "digits": "Digits",
    "folder": OWN_DATA,
    "table": OWN_DATA,
    "npz": OWN_DATA,
}
PARTITIONS = {
    "lda": "LDA",
    "auto": "LDA",
    "iid": "IID",
    "label_skew": "label skew",
    "paper": "the paper's partition",
}


class Problem(NamedTuple):
    """The words in a title that say what a run was asked to learn."""

    dataset: str
    mode: str  # "personalized" or "global"
    client_count: str  # such as "4 sites"
    partition: str  # such as "LDA 0.5", or empty


def method_name(trial: Trial) -> str:
    """Name a trial's method, such as "FedNAS (supernet, α frozen)", without its privacy."""
    name, variants = _base_name(trial), ", ".join(_variants(trial))
    return f"{name} ({variants})" if variants else name


def _base_name(trial: Trial) -> str:
    """Name a trial's method without its variants, such as "FedAvg + adaptation"."""
    settings = trial.settings
    baseline = settings["baseline.name"]
    name = BASELINES.get(baseline, baseline)
    if settings["mode.name"] == "transfer":
        shares_weights = settings.get("retrain.share_weights", True)
        return f"{name} transfer, {'shared weights' if shares_weights else 'each alone'}"
    if "search.pick" in settings:
        return f"Control: {settings['search.pick']}"
    if settings["genotype"] and settings["model.name"] == "supernet":
        return f"{_genotype_name(trial)} retrained"
    if settings["genotype"]:
        return f"{name} on {_genotype_name(trial)}"
    if baseline in WITHOUT_ADAPTATION and trial.personalized and settings.get("adapt_epochs"):
        return f"{name} + adaptation"
    return name


def _variants(trial: Trial) -> Iterator[str]:
    """Yield a few words for each way in which a trial departs from its plain method."""
    settings = trial.settings
    if "pretrained" in settings:
        yield "pretrained, frozen" if "freeze_backbone" in settings else "pretrained"
    if trial.scores_supernet:
        yield "adapted supernet" if settings.get("adapt_epochs") else "supernet"
    if trial.trains_alpha and settings["search.name"] != "dense":
        yield f"{settings['search.name']} search"
    if trial.trains_alpha and settings["alpha_lr"] == 0:
        yield "α frozen"
    if settings.get("privacy.local_alpha"):
        yield "α kept on clients"
    if settings["genotype"] and settings["mode.name"] == "transfer":
        yield f"from {_genotype_name(trial)}"
    if "space.name" in settings and trial.results["model"] == "derived":
        yield _setting_text(settings, "space.name")
    for key in ("server.name", "keep_local"):
        if key in settings:
            yield _setting_text(settings, key)
    if settings.get("proximal") and settings["baseline.name"] != "fedprox":
        yield "proximal"
    if settings.get("baseline.hessian_free"):
        yield "Hessian-free"


def _genotype_name(trial: Trial) -> str:
    """Name the genotype that a trial was given: by its file or folder, or else by a checksum."""
    source = trial.settings["genotype"]
    is_written_out = "Genotype(" in source or source.lstrip().startswith("{")
    if is_written_out:
        return f"Genotype {trial.method_settings[GENOTYPE_CHECKSUM]}"
    path = PureWindowsPath(source)  # reads both kinds of separator
    if path.stem in ("genotype", "results") and path.parent.name:  # as in every run's folder
        return path.parent.name
    return path.name or source


def label_and_sort(tables: Sequence[list[MethodRuns]]) -> None:
    """Sort each table's rows in place, and set each row's `label`.

    A method gets the same label in all tables, so that the summary table can give it one row.

    Args:
        tables: The rows of each of the report's comparisons.
    """
    methods: list[MethodRuns] = []
    table_numbers = []
    for number, table in enumerate(tables):
        table.sort(key=row_order)
        methods += table
        table_numbers += [number] * len(table)
    names = [
        (_label_setting(method) or method_name(method.typical)) + _epsilon_suffix(method)
        for method in methods
    ]
    settings = [
        method.first.method_settings | {"data": method.first.results["data_sha256"][:8]}
        for method in methods
    ]
    for method, label in zip(methods, disambiguate(names, settings, table_numbers), strict=True):
        method.label = label


def _label_setting(method: MethodRuns) -> str:
    """Return what the user called the method's runs with `label=`, or "" if nothing."""
    labels = (trial.run.config.get("label") for trial in method.trials)
    return " / ".join(dict.fromkeys(str(label) for label in labels if label is not None))


def _epsilon_suffix(method: MethodRuns) -> str:
    """Return the end of a private method's label, such as ", ε = 6.58", or "" without privacy."""
    words = {"epsilon": "ε", "nominal_epsilon": "nominal ε"}
    return "".join(f", {words[kind]} = {value:.3g}" for kind, value in method.privacy.items())


def row_order(method: MethodRuns) -> tuple[Any, ...]:
    """Return the key that sorts rows: by `BASELINES`, with plain methods before their variants."""
    trial = method.first
    settings, baselines = trial.settings, list(BASELINES)
    baseline = settings["baseline.name"]
    return (
        baselines.index(baseline) if baseline in baselines else len(baselines),
        settings["mode.name"],
        bool(settings["genotype"]),
        "search.pick" in settings,  # a search comes before its controls
        len(list(_variants(trial))),
        method_name(trial),
        -max(method.privacy.values(), default=1e9),  # from no privacy to the most
        [value for value in trial.method_settings.values() if isinstance(value, int | float)],
    )


def describe_clients(trial: Trial) -> tuple[str, str]:
    """Say how many clients a trial has and how they were made, as ("8 clients", "LDA 0.5")."""
    client_count = len(trial.clients)
    if trial.has_natural_clients:
        site_count = len(set(map(trial.site_of, trial.clients)))
        sites = f"{site_count:,} sites" if site_count > 1 else f"{site_count} site"
        return sites, f"split into {client_count:,} clients" if client_count > site_count else ""
    name = trial.settings["partition.name"]
    partition = PARTITIONS.get(name, name)
    parameter = trial.settings.get("partition.alpha", trial.settings.get("partition.classes"))
    return f"{client_count:,} clients", f"{partition} {parameter}" if parameter else partition


def describe_problem(trial: Trial) -> Problem:
    """Describe a trial's dataset, mode and clients. A user's data is named after its folder."""
    reader = trial.settings["dataset.name"]
    dataset = DATASETS.get(reader, reader)
    if dataset == OWN_DATA and (root := trial.settings.get("dataset.root")):
        dataset = PureWindowsPath(str(root)).name or dataset
    mode = "personalized" if trial.personalized else "global"
    return Problem(dataset, mode, *describe_clients(trial))


def image_size(trial: Trial) -> str | None:
    """Format the size of a trial's images in pixels, as "96" or "64×96". None if unknown."""
    size = trial.results.get("image_size") or trial.settings.get("dataset.image_size")
    if not size:
        return None
    sides = size if isinstance(size, list) else [size]
    return "×".join(map(str, dict.fromkeys(sides)))


def _title(trials: Sequence[Trial]) -> str:
    """Title a table, such as "Digits (900 training images of 8 px), global: 4 clients, IID"."""
    problem = describe_problem(trials[0])
    image_counts = {
        sum(client["train"] for client in trial.clients.values())
        for trial in trials
        if trial.seed == trials[0].seed
    }
    images = " or ".join(f"{count:,}" for count in sorted(image_counts)) + " training images"
    if sizes := dict.fromkeys(filter(None, map(image_size, trials))):
        images += f" of {' or '.join(sizes)} px"
    clients = ", ".join(filter(None, (problem.client_count, problem.partition)))
    return f"{problem.dataset} ({images}), {problem.mode}: {clients}"


def make_titles(tables: Sequence[Sequence[Trial]]) -> Iterator[tuple[str, str]]:
    """Make each table's full title, and a short heading with only what the tables differ in.

    Args:
        tables: All trials of each of the report's comparisons.
    """
    descriptions = []
    for trials in tables:
        is_balanced = any(trial.measure == BALANCED for trial in trials)
        descriptions.append((*describe_problem(trials[0]), "balanced" if is_balanced else ""))
    differs = [len(set(words)) > 1 for words in zip(*descriptions, strict=True)]
    headings = []
    for words in descriptions:
        telling = [word for word, is_telling in zip(words, differs, strict=True) if is_telling]
        headings.append(", ".join(filter(None, telling)) or words[0])

    settings = [_data_settings(trials) for trials in tables]
    titles = [_title(trials) for trials in tables]
    return zip(disambiguate(titles, settings), disambiguate(headings, settings), strict=True)


def _data_settings(trials: Sequence[Trial]) -> dict[str, Any]:
    """Collect what may tell one table of trials from another: its data, seeds and splits."""
    settings = trials[0].method_settings
    return {
        **{key: settings[key] for key in settings if key.startswith(("dataset.", "partition."))},
        "data": trials[0].results["data_sha256"][:8],
        "seeds": sorted({trial.seed for trial in trials}),
        "splits": checksum(str(sorted({trial.results["splits_sha256"] for trial in trials}))),
    }


def disambiguate(
    names: Sequence[str], settings: Sequence[Mapping[str, Any]], groups: Sequence[int] = ()
) -> list[str]:
    """Make equal names distinct, by appending ", key=value" for the settings that separate them.

    Args:
        names: A name for each item, such as a row.
        settings: Each item's settings.
        groups: The number of each item's group. Equal names in different groups may stay equal.
            By default, all items are in one group.
    """

    def count_distinct(labels: Sequence[str]) -> int:
        return len(set(zip_longest(labels, groups)))

    labels = list(names)
    for name in dict.fromkeys(names):
        namesakes = [index for index, other in enumerate(names) if other == name]
        for key in differing_keys([settings[index] for index in namesakes]):
            longer = labels.copy()
            for index in namesakes:
                longer[index] += f", {_setting_text(settings[index], key)}"
            if count_distinct(longer) > count_distinct(labels):
                labels = longer
    return labels


def differing_keys(all_settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """List the keys whose values differ among several dictionaries of settings.

    The names of choices, such as "model.name", come first, and their class paths last.
    """
    keys = dict.fromkeys(key for settings in all_settings for key in settings)
    differing = [
        key for key in keys if len({value_text(settings, key) for settings in all_settings}) > 1
    ]
    return sorted(differing, key=lambda key: (key.endswith("._target_"), not key.endswith(".name")))


def value_text(settings: Mapping[str, Any], key: str) -> str:
    """Format a setting's value as on the command line. One with no value or default is "unset"."""
    value = settings.get(key, NEUTRAL.get(key, "unset"))
    if isinstance(value, list):
        return f"[{','.join(map(str, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def _setting_text(settings: Mapping[str, Any], key: str) -> str:
    """Format one setting as on the command line, such as "model=cnn" for the key "model.name"."""
    return f"{key.removesuffix('.name')}={value_text(settings, key)}"
