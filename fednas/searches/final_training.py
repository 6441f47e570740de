"""The last stages of most runs: closed-form heads, if wanted, and then federated training.

A genotype describes an architecture. A closed-form head is a last linear layer that is solved by
ridge regression before training. A `StageResult` holds what the earlier stages decided.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from fednas.federation.federated import Federated
from fednas.federation.roster import Member, largest_first
from fednas.federation.stage import Stage, StageResult
from fednas.heads.first_heads import FirstHeads, NetworkSites
from fednas.heads.sampling import Sample
from fednas.heads.solver import HeadSolver
from fednas.learners.norms import statistics
from fednas.models.heads import last_linear
from fednas.models.size import count_macs
from fednas.searches.recipe import Recipe, Step
from fednas.searches.setup import Setup, network_name, networks_checksum
from fednas.searches.unshared import keeping_unshared_local
from fednas.site.blueprint import Blueprint, LearnerSpec
from fednas.site.messages import as_arrays

FOR_TRAINING = {"drop_path", "ramp_drop_path", "auxiliary"}  # of the `retrain` keys


def without_search(setup: Setup) -> Recipe:
    """Return the recipe that trains a fixed network, or the genotypes that the settings name."""
    genotypes = setup.by_client(setup.named_genotypes or [None])
    return Recipe(setup, FinalTraining(setup, genotypes[0]).steps(), genotypes)


@dataclass
class FinalTraining:
    """Makes the stages that train each client's network, once its architecture is known."""

    setup: Setup
    stand_in: Any  # a genotype like those that will be trained

    def steps(self) -> list[Step]:
        """List the functions that make these stages, each from the previous stage's result."""
        if self.setup.settings.closed_form_head:
            return [self._first_heads, self._training]
        return [self._training]

    @cached_property
    def method(self) -> LearnerSpec:
        """The description of the learner that trains the final networks."""
        blueprints = self.setup.blueprints
        training = self.setup.settings.training()
        return blueprints.without_search(blueprints.plain(self.stand_in, training, StageResult(())))

    def _first_heads(self, previous: StageResult) -> Stage:
        """Make the stage that solves a head for each distinct network, from its clients' images."""
        setup = self.setup
        owners: dict[Any, list[Member]] = {}
        for client in largest_first(setup.members):
            owners.setdefault(previous.genotypes[client.index], []).append(client)
        by_genotype = {}
        for genotype, sites in owners.items():
            solver = network_solver(
                setup,
                previous,
                genotype,
                stage="head",
                sample_of=lambda site: Sample(train=site.train, val=site.sizes[1]),
                # Only a frozen network will go on using the statistics that it came with.
                measures_norms=not setup.settings.frozen_body,
                pools_norms=True,
            )
            by_genotype[genotype] = NetworkSites(solver, sites, not solver.can_pool(sites))
        return FirstHeads(
            name="head",
            rounds=1,
            previous=previous,
            tasks_per_round=len(setup.members),
            networks=networks_checksum(previous.genotypes),
            by_genotype=by_genotype,
            classes=setup.roster.classes,
        )

    def _training(self, previous: StageResult) -> Stage:
        """Make the stage that trains and tests the networks that the earlier stages chose."""
        setup = self.setup
        settings = setup.settings
        retraining = setup.retrains
        previous = self._with_trained_networks(previous)
        training = settings.training(retraining)
        retrains_darts = retraining and settings.in_darts
        options = settings.retrain.model_dump(include=FOR_TRAINING, exclude_defaults=True)
        changes = {"method": self.method, "for_training": options if retrains_darts else {}}
        distinct = {}
        for genotype in dict.fromkeys(previous.genotypes):
            plain = setup.blueprints.plain(genotype, training, previous)
            distinct[genotype] = plain.model_copy(update=changes)
        blueprints = [distinct[genotype] for genotype in previous.genotypes]
        name = folder = "retrain" if retraining else "train"
        if settings.trains_alpha:  # a longer search leads to another retraining, beside the first
            folder = f"retrain-after-{previous.searched_rounds or settings.rounds}"
        # DARTS's cells share all that they have in common, unless each gets a head of its own.
        share_all = len(distinct) == 1 or (retrains_darts and not settings.closed_form_head)
        stage = Federated(
            **setup.federated_fields(name, previous, blueprints, training, True, folder),
            marks={} if share_all else {genotype: network_name(genotype) for genotype in distinct},
            networks=networks_checksum(previous.genotypes),
            summary=self._describe_network(blueprints[0], len(distinct)),
            rounds_key="retrain.rounds" if retraining else "rounds",
            round_schedules=settings.schedules(searching=False, retraining=retraining),
        )
        return keeping_unshared_local(stage) if settings.secure_aggregation else stage

    def _with_trained_networks(self, previous: StageResult) -> StageResult:
        """Give each test-only client the commonest trained network, if nobody trains its own.

        Such a client has no images to adapt a network on.
        """
        trained = Counter(previous.genotypes[client.index] for client in self.setup.members)
        commonest = trained.most_common(1)[0][0]
        genotypes = [
            genotype if client.train or genotype in trained else commonest
            for client, genotype in zip(self.setup.roster.clients, previous.genotypes, strict=True)
        ]
        return replace(previous, genotypes=genotypes)

    def _describe_network(self, blueprint: Blueprint, network_count: int) -> str:
        """Describe the trained network in a few words, for the run's banner.

        Args:
            blueprint: The first client's network.
            network_count: How many distinct networks the clients have.
        """
        settings, network = self.setup.settings, blueprint.network
        name = settings.model.name if network.genotype is None else "derived"
        if network.genotype and (settings.picks_networks or not settings.in_darts):
            name = f"a network of space={settings.space.name}"
        if settings.picks_networks and network_count > 1:
            name += " for each budget"
        if settings.picks_networks and settings.search.pick != "best":
            name += f", by search.pick={settings.search.pick}"
        if settings.pretrained:
            name += ", pretrained"
        if settings.freeze_backbone:
            name += ", frozen"
        if settings.tuning != "full":
            name += f", tuning={settings.tuning}"
        return f"{name} (C={network.channels} L={network.cells})" if network.cells else name


