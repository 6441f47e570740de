"""The personalized results of He et al., for runs in their setting and no others."""

from typing import Any

from fednas.models.space import OPERATIONS
from fednas.report.trial import Trial
from fednas.store.identity import NEUTRAL

ACCURACY = {
    "cifar10": {"fednas": 0.9064, "fedavg": 0.861, "ditto": 0.88, "perfedavg": 0.894},
    "gld23k": {"fednas": 0.5645, "fedavg": 0.4392, "ditto": 0.4528, "maml": 0.345},
}
ROUNDS = {"fednas": 500, "fedavg": 500, "maml": 500, "ditto": 3000, "perfedavg": 3000}
CLIENTS_AND_IMAGES = {"cifar10": (20, 50_000), "gld23k": (27, 8656)}

# Where the paper is silent, the values are those of our recipes.
DATA: dict[str, dict[str, Any]] = {
    "cifar10": {"partition.name": "lda", "partition.alpha": 0.5, "dataset.image_size": 32},
    "gld23k": {"partition.name": "natural", "dataset.image_size": 224},
}
TRAINING = {
    "mode.name": "personalized",
    "batch_size": 32,
    "local_epochs": 1,
    "clients_per_round": 5,
    "adapt_epochs": 1,
    "momentum": 0.9,
    "weight_decay": 3e-4,
    "class_weights": False,
}
SEARCH = {
    "model.name": "supernet",
    "model.channels": 16,
    "model.cells": 8,
    "search.name": "dense",
    "search.candidates": list(OPERATIONS),
    "search.train_weight": 1.0,
    "search.halves": True,
    "alpha_lr": 3e-4,
}
DEPARTURES = (
    "baseline.hessian_free",
    "search.max_parameters",
    "search.max_macs",
    "search.max_identities",
    "search.warmup_rounds",
    "privacy.local_alpha",
    *NEUTRAL,
)


def paper_accuracy(trial: Trial) -> float | None:
    settings, clients = trial.settings, trial.results["clients"]
    dataset, baseline = settings["dataset.name"], settings["baseline.name"]
    if baseline not in ACCURACY.get(dataset, {}):
        return None
    network = SEARCH if baseline == "fednas" else {"model.name": "resnet18"}
    needed = DATA[dataset] | TRAINING | network | {"rounds": ROUNDS[baseline]}
    images = sum(client[split] for client in clients for split in ("train", "val", "test"))
    matches = (
        all(settings.get(key) == value for key, value in needed.items())
        and not any(settings.get(key) for key in DEPARTURES)
        and settings.get("privacy.name", "none") == "none"
        and (len(clients), images) == CLIENTS_AND_IMAGES[dataset]
    )
    return ACCURACY[dataset][baseline] if matches else None
