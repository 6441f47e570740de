"""A tiny run of every method. Tests share them through the `finished` fixture."""

from torch import nn

from tests.runs import FEDAVG, SMALL_SEARCH

PERSONALIZED = ("mode=personalized", "rounds=3", "clients_per_round=2", "eval_every=2")
FIXED = (*PERSONALIZED, "dataset.limit=60")
SEARCH = (*SMALL_SEARCH, *PERSONALIZED)
PRIVATE = ("privacy=dp", "privacy.noise=0.01", "privacy.repeatable=true")
RETRAIN = ("mode=retrain", "genotype=DARTS_V2", "dataset.limit=60")
EVOLUTION = (
    *("search=evolution", "search.generations=2", "search.population=2", "search.shared_rounds=2"),
    *("search.trial_epochs=1", "mode=personalized", "dataset.limit=90", "partition=iid"),
    "eval_every=2",
)
CELLS = (*EVOLUTION, "space=nasbench201", "search.budgets=[1,0.4]", "closed_form_head=true")
LINEAR = (*FEDAVG, f"model._target_={__name__}.linear")  # the quickest run that there is

METHODS = {
    "fednas": SMALL_SEARCH,
    "retrain": (*RETRAIN, "retrain.cells=3", "retrain.auxiliary=true", "retrain.drop_path=0.2"),
    "random": ("baseline=random", "dataset.limit=60", "retrain.drop_path=0.3"),
    "fedavg": (*FEDAVG, "schedule=cosine_rounds", "dataset.augment.shift=1"),
    "private": (*SMALL_SEARCH, *PRIVATE),
    "personalized fednas": SEARCH,
    "sampled search": (*SEARCH, "search=sampled", "alpha_lr=1"),
    "partial search": (*SEARCH, "search=partial", *PRIVATE),
    "local alpha": (*SEARCH, "privacy.local_alpha=true"),
    "adapted fedavg": (*FIXED, "baseline=fedavg"),
    "adapted random": (*FIXED, "baseline=random"),
    "ditto": (*FIXED, "baseline=ditto"),
    "local": (*FIXED, "baseline=local"),
    "perfedavg": (*FIXED, "baseline=perfedavg"),
    "maml": (*FIXED, "baseline=maml", "model=derived", "genotype=FedNAS_V1"),
    "transfer": (*SMALL_SEARCH, "mode=transfer"),
    "alone": (*RETRAIN, "mode=transfer", "retrain.share_weights=false"),
}


def linear(spec):
    pixels = spec.in_channels * spec.image_size[0] * spec.image_size[1]
    return nn.Sequential(nn.Flatten(), nn.Linear(pixels, spec.classes))
