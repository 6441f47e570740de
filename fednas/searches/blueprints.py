"""Turns a run's settings into blueprints.

A blueprint is plain data that tells a site which network to build, and which learner (training
method) trains it. A genotype describes one architecture of the search space.
"""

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
from fednas.site.blueprint import SEARCH_HOOKS, Blueprint, LearnerSpec, SearchSpec, Weights
from fednas.spaces import genotype_text
from fednas.spaces.budget import Cost
from fednas.spaces.network import CODE, RELAXATIONS, Network, name_of
from fednas.spaces.space import Space

log = logging.getLogger(__name__)


def weights_file(settings: Settings, revisions: Mapping[str, str] | None = None) -> Path:
    """Return the file of pretrained weights: the user's own, or one from the Hugging Face Hub.

    Args:
        settings: Their `pretrained` is true, or the path of the user's file.
        revisions: The Hub revision to download for each architecture, where a stored run names one.
    """
    own_file = settings.weights_path()
    if own_file and own_file.is_dir():
        raise FedNASError(
            f"pretrained: there is no file {own_file}. Only space=backbones takes a folder."
        )
    return pretrained.weight_files([_architecture_name(settings)], own_file, revisions)[0]


def pretrained_weights(
    settings: Settings, revisions: Mapping[str, str]
) -> tuple[Weights | None, Path | None]:
    """Describe the pretrained weights that the run starts from.

    Args:
        settings: The run's settings.
        revisions: The Hub revision to download for each architecture, where a stored run names one.

    Returns:
        Their description, and the user's own file of them. Each is None if the run has none.
    """
    if not settings.pretrained:
        return None, None
    own_file = settings.weights_path()
    path = weights_file(settings, revisions)
    architecture = None if own_file else _architecture_name(settings)
    return Weights.of(path, architecture, from_hub=not own_file), own_file


def _architecture_name(settings: Settings) -> str:
    """Return timm's name for the pretrained network, which is a ResNet-18 by default."""
    return settings.timm_architecture or pretrained.RESNET18


