"""Run folders with made-up numbers, in the form that real runs have."""

import copy
import math

import numpy as np
import yaml

from fednas.models.space import CELL_KINDS, EDGES, OPERATIONS
from fednas.report.comparison import compare
from fednas.spaces import genotype_text
from fednas.spaces.genotype import derive
from fednas.store.files import write_csv, write_json, write_text
from fednas.store.stored import StoredRun
from tests.support import composed


def config_with(changes, base=("mode=personalized",)):
    config = copy.deepcopy(composed(*base))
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
    balanced=None,
    clients=("a", "b", "c"),
    classes=("cat", "dog"),
    results=None,
    config=None,
    **changes,
):
    """`changes` are settings, with __ for a dot. `val=None` makes a run that diverged.

    `balanced` is a pair of validation and test scores. Each client has the run's own scores.
    """
    model = {"fednas": "supernet", "random": "derived"}.get(baseline, "cnn")
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    config = config or config_with({"baseline.name": baseline, "model.name": model} | changes)
    seed, mode = config["seed"], config["mode"]["name"]
    personalized = mode in ("personalized", "transfer")
    searched = config["model"]["name"] == "supernet" and not config["genotype"]
    random = np.random.default_rng([seed, round(1000 * test)])
    val_balanced, test_balanced = balanced or (val, test)
    scores = {"val_accuracy": val, "val_balanced_accuracy": val_balanced}
    scores |= {"test_accuracy": test, "test_balanced_accuracy": test_balanced}
    own = [
        {"id": name, "train": 700, "val": 100, "test": 2000}
        | (scores if personalized else {})
        | ({"genotype": genotype(seed, 0.1, at)} if personalized and searched else {})
        for at, name in enumerate(clients)
    ]
    sent = {"local": 0, "fednas": 10**6}.get(baseline, 5 * 10**6)
    rows = list(_metrics(config, searched, scores, sent, random))
    ended = val is not None
    content = {
        "format": 1,
        "status": "finished" if ended else "diverged",
        "rounds": config["rounds"],
        "selected_round": config["rounds"] if ended else None,
        "selected_by": config["select"],
        **(scores if ended else dict.fromkeys(scores)),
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
    write_text(folder / "config.yaml", yaml.dump(config, Dumper=yaml.CSafeDumper))
    write_json(folder / "run.json", {"format": 1})
    write_json(folder / "results.json", content | (results or {}))
    names = list(dict.fromkeys(name for row in rows for name in row))
    write_csv(folder / "metrics.csv", [names, *([row.get(n) for n in names] for row in rows)])
    shares = np.random.default_rng(seed).dirichlet([3 / len(classes)] * len(classes), len(clients))
    counts = (shares * random.integers(100, 3000, (len(clients), 1))).astype(int).tolist()
    held = ([name, *row] for name, row in zip(clients, counts, strict=True))
    write_csv(folder / "partition.csv", [["client", *classes], *held])
    return StoredRun(folder)


def comparison_of(folder, *runs, **options):
    """Each run is given by `make_run`'s keywords."""
    stored = [make_run(folder / str(at), **run) for at, run in enumerate(runs)]
    (comparison,) = compare(stored, **options)
    return comparison


def shown(table):
    header, *rows = table.rows()
    return [dict(zip(header, row, strict=True)) for row in rows]


def client(name, *recalls, images=(900, 100), **facts):
    """A client of results.json, from its recall of each class."""
    hits = [round(recall * count) for recall, count in zip(recalls, images, strict=True)]
    confusion = [[at, at, each] for at, each in enumerate(hits)]
    confusion += [[at, int(not at), images[at] - each] for at, each in enumerate(hits)]
    return {
        "id": name,
        "train": 700,
        "val": 100,
        "test": sum(images),
        "test_accuracy": sum(hits) / sum(images),
        "test_balanced_accuracy": float(np.mean(np.divide(hits, images))),
        "confusion": [cell for cell in confusion if cell[2]],
        "calibration": [[sum(images), 0.9, sum(hits) / sum(images)]],
    } | facts


def scoring(*clients, **results):
    """The results of a personalized run with these clients."""
    scored = [each for each in clients if "test_accuracy" in each and not each.get("unseen")]
    keys = [key for key in scored[0] if key.endswith("accuracy")]
    means = {key: float(np.mean([each[key] for each in scored])) for key in keys}
    return {"clients": list(clients)} | means | results


def backbone(text):
    return {"format": 2, "space": "backbones", "choices": {"architecture": text}, "text": text}


def make_sites_run(folder, gain=0.0, results=None, **changes):
    """A search among backbones for three real sites, whose head needed no round of training."""
    small, large = "mobilenetv3_small_100.lamb_in1k at 160 px", "efficientnet_b0.ra_in1k at 128 px"
    costs = {
        small: {"macs": 29e6, "parameters": 1.5e6, "megabytes": 6.1, "latency_ms": 3.2},
        large: {"macs": 126e6, "parameters": 4e6, "megabytes": 16.2, "latency_ms": 11.0},
    }
    phone, clinic = {"latency_ms": 5, "megabytes": 8}, {"macs": 150e6}
    clients = [
        client(name, recall + gain, 0.7 + gain, genotype=backbone(text), **costs[text], **budget)
        | {"alone_test_accuracy": recall - 0.1, "alone_test_balanced_accuracy": 0.65}
        for name, recall, text, budget in (
            ("phone", 0.9, small, {"budget": phone}),
            ("clinic", 0.8, large, {"budget": clinic, "budget_macs": 150e6}),
        )
    ]
    clients.append({"id": "silent", "train": 50, "val": 5, "test": 10})
    random = np.random.default_rng(0)
    candidates = [
        {"generation": 1, "network": f"network {at}", "images": 64, "error": 0.5}
        | {name: cost * size * random.uniform(0.7, 1.3) for name, cost in costs[large].items()}
        | {"val_accuracy": 0.7 + 0.05 * math.log(size) - 0.1 * random.random()}
        for at, size in enumerate(np.geomspace(0.05, 1, 200))
    ]
    candidates += [
        {"generation": generation, "network": text, "images": images, "error": 0.4}
        | {"val_accuracy": accuracy, **costs[text]}
        for text in costs
        for generation, images, accuracy in ((1, 64, 0.5), (2, 256, 0.8))
    ]
    found = scoring(*clients, model="derived", rounds=0, selected_round=0, genotype=None)
    found |= {"natural_clients": True, "tuning_kept": "head", "candidates": candidates}
    found |= {"pretrained_sha256": "weights", "image_size": [96, 96]} | (results or {})
    settings = {"dataset__name": "folder", "dataset__root": "/data/scans", "rounds": 0}
    settings |= {"partition__name": "auto", "space__name": "backbones"}
    run = make_run(
        folder, "fednas", results=found, select="balanced_accuracy", **settings | changes
    )
    header = ["phase", "round", "bytes_up", "bytes_down"]
    write_csv(folder / "metrics.csv", [header, ["backbones", 1, 10**6, 0], ["head", 1, 10**5, 0]])
    return run


def _metrics(config, searched, scores, sent, random):
    phases = {"search" if searched else "train": config["rounds"]}
    if searched and config["mode"]["name"] != "personalized":
        phases["retrain"] = config["retrain"]["rounds"]
    drift = random.standard_normal((len(CELL_KINDS), len(OPERATIONS)))
    for phase, rounds in phases.items():
        for round in range(1, rounds + 1):
            row = {"phase": phase, "round": round, "bytes_up": sent, "bytes_down": sent}
            if round % config["eval_every"] == 0:
                progress = (1 - math.exp(-6 * round / rounds)) / (1 - math.exp(-6))
                splits = ("val", "test") if phase == list(phases)[-1] else "val"
                row |= {k: (x or 0) * progress for k, x in scores.items() if k.startswith(splits)}
            if phase == "search":
                weights = np.exp(0.4 * drift * round / rounds)
                for kind, its in zip(CELL_KINDS, weights, strict=True):
                    row |= {
                        f"{kind}/{o}": w for o, w in zip(OPERATIONS, its / its.sum(), strict=True)
                    }
            yield row