def network_solver(
    setup: Setup,
    previous: StageResult,
    genotype: Any,
    *,
    stage: str,
    sample_of: Callable[[Member], Sample],
    measures_norms: bool,
    pools_norms: bool = False,
) -> HeadSolver:
    """Make the solver of the closed-form head of a network that ends in a linear layer.

    Args:
        setup: The run's settings, applied to its clients.
        previous: What the earlier stages decided, with any weights that the network inherits.
        genotype: The network's architecture, or None for the fixed network.
        stage: The name of the stage that uses the solver.
        sample_of: Returns how many images a site contributes.
        measures_norms: Whether sites measure batch norm statistics as they compute the features.
        pools_norms: Whether they also send those statistics, except any that are kept local.
    """
    untrained = {"local_epochs": 1, "schedule": "constant", "proximal": 0.0}
    training = setup.settings.training().model_copy(update=untrained)
    blueprint = setup.blueprints.plain(genotype, training, previous)
    learner = blueprint.build(own_file=previous.own_file, start=previous.weights)
    network = learner.network
    sent_layout = learner.sent_layout
    norms: dict[str, torch.Tensor] = statistics(network) if measures_norms and pools_norms else {}
    # Without inherited weights, a site starts from those that it builds.
    weights = as_arrays(learner.sharing.initial.select(sent_layout), sent_layout)
    return HeadSolver(
        stage=stage,
        round=1,
        name=network_name(genotype),
        blueprint=blueprint,
        macs=count_macs(network, blueprint.spec),
        width=last_linear(network)[1].weight[0].numel(),
        sample_of=sample_of,
        weights=weights if previous.weights else {},
        sent_layout=sent_layout,
        measures_norms=measures_norms,
        norms={name: tuple(norms[name].shape) for name in norms if name in sent_layout.order},
        **setup.solver_fields(),
    )
