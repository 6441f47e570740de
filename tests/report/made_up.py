"""Run folders with made-up numbers, in the form that real runs have."""

import copy
import math
from functools import cache

import numpy as np
import yaml

from fednas.config import composed
from fednas.models.space import CELL_KINDS, EDGES, OPERATIONS
from fednas.spaces import genotype_text
from fednas.spaces.genotype import derive
from fednas.store.files import write_csv, write_json, write_text
from fednas.store.stored import StoredRun


@cache
def defaults(*overrides):
    return composed(overrides)


def config_with(changes, base=("mode=personalized",)):
    config = copy.deepcopy(defaults(*base))
    for dotted, value in changes.items():
        *groups, key = dotted.split(".")
        place = config
        for group in groups:
            place = place.setdefault(group, {})
        place[key] = value
    return config


def genotype(seed, noise=0.0, client=0):
    shape = len(CELL_KINDS), len(EDGES), len(OPERATIONS)
    own = noise * np.random.default_rng([seed, client]).random(shape)
    return genotype_text.to_json(derive(np.random.default_rng(seed).random(shape) + own))


def make_run(
    folder,
    baseline="fedavg",
    *,
    val=0.5,
    test=0.5,
    clients=("a", "b", "c"),
    classes=("cat", "dog"),
    results=None,
    config=None,
    **changes,
):
    """`changes` are settings, with __ for a dot. `val=None` makes a run that diverged."""
    model = {"fednas": "supernet", "random": "derived"}.get(baseline, "cnn")
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    config = config or config_with({"baseline.name": baseline, "model.name": model} | changes)
    seed, mode = config["seed"], config["mode"]["name"]
    personalized = mode in ("personalized", "transfer")
    searched = config["model"]["name"] == "supernet" and not config["genotype"]
    random = np.random.default_rng([seed, round(1000 * test)])
    scores = (test + 0.08 * random.standard_normal(len(clients))).clip(0, 1)
    own = [
        {"id": name, "train": 70, "val": 10, "test": 20}
        | ({"test_accuracy": scores[at]} if personalized else {})
        | ({"genotype": genotype(seed, 0.1, at)} if personalized and searched else {})
        for at, name in enumerate(clients)
    ]
    sent = {"local": 0, "fednas": 10**6}.get(baseline, 5 * 10**6)
    rows = list(_metrics(config, searched, val or 0, test, sent, random))
    ended = val is not None
    content = {
        "format": 1,
        "status": "finished" if ended else "diverged",
        "rounds": config["rounds"],
        "selected_round": config["rounds"] if ended else None,
        "selected_by": config["select"],
        "val_accuracy": val,
        "test_accuracy": test if ended else None,
        "optimistic_test_accuracy": test + 0.01,
        "classes": list(classes),
        "class_recall": [test] * len(classes),
        "clients": own,
        "seconds": 90.0,
        "bytes_up": sent * len(rows),
        "bytes_down": sent * len(rows),
        "state_sha256": f"state of {folder.name}",
        "data_sha256": "data",
        "splits_sha256": f"splits {seed}",
        "model": config["model"]["name"],
        "parameters": 1_930_618,
        "macs": 288_000_000,
        "genotype": genotype(seed) if searched else None,
    } | ({"test_worst_tenth": test - 0.1} if personalized else {})
    write_text(folder / "config.yaml", yaml.safe_dump(config))
    write_json(folder / "run.json", {"format": 1})
    write_json(folder / "results.json", content | (results or {}))
    names = list(dict.fromkeys(name for row in rows for name in row))
    write_csv(folder / "metrics.csv", [names, *([row.get(n) for n in names] for row in rows)])
    shares = np.random.default_rng(seed).dirichlet([3 / len(classes)] * len(classes), len(clients))
    counts = (shares * random.integers(100, 3000, (len(clients), 1))).astype(int).tolist()
    held = ([name, *row] for name, row in zip(clients, counts, strict=True))
    write_csv(folder / "partition.csv", [["client", *classes], *held])
    return StoredRun(folder)


def _metrics(config, searched, val, test, sent, random):
    phases = {"search" if searched else "train": config["rounds"]}
    if searched and config["mode"]["name"] != "personalized":
        phases["retrain"] = config["retrain"]["rounds"]
    drift = random.standard_normal((len(CELL_KINDS), len(OPERATIONS)))
    for phase, rounds in phases.items():
        for round in range(1, rounds + 1):
            row = {"phase": phase, "round": round, "bytes_up": sent, "bytes_down": sent}
            if round % config["eval_every"] == 0:
                progress = (1 - math.exp(-6 * round / rounds)) / (1 - math.exp(-6))
                row["val_accuracy"] = val * progress
                if phase == list(phases)[-1]:
                    row["test_accuracy"] = test * progress
            if phase == "search":
                weights = np.exp(0.4 * drift * round / rounds)
                for kind, its in zip(CELL_KINDS, weights, strict=True):
                    row |= {
                        f"{kind}/{o}": w for o, w in zip(OPERATIONS, its / its.sum(), strict=True)
                    }
            yield row
