"""What the stages of the backbone search share: who can run which network, on how many images.

A genotype (`Choices`) names a pretrained architecture, an image size and an exit: the last layer,
or an earlier one. `Findings` holds what the search has decided so far, such as each client's
winning genotype. A network's common head is a linear layer, solved from the pooled features of
several sites.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from fednas.federation.roster import Member, largest_first
from fednas.federation.stage import StageResult
from fednas.heads.sampling import Sample, sample_size
from fednas.heads.solver import HeadSolver
from fednas.models import pretrained
from fednas.searches.setup import Setup, network_name
from fednas.site.blueprint import Blueprint, Weights
from fednas.spaces.backbones import Backbones, is_within
from fednas.spaces.budget import Cost
from fednas.spaces.choices import Choices
from fednas.tensors import Tensors

IMAGES_PER_CLASS = 8  # that a head is solved on at least, where the sites have so many


@dataclass(frozen=True)
class Findings(StageResult):
    """What the stages of this search have decided so far."""

    # By client: each architecture's most expensive network that it can afford.
    offers: Sequence[Sequence[Choices]] = ()
    files: Mapping[str, Weights] = field(default_factory=dict)  # by architecture
    costs: Mapping[tuple[int, Choices], Cost] = field(default_factory=dict)  # by client and network
    first_heads: Tensors = field(default_factory=lambda: Tensors.of({}))  # before any tuning

    def affords(self, client: Member, genotype: Choices) -> bool:
        """Tell whether a network is within a client's budget."""
        return any(is_within(genotype, offer) for offer in self.offers[client.index])


@dataclass
class Candidates:
    """Answers questions about the candidate networks, for every stage of the search."""

    setup: Setup
    space: Backbones
    lend: bool  # whether sites also run the networks that they cannot afford

    @cached_property
    def members(self) -> list[Member]:
        """The sites that train, those with the most images first."""
        return largest_first(self.setup.members)

    @property
    def personalized(self) -> bool:
        """Whether each site gets a model of its own."""
        return self.setup.settings.mode.personalized

    @property
    def alone(self) -> bool:
        """Whether each site learns from its own images only, as under baseline=local."""
        return self.setup.settings.baseline.learner_class.trains_alone()

    def blueprint(self, genotype: Choices, findings: Findings) -> Blueprint:
        """Describe how a site builds a genotype's network, with its pretrained weights frozen."""
        name = str(genotype["architecture"])
        spec = self.space.spec_of(genotype)
        plain = self.setup.blueprints.plain(genotype, self.setup.settings.training(), findings)
        augment = plain.augment.model_copy(update=pretrained.normalisation(name, spec.in_channels))
        changes = {"spec": spec, "augment": augment, "weights": findings.files.get(name)}
        return plain.with_tuning("head").model_copy(update=changes)

    def helpers(self, genotype: Choices, findings: Findings) -> list[Member]:
        """List the sites whose images can go into a network's common head."""
        return [site for site in self.members if self.lend or findings.affords(site, genotype)]

    def owners(self, genotype: Choices, findings: Findings) -> list[Member]:
        """List the clients whose winning network this is, with those that never train."""
        clients = self.setup.roster.clients
        return [client for client in clients if findings.genotypes[client.index] == genotype]

    def serving_test_sites(self, findings: Findings) -> Findings:
        """Return the findings, with each test-only site on a network that gets a common head.

        Such a site cannot fit a head. It keeps its own winner if that gets one, and otherwise takes
        the most expensive of the other sites' winners that it can afford.
        """
        fewest_sites = 2 if self.setup.settings.secure_aggregation else 1
        genotypes = list(findings.genotypes)
        winners = [genotypes[site.index] for site in self.members]
        winners.sort(key=self.space.macs, reverse=True)
        for client in self.setup.roster.clients:
            if client.train:
                continue
            for genotype in (genotypes[client.index], *winners):
                has_head = len(self.helpers(genotype, findings)) >= fewest_sites
                if has_head and findings.affords(client, genotype):
                    genotypes[client.index] = genotype
                    break
        return replace(findings, genotypes=genotypes)

    def cost(self, client: int, findings: Findings) -> Cost:
        """Return the cost of the winner of the client with this index, as measured if it was."""
        genotype = findings.genotypes[client]
        return findings.costs.get((client, genotype), self.space.facts(genotype).cost)

    def solver(
        self,
        genotype: Choices,
        findings: Findings,
        stage: str,
        round: int,
        images: int,
        classes: tuple[int, ...] | None = None,
        max_width: int | None = None,
    ) -> HeadSolver:
        """Make the solver of a network's common head.

        Args:
            genotype: The network.
            findings: What the search has decided so far.
            stage: The name of the stage that uses the solver.
            round: The round of that stage.
            images: About how many training images all sites use together. Half as many validate.
            classes: The class numbers that take part, or None for all.
            max_width: Features that are wider than this are projected to this width first.
        """
        eligible = Sample(train=0, val=0, classes=classes).eligible
        images = max(images, IMAGES_PER_CLASS * len(classes or self.setup.roster.classes))
        train_counts, val_counts, _ = np.sum([site.counts for site in self.members], 0)
        train_share = images / max(1, eligible(train_counts).sum())
        val_share = images / 2 / max(1, eligible(val_counts).sum())

        def sample_of(site: Member) -> Sample:
            """Size a site's sample in proportion to the images that it has."""
            train, val = (int(eligible(counts).sum()) for counts in site.counts[:2])
            return Sample(
                train=sample_size(train, train_share),
                val=sample_size(val, val_share),
                classes=classes,
            )

        cost, width = self.space.facts(genotype)
        projection = max_width if max_width and max_width < width else None
        return HeadSolver(
            stage=stage,
            round=round,
            name=network_name(genotype),
            blueprint=self.blueprint(genotype, findings),
            macs=cost.macs or 0,
            width=projection or width,
            sample_of=sample_of,
            projection=projection,
            **self.setup.solver_fields(),
        )

    def stage_fields(self, name: str, rounds: int, findings: StageResult) -> dict[str, Any]:
        """Return the constructor arguments that the stages of this search share.

        Args:
            name: The stage's name.
            rounds: Its number of rounds.
            findings: What the earlier stages decided.
        """
        fields = {"name": name, "rounds": rounds, "previous": findings, "candidates": self}
        return fields | {"tasks_per_round": len(self.members)}
