"""From settings to blueprints: which network a stage builds, and which learner trains it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fednas.config.settings import Settings
from fednas.data.augment import Augmentation
from fednas.data.batches import Feed
from fednas.data.images import Shard
from fednas.errors import FedNASError
from fednas.federation.roster import Roster
from fednas.federation.stage import StageResult
from fednas.learners.ditto import Local
from fednas.learners.search import SearchLearner, SearchRules
from fednas.learners.supervised import Learner, Visit
from fednas.learners.trainer import ClientTrainer
from fednas.learners.training import Training
from fednas.models import pretrained
from fednas.models.spec import NetworkSpec
from fednas.seeding import CPU
from fednas.site.blueprint import SEARCH_HOOKS, Blueprint, Method, Searching, Weights
from fednas.spaces import genotype_text
from fednas.spaces.budget import Cost
from fednas.spaces.network import CODE, RELAXATIONS, Network, name_of
from fednas.spaces.space import Space

log = logging.getLogger(__name__)


def weights_file(settings: Settings, revisions: Mapping[str, str] | None = None) -> Path:
    """Give the file of pretrained weights: the user's own, or the Hub's, which is fetched once."""
    own_file = settings.weights_path()
    if own_file and own_file.is_dir():
        raise FedNASError(
            f"pretrained: there is no file {own_file}. A folder serves space=backbones."
        )
    return pretrained.files_of([_name(settings)], own_file, revisions)[0]


def pretrained_weights(
    settings: Settings, revisions: Mapping[str, str]
) -> tuple[Weights | None, Path | None]:
    """Describe the weights that the run starts from, and give the user's own file of them."""
    if not settings.pretrained:
        return None, None
    own_file, path = settings.weights_path(), weights_file(settings, revisions)
    return Weights.of(path, None if own_file else _name(settings), from_hub=not own_file), own_file


def _name(settings: Settings) -> str:
    return settings.timm_architecture or pretrained.RESNET18


@dataclass
class Blueprints:
    settings: Settings
    roster: Roster

    @cached_property
    def spec(self) -> NetworkSpec:
        settings, roster = self.settings, self.roster
        # BN's running statistics are an average of clients' images, which privacy must not send.
        no_bn = settings.privacy.private and not (settings.pretrained or settings.frozen_body)
        imagenet = bool(settings.pretrained) and settings.has_known_weights
        shape = roster.channels, roster.image_size, len(roster.classes)
        return NetworkSpec(*shape, "group" if no_bn else "batch", imagenet)

    @cached_property
    def augment(self) -> Augmentation:
        """The dataset's, with the mean and deviation that any pretrained weights expect."""
        augment, channels = self.settings.dataset.augment, self.spec.in_channels
        if self.spec.pretrained:
            expected = pretrained.normalisation(_name(self.settings), channels)
            augment = augment.model_copy(update=expected)
        augment.require_channels(channels)
        return augment

    @cached_property
    def space(self) -> Space:
        """At the size of the network that is trained."""
        settings, choice = self.settings, self.settings.space
        as_model = settings.picks_networks or settings.mode.name == "personalized"
        size = settings.model if as_model else settings.retrain
        candidates = settings.search.candidates
        own = choice.model_dump(exclude={"name", "target"})
        return choice.space_class(
            choice.name, self.spec, size.channels, size.cells, candidates, **own
        )

    @cached_property
    def searching(self) -> Searching:
        settings, search = self.settings, self.settings.search
        size = getattr(settings, settings.limited_size)
        rules = search.model_dump(include={each.name for each in fields(SearchRules)})
        return Searching(
            rules=rules | {"alpha_lr": settings.alpha_lr},
            budget=Cost(macs=search.max_macs, parameters=search.max_parameters),
            identities=search.max_identities,
            size=(size.channels, size.cells),
            candidates=search.candidates,
        )

    def supernet(self, training: Training) -> Blueprint:
        model, search = self.settings.model, self.settings.search
        shape = {"channels": model.channels, "cells": model.cells, "candidates": search.candidates}
        network = self._model(**shape, relaxation=name_of(search.target, RELAXATIONS))
        if self.settings.privacy.local_alpha:
            training = training.model_copy(update={"keep_local": (*training.keep_local, "alpha")})
        return self._blueprint(network, training, self._baseline(search=self.searching))

    def plain(self, genotype: Any, training: Training, previous: StageResult) -> Blueprint:
        """Describe that genotype's network under FedAvg's learner, whatever the baseline."""
        return self._blueprint(self._network(genotype), training, Method(), previous.pretrained)

    def _network(self, genotype: Any) -> Network:
        settings, space = self.settings, self.space
        if genotype is None:
            return self._model()
        builder = space.builder(genotype)
        shape = builder.keywords | {"genotype": genotype_text.to_json(genotype)}
        if settings.in_darts and settings.model.name == "derived":  # which may be the user's own
            return self._model(**shape)
        names = (name for name, code in CODE.items() if code is builder.func)
        return self._described(next(names, f"{settings.space.target}.network"), **shape)

    def _model(self, **shape: Any) -> Network:
        model = self.settings.model
        return self._described(name_of(model.target), arguments=model.model_extra or None, **shape)

    def _described(self, name: str, **shape: Any) -> Network:
        spec = self.spec
        return Network(name=name, norm=spec.norm, pretrained=spec.pretrained or None, **shape)

    def _blueprint(
        self, network: Network, training: Training, method: Method, weights: Weights | None = None
    ) -> Blueprint:
        own: Any = {"network": network, "training": training, "method": method, "weights": weights}
        return Blueprint(spec=self.spec, augment=self.augment, seed=self.settings.seed, **own)

    def _baseline(self, **more: Any) -> Method:
        baseline = self.settings.baseline
        return Method(target=baseline.target, arguments=baseline.model_extra or {}, **more)

    def without_search(self, blueprint: Blueprint) -> Method:
        """The baseline's. A subclass of SearchLearner goes on if it changes more, as the loss."""
        kind, together = self.settings.baseline.learner_class, self.settings.retrain.share_weights
        if not issubclass(kind, SearchLearner):
            return self._baseline()
        own = (each for each in kind.__mro__ if each not in SearchLearner.__mro__)
        hooks = {name for each in own for name in vars(each) if name[0] != "_"} & set(dir(Learner))
        if hooks - SEARCH_HOOKS:
            how = "together" if together else "alone"
            method = self._baseline(search=self.searching, unsearching=how)
            if not (fault := _first_step_fault(blueprint.model_copy(update={"method": method}))):
                return method
            log.warning(
                "%s cannot train a derived network (%s), so retraining goes without its changes.",
                *(method.target, fault),
            )
        return Method() if together else Method(target=f"{Local.__module__}.Local")


def _first_step_fault(blueprint: Blueprint) -> str | None:
    """Why it cannot train on two blank images. A search's own hooks may well ask for its α."""
    blank = np.zeros((2, blueprint.spec.in_channels, *blueprint.spec.image_size), np.uint8)
    feed = Feed(blank, Shard(np.arange(2), np.arange(2)), blueprint.augment, 2, CPU, 0, 0)
    try:
        learner = blueprint.build()
        learner.train_round(Visit(1, learner.initial_shared(), None, feed, ClientTrainer(CPU)))
    except Exception as error:  # of the user's own hooks
        return str(error)
    return None
