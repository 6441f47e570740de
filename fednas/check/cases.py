"""The cases of the device check: a small training task for every learner, search and network.

A learner is a training method. A blueprint tells a client which network to build and how to train
it, and its holdings are its images. A genotype describes one architecture of a search space.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fednas.data.augment import Augmentation
from fednas.data.images import Pixels, Shard
from fednas.data.splits import Client
from fednas.learners.training import Training
from fednas.models.spec import NetworkSpec
from fednas.seeding import stream
from fednas.site.blueprint import Blueprint, LearnerSpec, SearchSpec
from fednas.site.storage import Holdings
from fednas.spaces import genotype_text
from fednas.spaces.choices import Choices
from fednas.spaces.genotype import Genotype
from fednas.spaces.network import Network

IMAGES = 8
SMALL = NetworkSpec(3, (12, 10), 4)
LARGE = replace(SMALL, image_size=(66, 40))  # takes the stem for large images
WITHOUT_BN = replace(SMALL, norm="group")
AUGMENTATION = Augmentation(shift=1, resized_crop=True, flip=True, cutout=3)
CELL: Any = (
    *(("avg_pool_3x3", 0), ("sep_conv_3x3", 1)),
    *(("skip_connect", 0), ("dil_conv_5x5", 2)),
    *(("max_pool_3x3", 1), ("avg_pool_3x3", 3)),
    *(("sep_conv_5x5", 0), ("dil_conv_3x3", 1)),
)


@dataclass(frozen=True)
class Case:
    """One network and one training method, to be trained on a single batch of noise."""

    name: str
    network: dict[str, Any]  # the fields of a `Network`
    method: LearnerSpec = field(default_factory=LearnerSpec)
    spec: NetworkSpec = SMALL
    brief: bool = False  # whether it is also in the brief check before a GPU's first run
    options: dict[str, Any] = field(default_factory=dict)  # fields of `Training` to override
    for_training: dict[str, Any] = field(default_factory=dict)  # such as the auxiliary head

    def blueprint(self, seed: int) -> Blueprint:
        """Describe this case's network and training for a client, with that random seed."""
        # Clipping would hide a gradient that is wrong by a factor.
        defaults = {"rounds": 2, "local_epochs": 1, "batch_size": IMAGES, "lr": 0.1, "clip": None}
        return Blueprint(
            spec=self.spec,
            network=Network(**self.network, norm=self.spec.norm),
            training=Training(**defaults | self.options),
            method=self.method,
            augment=AUGMENTATION,
            seed=seed,
            for_training=self.for_training,
        )

    def holdings(self, folder: Path, seed: int) -> Holdings:
        """Make a client's data: one batch of noise, for training, validation and testing alike.

        Args:
            folder: Where the pixels, and anything that the client stores, are written.
            seed: Decides the noise.
        """
        shape = (IMAGES, self.spec.in_channels, *self.spec.image_size)
        path = folder / f"{'x'.join(map(str, shape))}-{seed}.npy"
        np.save(path, stream(seed, "noise").integers(256, size=shape, dtype=np.uint8))
        rows = np.arange(IMAGES)
        labels = rows**2 % (self.spec.classes + 1) % self.spec.classes  # classes of unequal size
        shard = Shard(rows, labels)
        return Holdings(Pixels(path, ""), {0: Client(0, "check", shard, shard, shard)}, folder)


def _learner_method(name: str, **arguments: Any) -> LearnerSpec:
    """Describe the learner `fednas.learners.<name>`, with arguments for its constructor."""
    return LearnerSpec(target=f"fednas.learners.{name}", arguments=arguments)


def _network_of_space(space: str, choices: dict[str, Any]) -> dict[str, Any]:
    """Return a `Network`'s fields for the architecture with those choices in the named space."""
    genotype = Choices(space, tuple(choices.items()))
    return {"name": space, "genotype": genotype_text.to_json(genotype)}


