"""The stages of the search among pretrained backbones (space=backbones), in their order.

A genotype (`Choices`) names a pretrained architecture, an image size and an exit: the last layer,
or an earlier one. `Findings` holds what the stages so far have decided, and each stage is made from
the findings of the one before it.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fednas.config.settings import Halves
from fednas.errors import FedNASError
from fednas.federation.channel import Channel
from fednas.federation.federated import Federated
from fednas.federation.roster import Member
from fednas.federation.stage import Stage, StageResult
from fednas.heads.first_heads import NetworkSites
from fednas.learners.search import SearchLearner
from fednas.learners.training import Training
from fednas.models import pretrained
from fednas.searches.backbones.candidates import Candidates, Findings
from fednas.searches.backbones.halve import Halving
from fednas.searches.backbones.measure import Budgets
from fednas.searches.backbones.solve import CommonHeads, SolvedHeads, StartingHeads
from fednas.searches.backbones.tune import Tuning
from fednas.searches.final_training import FinalTraining
from fednas.searches.recipe import Recipe
from fednas.searches.setup import Setup, network_name, networks_checksum, stored_text
from fednas.searches.unshared import keeping_unshared_local
from fednas.seeding import stream
from fednas.site.blueprint import Blueprint, LearnerSpec, Weights, file_sha256
from fednas.spaces.backbones import EARLY, Backbones
from fednas.spaces.budget import budgets_of
from fednas.spaces.choices import Choices
from fednas.spaces.resnet import ResNets
from fednas.store.identity import checksum

GROWTH = 4  # of the search's images, from its first round to its second
LARGEST_TRIAL = 500_000_000  # multiply-accumulates. Above it, one round takes minutes on a CPU.
HEADS_FOLDER = "heads"  # the third release kept heads of another kind under "head"


class BackboneRecipe(Recipe):
    """Measures the candidates, halves them, solves the winners' heads, and tunes the winners.

    Under another baseline, that baseline's learner trains the same winners.
    """

    def __init__(self, setup: Setup) -> None:
        """Choose the stages from the run's settings, and read each client's budget."""
        settings = setup.settings
        search = settings.search
        space = setup.blueprints.space
        assert isinstance(search, Halves)
        assert isinstance(space, Backbones)
        self.search = search
        self.space = space
        self.candidates = Candidates(setup, space, search.lend)
        # A budget that is given as a share refers to a ResNet-18 at 64 px.
        resnet = ResNets("resnet", replace(space.spec, image_size=(64, 64)), 0, 0)
        ids = [client.id for client in setup.roster.clients]

        steps: list[Any] = [self._budgets]
        if search.pick == "best":
            steps.append(self._halving)
        if self.candidates.alone or issubclass(settings.baseline.learner_class, SearchLearner):
            steps += [self._common_heads, self._tuning]
        else:
            steps += [self._starting_heads, self._baseline_training]
        super().__init__(setup, steps, (), budgets_of(search.budgets, ids, resnet.whole_cost))

    @cached_property
    def start(self) -> Findings:
        """The first stage's input, in which each budget's most expensive network is its winner.

        No weights are downloaded yet.
        """
        own_file = self.setup.settings.weights_path()
        names = self.space.architectures
        if own_file and own_file.is_file() and len(names) > 1:
            raise FedNASError(
                f"pretrained={own_file} is one file, for {len(names)} space.architectures. Give a "
                "folder with NAME.safetensors for each, or list that file's architecture alone."
            )
        findings = self._budgets(Findings((), own_file=own_file)).find_offers()
        if own_file is None:
            return findings
        # A run knows the user's files by their content.
        paths = (
            [own_file]
            if own_file.is_file()
            else [own_file / f"{name}.safetensors" for name in names]
        )
        sums = "".join(file_sha256(path) for path in paths if path.is_file())
        return replace(findings, pretrained=Weights(sha256=checksum(sums)))

    def foreseen(self, latest: StageResult | None = None) -> Findings:
        """Return the latest or the initial findings, without weights, to forecast the time."""
        findings = latest or self.start
        assert isinstance(findings, Findings)
        return replace(findings, files={})

    def rehearse(self, channel: Channel) -> Findings:
        """For a dry run, have the sites measure the candidates, and announce any download."""
        budgets = self._budgets(self.start)
        findings = budgets.find_measured_offers(channel)
        if not findings.own_file:
            pretrained.announce_download(budgets.architectures(findings))
        return findings

    def fetch_weights(self) -> list[Path]:
        """Download the weights of every architecture that may fit a budget, and list the files."""
        # The run's machine may be quicker than this one, so no budget in ms rules anything out.
        architectures = self._budgets(self.start).architectures(self.start)
        return pretrained.weight_files(architectures, self.start.own_file)

    @cached_property
    def _method(self) -> LearnerSpec:
        """The description of the learner that trains the winners."""
        return FinalTraining(self.setup, self.start.genotypes[0]).method

    def _budgets(self, findings: Findings) -> Budgets:
        """Make the stage that finds each architecture's largest network within each budget."""
        control = None if self.search.pick == "best" else self._pick_by_rule
        fields = self.candidates.stage_fields("budgets", 1, findings)
        return Budgets(**fields, budgets=self.budgets, control=control, narrows=True)

    def _pick_by_rule(self, offers: Sequence[Choices]) -> Choices:
        """Pick a network without a search: at random, the largest, or the best on ImageNet.

        Args:
            offers: The networks that fit one budget, in ascending order of ImageNet accuracy.
        """
        whole = [offer for offer in offers if offer["exit"] != EARLY] or offers
        if self.search.pick == "random":
            rng = stream(self.setup.settings.seed, "control", *map(stored_text, whole))
            return whole[int(rng.integers(len(whole)))]
        if self.search.pick == "largest":
            return max(whole, key=self.space.macs)
        return whole[-1]

    def _halving(self, findings: Findings) -> Halving:
        """Make the stage that scores the candidates in two rounds, and keeps the best."""
        search = self.search
        images = [
            min(count, search.head_images) for count in (search.images, GROWTH * search.images)
        ]
        count = len({offer["architecture"] for offers in findings.offers for offer in offers})
        among = "1 pretrained architecture" if count == 1 else f"{count} pretrained architectures"
        fields = self.candidates.stage_fields("halving", len(images), findings)
        return Halving(
            **fields, images=images, summary=f"a search among up to {among}", is_search=True
        )

    def _common_heads(self, findings: Findings) -> Stage:
        """Make the stage that solves each winner's common head from the sites' pooled sums."""

        def cached_images(genotype: Choices, sites: Sequence[Member]) -> int:
            """Count the images whose features these sites still hold from the halving."""
            if self.search.pick != "best":
                return 0
            return self._halving(findings).cached_images(genotype, sites)

        findings = self.candidates.serving_test_sites(findings)
        return CommonHeads(
            **self.candidates.stage_fields("head", 1, findings),
            folder=HEADS_FOLDER,
            networks=networks_checksum(findings.genotypes),
            heads=SolvedHeads(self.candidates, findings, self.search.head_images),
            cached_images=cached_images,
        )

    def _tuning(self, findings: Findings) -> Stage:
        """Make the stage that fine-tunes the winners, with solved heads, and tests them."""
        setup = self.setup
        settings = setup.settings
        training = settings.training()
        if self.candidates.alone:
            training = training.model_copy(update={"keep_local": ("*",)})
        method = LearnerSpec() if self.candidates.alone else self._method
        blueprints = self._trainable(findings, training, method=method)
        trained = [
            site for site in setup.members if blueprints[site.index].training.tuning != "head"
        ]
        fields = self._training_fields(findings, blueprints)
        sampled = min(setup.clients_per_round, len(trained or setup.members))
        fields.update(
            rounds=settings.rounds if trained else 0,
            tasks_per_round=sampled,
            server=replace(fields["server"], clients_per_round=sampled),
            keep_better=None,
        )
        stage = Tuning(
            **fields,
            heads=SolvedHeads(self.candidates, findings, self.search.head_images),
            first_stage=HEADS_FOLDER,
            trained=trained,
            on_evidence=settings.tuning == "auto",
        )
        return keeping_unshared_local(stage) if settings.secure_aggregation else stage

    def _starting_heads(self, findings: Findings) -> Stage:
        """Make the stage that solves the heads from which another baseline starts training."""
        findings = self.candidates.serving_test_sites(findings)
        by_genotype = {}
        for genotype in dict.fromkeys(findings.genotypes):
            solver = self.candidates.solver(genotype, findings, "head", 1, self.search.head_images)
            sites = self.candidates.helpers(genotype, findings)
            owners = [site for site in self.candidates.owners(genotype, findings) if site.train]
            if solver.can_pool(sites):
                by_genotype[genotype] = NetworkSites(solver, sites)
            elif owners:
                by_genotype[genotype] = NetworkSites(solver, owners[:1], keeps_head=True)
        return StartingHeads(
            **self.candidates.stage_fields("head", 1, findings),
            networks=networks_checksum(findings.genotypes),
            by_genotype=by_genotype,
            classes=self.setup.roster.classes,
        )

    def _baseline_training(self, findings: Findings) -> Stage:
        """Make the stage in which another baseline trains the winners, heads included."""
        settings = self.setup.settings
        blueprints = self._trainable(
            findings, settings.training(), method=self._method, for_training={"trains_head": True}
        )
        fields = self._training_fields(findings, blueprints)
        if not settings.baseline.learner_class.has_global_model:
            fields["keep_better"] = None
        stage = Federated(**fields)
        return keeping_unshared_local(stage) if settings.secure_aggregation else stage

    def _trainable(self, findings: Findings, training: Training, **changes: Any) -> list[Blueprint]:
        """Return each client's blueprint: its winner, with the kind of fine-tuning that it gets.

        Args:
            findings: Holds each client's winner.
            training: The local training settings.
            **changes: Further blueprint fields to set.
        """
        settings = self.setup.settings
        distinct = {}
        for genotype in dict.fromkeys(findings.genotypes):
            tuning = settings.tuning
            if tuning == "auto":
                tuning = "lora" if self.space.macs(genotype) <= LARGEST_TRIAL else "head"
            frozen = self.candidates.blueprint(genotype, findings)
            blueprint = frozen.model_copy(update={"training": training, **changes})
            distinct[genotype] = blueprint.with_tuning(tuning if settings.rounds else "head")
        return [distinct[genotype] for genotype in findings.genotypes]

    def _training_fields(self, findings: Findings, blueprints: list[Blueprint]) -> dict[str, Any]:
        """Return the last stage's constructor arguments, given each client's blueprint."""
        setup, settings = self.setup, self.setup.settings
        networks = dict.fromkeys(findings.genotypes)
        picked = "" if self.search.pick == "best" else f"by search.pick={self.search.pick}, "
        fields = setup.federated_fields("train", findings, blueprints, settings.training(), True)
        names = {genotype: network_name(genotype) for genotype in networks}
        return fields | {
            "marks": names if len(networks) > 1 else {},
            "networks_apart": True,
            "costs": [self.candidates.cost(site.index, findings) for site in setup.roster.clients],
            "networks": networks_checksum(findings.genotypes),
            "summary": f"a backbone for each budget, {picked}tuning={settings.tuning}",
            "rounds_key": "rounds",
            "round_schedules": settings.schedules(searching=False, retraining=False),
        }