@dataclass
class Blueprints:
    """Makes a run's blueprints, from its settings and its roster (the clients and their data)."""

    settings: Settings
    roster: Roster

    @cached_property
    def spec(self) -> NetworkSpec:
        """The input shape, the number of classes and the norm layer of the run's networks."""
        settings, roster = self.settings, self.roster
        # BN's running statistics are an average of clients' images, which privacy must not send.
        no_bn = settings.privacy.private and not (settings.pretrained or settings.frozen_body)
        imagenet = bool(settings.pretrained) and settings.has_known_weights
        shape = roster.channels, roster.image_size, len(roster.classes)
        return NetworkSpec(*shape, "group" if no_bn else "batch", imagenet)

    @cached_property
    def augment(self) -> Augmentation:
        """The dataset's augmentation, with the normalisation that pretrained weights expect."""
        augment, channels = self.settings.dataset.augment, self.spec.in_channels
        if self.spec.pretrained:
            expected = pretrained.normalisation(_architecture_name(self.settings), channels)
            augment = augment.model_copy(update=expected)
        augment.require_channels(channels)
        return augment

    @cached_property
    def space(self) -> Space:
        """The search space, with the channels and cells of the network that is finally trained."""
        settings, choice = self.settings, self.settings.space
        as_model = settings.picks_networks or settings.mode.name == "personalized"
        size = settings.model if as_model else settings.retrain
        candidates = settings.search.candidates
        space_options = choice.model_dump(exclude={"name", "target"})
        return choice.space_class(
            choice.name, self.spec, size.channels, size.cells, candidates, **space_options
        )

    @cached_property
    def searching(self) -> SearchSpec:
        """The settings of the search over α: its rules, candidate operations and size limits."""
        settings, search = self.settings, self.settings.search
        size = getattr(settings, settings.limited_size)
        rules = search.model_dump(include={field.name for field in fields(SearchRules)})
        return SearchSpec(
            rules=rules | {"alpha_lr": settings.alpha_lr},
            budget=Cost(macs=search.max_macs, parameters=search.max_parameters),
            identities=search.max_identities,
            size=(size.channels, size.cells),
            candidates=search.candidates,
        )

    def supernet(self, training: Training) -> Blueprint:
        """Describe the supernet and its search learner, with these local training settings."""
        model, search = self.settings.model, self.settings.search
        shape = {"channels": model.channels, "cells": model.cells, "candidates": search.candidates}
        network = self._configured_model(**shape, relaxation=name_of(search.target, RELAXATIONS))
        if self.settings.privacy.local_alpha:
            training = training.model_copy(update={"keep_local": (*training.keep_local, "alpha")})
        return self._blueprint(network, training, self._baseline(search=self.searching))

    def plain(self, genotype: Any, training: Training, previous: StageResult) -> Blueprint:
        """Describe a genotype's network under FedAvg's learner, whatever the baseline is.

        Args:
            genotype: The architecture, or None for the fixed network of the `model` settings.
            training: The local training settings.
            previous: What the earlier stages decided. It names the pretrained weights.
        """
        return self._blueprint(
            self._network(genotype), training, LearnerSpec(), previous.pretrained
        )

    def _network(self, genotype: Any) -> Network:
        """Describe how to build a genotype's network, or the fixed network for None."""
        settings, space = self.settings, self.space
        if genotype is None:
            return self._configured_model()
        builder = space.builder(genotype)
        shape = builder.keywords | {"genotype": genotype_text.to_json(genotype)}
        if settings.in_darts and settings.model.name == "derived":  # which may be the user's own
            return self._configured_model(**shape)
        names = (name for name, code in CODE.items() if code is builder.func)
        return self._network_named(next(names, f"{settings.space.target}.network"), **shape)

    def _configured_model(self, **shape: Any) -> Network:
        """Describe the network of the `model` settings. `shape` holds further `Network` fields."""
        model = self.settings.model
        return self._network_named(
            name_of(model.target), arguments=model.model_extra or None, **shape
        )

    def _network_named(self, name: str, **shape: Any) -> Network:
        """Describe the network whose class is `name`. `shape` holds further `Network` fields."""
        spec = self.spec
        return Network(name=name, norm=spec.norm, pretrained=spec.pretrained or None, **shape)

    def _blueprint(
        self,
        network: Network,
        training: Training,
        method: LearnerSpec,
        weights: Weights | None = None,
    ) -> Blueprint:
        """Combine a network, its training and any pretrained weights with the data settings."""
        return Blueprint(
            spec=self.spec,
            augment=self.augment,
            seed=self.settings.seed,
            network=network,
            training=training,
            method=method,
            weights=weights,
        )

    def _baseline(self, **method_fields: Any) -> LearnerSpec:
        """Describe the learner that the `baseline` settings name."""
        baseline = self.settings.baseline
        return LearnerSpec(
            target=baseline.target, arguments=baseline.model_extra or {}, **method_fields
        )

    def without_search(self, blueprint: Blueprint) -> LearnerSpec:
        """Describe the learner that trains a fixed or derived network, which has no α.

        That is the baseline's learner, or FedAvg's in place of a search learner. A user's subclass
        of `SearchLearner` is kept if it also overrides other hooks, such as the loss.

        Args:
            blueprint: A network on which such a subclass is tried first.
        """
        learner_class = self.settings.baseline.learner_class
        together = self.settings.retrain.share_weights
        if not issubclass(learner_class, SearchLearner):
            return self._baseline()
        overridden: set[str] = set()
        for subclass in set(learner_class.__mro__) - set(SearchLearner.__mro__):
            overridden.update(name for name in vars(subclass) if not name.startswith("_"))
        hooks = overridden & set(dir(Learner))
        if hooks - SEARCH_HOOKS:
            how = "together" if together else "alone"
            method = self._baseline(search=self.searching, unsearching=how)
            error = _first_step_error(blueprint.model_copy(update={"method": method}))
            if not error:
                return method
            log.warning(
                "%s cannot train a derived network (%s), so retraining goes without its changes.",
                method.target,
                error,
            )
        return LearnerSpec() if together else LearnerSpec(target=f"{Local.__module__}.Local")


def _first_step_error(blueprint: Blueprint) -> str | None:
    """Train a blueprint's learner on two blank images. Return the error's text, or None.

    A search learner's own hooks may ask for α, which a derived network lacks.
    """
    blank = np.zeros((2, blueprint.spec.in_channels, *blueprint.spec.image_size), np.uint8)
    feed = Feed(blank, Shard(np.arange(2), np.arange(2)), blueprint.augment, 2, CPU, 0, 0)
    try:
        learner = blueprint.build()
        learner.train_round(Visit(1, learner.initial_shared(), None, feed, ClientTrainer(CPU)))
    except Exception as error:  # of the user's own hooks
        return str(error)
    return None