SIZE = {"channels": 4, "cells": 3}
SUPERNET = {"name": "supernet", **SIZE}
ONE_CELL = SUPERNET | {"cells": 1}
DERIVED = {"name": "derived", "genotype": genotype_text.to_json(Genotype(CELL, CELL)), **SIZE}
RESNET8 = {"name": "resnet8"}
IN_HALVES = LearnerSpec(target="fednas.learners.search.SearchLearner", search=SearchSpec())
SEARCH = LearnerSpec(target=IN_HALVES.target, search=SearchSpec(rules={"halves": False}))
FEDREP = _learner_method("fedrep.FedRep", head_epochs=1)
HESSIAN_FREE = _learner_method("meta.PerFedAvg", inner_lr=0.01, hessian_free=True)
PROXIMAL = {"proximal": 1, "local_epochs": 2}  # the term is zero in the first step
LOCAL_ALPHA = {"keep_local": ("alpha",)}
# Adam's first step is a sign, so it takes a second to test its moments. The decay is large enough
# to show in the update.
ADAMW = {"optimizer": "adamw", "lr": 0.003, "weight_decay": 2.0, "local_epochs": 2}
BENCH_CELL = {"0_1": "nor_conv_3x3", "0_2": "avg_pool_3x3", "1_2": "none"}
BENCH_CELL |= {"0_3": "skip_connect", "1_3": "nor_conv_1x1", "2_3": "nor_conv_3x3"}
BLOCKS = {"block1.1": 0.125, "block1.2": 0, "block2.1": 0, "block2.2": 0.125}
SUB_RESNET = _network_of_space("resnet", {"scale": 0.75, "stages": 2, **BLOCKS})

CASES = (
    Case("fedavg, derived", DERIVED, brief=True, for_training={"auxiliary": True}),
    Case("fednas, search=dense", SUPERNET, SEARCH, brief=True),
    Case("fednas, search=partial", SUPERNET | {"relaxation": "partial"}, SEARCH, brief=True),
    Case("fednas, search=sampled", SUPERNET | {"relaxation": "sampled"}, SEARCH),
    Case("fednas, large images", ONE_CELL, SEARCH, LARGE, brief=True),
    Case("fednas, private with local α", ONE_CELL, IN_HALVES, WITHOUT_BN, options=LOCAL_ALPHA),
    Case("fedavg, cnn", {"name": "cnn"}, spec=LARGE, options={"class_weights": True, "clip": 0.1}),
    Case("fedavg, AdamW", {"name": "cnn"}, brief=True, options=ADAMW),
    Case("fedavg, resnet18", {"name": "resnet18"}, spec=LARGE, brief=True),
    Case("fedavg, densenet201", {"name": "densenet201"}),
    Case("fedavg, resnet8", RESNET8),
    Case("fedavg, space=resnet", SUB_RESNET, spec=LARGE),
    Case("fedavg, space=nasbench201", _network_of_space("nasbench201", BENCH_CELL) | SIZE),
    Case("ditto, derived", DERIVED, _learner_method("ditto.Ditto")),
    Case("local, derived", DERIVED, _learner_method("ditto.Local")),
    Case(
        "scaffold, derived", DERIVED, _learner_method("scaffold.Scaffold"), options={"momentum": 0}
    ),
    Case("fedrep, derived", DERIVED, FEDREP, options=PROXIMAL),
    Case("perfedavg, derived", DERIVED, _learner_method("meta.PerFedAvg", inner_lr=0.01)),
    Case("perfedavg Hessian-free, derived", DERIVED, HESSIAN_FREE),
    Case("maml, derived", DERIVED, _learner_method("meta.Maml", inner_lr=0.01), brief=True),
    Case("fedprox, resnet8", RESNET8, _learner_method("named.FedProx"), options=PROXIMAL),
    Case("fedper, resnet8", RESNET8, _learner_method("named.FedPer")),
    Case("fedbn, resnet8", RESNET8, _learner_method("named.FedBN")),
    Case("fedbabu, resnet8", RESNET8, _learner_method("fedbabu.FedBabu")),
    Case("fedrod, resnet8", RESNET8, _learner_method("fedrod.FedRod")),
    # A case is a first round, so it lacks the terms that these three add in later ones.
    Case("fedproto, resnet8", RESNET8, _learner_method("fedproto.FedProto")),
    Case("fedala, resnet8", RESNET8, _learner_method("fedala.FedAla")),
    Case("feddbe, resnet8", RESNET8, _learner_method("feddbe.FedDbe")),
)
