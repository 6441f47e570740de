"""The personalized results that the FedNAS paper (He et al.) reports, and its settings.

A report shows the paper's figure beside a trial, which is one stored run, only if that run has the
paper's data and settings. Settings are given by their dotted keys.
"""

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
# Settings that the paper does not use, so that they must be off.
EXTENSIONS = (
    "baseline.hessian_free",
    "search.max_parameters",
    "search.max_macs",
    "search.max_identities",
    "search.warmup_rounds",
    "privacy.local_alpha",
    *NEUTRAL,
)


def paper_accuracy(trial: Trial) -> float | None:
    """Look up the paper's accuracy for a run's method and dataset, as a fraction.

    Returns:
        None if the paper has no such result, or if the run departs from the paper's settings.
    """
    settings, clients = trial.settings, trial.results["clients"]
    dataset, baseline = settings["dataset.name"], settings["baseline.name"]
    if baseline not in ACCURACY.get(dataset, {}):
        return None
    network = SEARCH if baseline == "fednas" else {"model.name": "resnet18"}
    required = DATA[dataset] | TRAINING | network | {"rounds": ROUNDS[baseline]}
    image_count = sum(client["train"] + client["val"] + client["test"] for client in clients)
    matches_paper = (
        all(settings.get(key) == value for key, value in required.items())
        and not any(settings.get(key) for key in EXTENSIONS)
        and settings.get("privacy.name", "none") == "none"
        and (len(clients), image_count) == CLIENTS_AND_IMAGES[dataset]
    )
    return ACCURACY[dataset][baseline] if matches_paper else None
