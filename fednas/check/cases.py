"""What the check runs: a small task for every learner, search and network."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from fednas.data.augment import Augmentation
from fednas.data.images import Pixels, Shard
from fednas.data.splits import Client
from fednas.federation.tasks import Blueprint, Train
from fednas.learners.ditto import Ditto, Local
from fednas.learners.fedrep import FedRep
from fednas.learners.local_alpha import LocalAlphaSearch
from fednas.learners.meta import Maml, PerFedAvg
from fednas.learners.scaffold import Scaffold
from fednas.learners.search import SearchLearner, SearchRules
from fednas.learners.supervised import Learner
from fednas.learners.training import Training
from fednas.models import baselines
from fednas.models.architecture import Partial, Sampled, SearchNetwork
from fednas.models.derived import DerivedNetwork
from fednas.models.nasbench201 import NasBenchNetwork
from fednas.models.resnet import resnet8, sub_resnet
from fednas.models.spec import NetworkSpec
from fednas.seeding import stream
from fednas.spaces.genotype import Edge, Genotype

IMAGES = 8
SMALL = NetworkSpec(3, (12, 10), 4)
LARGE = replace(SMALL, image_size=(66, 40))  # takes the stem for large images
AUGMENTATION = Augmentation(shift=1, resized_crop=True, flip=True, cutout=3)
EDGES = (
    *(("avg_pool_3x3", 0), ("sep_conv_3x3", 1)),
    *(("skip_connect", 0), ("dil_conv_5x5", 2)),
    *(("max_pool_3x3", 1), ("avg_pool_3x3", 3)),
    *(("sep_conv_5x5", 0), ("dil_conv_3x3", 1)),
)
CELL = tuple(Edge(*each) for each in EDGES)


@dataclass(frozen=True)
class Case:
    name: str
    network: Callable[[NetworkSpec], nn.Module]
    learner: Callable[..., Learner] = Learner
    spec: NetworkSpec = SMALL
    brief: bool = False  # whether a run's own check has it
    options: dict[str, Any] = field(default_factory=dict)

    def task(self, folder: Path, seed: int) -> Train:
        """One batch of noise, which is kept in that folder."""
        shape = IMAGES, self.spec.in_channels, *self.spec.image_size
        path = folder / f"{'x'.join(map(str, shape))}-{seed}.npy"
        np.save(path, stream(seed, "noise").integers(256, size=shape, dtype=np.uint8))
        rows = np.arange(IMAGES)
        shard = Shard(rows, rows**2 % (self.spec.classes + 1) % self.spec.classes)
        # Clipping would hide a gradient that is wrong by a factor.
        usual = {"rounds": 2, "local_epochs": 1, "batch_size": IMAGES, "lr": 0.1, "clip": None}
        settings = Training(**usual | self.options)
        blueprint = Blueprint(partial(self.network, self.spec), self.learner, settings, seed)
        client, shared = Client(0, "check", shard, shard, shard), blueprint.build().first_message()
        return Train(blueprint, Pixels(path, ""), AUGMENTATION, client, 1, shared, None)


supernet = partial(SearchNetwork, channels=4, cells=3)
derived = partial(DerivedNetwork, channels=4, cells=3, genotype=Genotype(CELL, CELL))
search = partial(SearchLearner, search=SearchRules(halves=False))
BENCH_CELL = {"0_1": "nor_conv_3x3", "0_2": "avg_pool_3x3", "1_2": "none"}
BENCH_CELL |= {"0_3": "skip_connect", "1_3": "nor_conv_1x1", "2_3": "nor_conv_3x3"}
BLOCKS = {"block1.1": 0.125, "block1.2": 0, "block2.1": 0, "block2.2": 0.125}

CASES = (
    Case("fedavg, derived", partial(derived, auxiliary=True), brief=True),
    Case("fednas, search=dense", supernet, search, brief=True),
    Case("fednas, search=partial", partial(supernet, relaxation=Partial), search, brief=True),
    Case("fednas, search=sampled", partial(supernet, relaxation=Sampled), search),
    Case("fednas, large images", partial(supernet, cells=1), search, LARGE),
    Case(
        "fednas, private with local α",
        partial(supernet, cells=1),
        partial(LocalAlphaSearch, search=SearchRules()),
        replace(SMALL, norm="group"),
    ),
    Case("fedavg, cnn", baselines.cnn, spec=LARGE, options={"class_weights": True, "clip": 0.1}),
    Case("fedavg, resnet18", baselines.resnet18, spec=LARGE, brief=True),
    Case("fedavg, densenet201", baselines.densenet201),
    Case("fedavg, resnet8", resnet8),
    Case(
        "fedavg, space=resnet",
        partial(sub_resnet, genotype={"scale": 0.75, "stages": 2, **BLOCKS}),
        spec=LARGE,
    ),
    Case(
        "fedavg, space=nasbench201",
        partial(NasBenchNetwork, channels=4, cells=3, genotype=BENCH_CELL),
    ),
    Case("ditto, derived", derived, Ditto),
    Case("local, derived", derived, Local),
    Case("scaffold, derived", derived, Scaffold, options={"momentum": 0}),
    Case("fedrep, derived", derived, FedRep, options={"proximal": 1, "local_epochs": 2}),
    Case("perfedavg, derived", derived, PerFedAvg),
    Case("perfedavg Hessian-free, derived", derived, partial(PerFedAvg, hessian_free=True)),
    Case("maml, derived", derived, Maml, brief=True),
)
