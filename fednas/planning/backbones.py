"""The stages of space=backbones."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from fednas.config.settings import Halves
from fednas.errors import FedNASError
from fednas.federation.backbones.asking import Sites
from fednas.federation.backbones.fitting import Fitting
from fednas.federation.backbones.halving import Halving
from fednas.federation.backbones.heads import OwnHeads
from fednas.federation.backbones.tuning import Tuned
from fednas.federation.roster import largest_first
from fednas.federation.stage import Stage, StageResult
from fednas.models import pretrained
from fednas.planning.simulation import own_weights
from fednas.seeding import stream
from fednas.site.blueprint import Blueprint, Method, Weights, file_sha256
from fednas.spaces.backbones import EARLY, Backbones
from fednas.spaces.budget import budgets_of
from fednas.spaces.choices import Choices
from fednas.spaces.resnet import ResNets
from fednas.store.identity import checksum

if TYPE_CHECKING:
    from fednas.planning.plan import Maker, Plan

GROWTH = 4  # of the search's images, from its first round to its second
DEAREST_TRIAL = 500_000_000  # multiply-accumulates. Above it, one round takes minutes on a CPU.


class AmongBackbones:
    def __init__(self, plan: "Plan") -> None:
        settings, search, space = plan.settings, plan.settings.search, plan.blueprints.space
        assert isinstance(search, Halves)
        assert isinstance(space, Backbones)
        self.plan, self.settings, self.search, self.space = plan, settings, search, space
        resnet = ResNets("resnet", replace(space.spec, image_size=(64, 64)), 0, 0)
        ids = [client.id for client in plan.roster.clients]
        self.budgets = budgets_of(search.budgets, ids, resnet.whole_cost)
        self.sites = Sites(
            plan.roster,
            largest_first(plan.members),
            space,
            self.blueprint,
            personalized=settings.mode.personalized,
            balanced=settings.select == "balanced_accuracy",
            alone=not settings.baseline.learner_class.has_global_model,
            lend=search.lend,
        )
        images = (
            min(search.images, search.head_images),
            min(GROWTH * search.images, search.head_images),
        )
        self._searched = images if search.pick == "best" else ()
        searches: list[Maker] = [self._halving] * bool(self._searched)
        self.makers: list[Maker] = [self.fitting, *searches, self._heads, self._tuned]

    @cached_property
    def foreseen(self) -> StageResult:
        """Each budget's dearest network stands in for its winner."""
        own, names = own_weights(self.settings), self.space.architectures
        if own and own.is_file() and len(names) > 1:
            raise FedNASError(
                f"pretrained={own} is one file, for {len(names)} space.architectures. Give a "
                "folder with NAME.safetensors for each, or list that file's architecture alone."
            )
        found = self.fitting(StageResult((), own_file=own)).fitted()
        if own:  # a run knows the user's files by their content
            paths = [own] if own.is_file() else [own / f"{each}.safetensors" for each in names]
            sums = "".join(file_sha256(path) for path in paths if path.is_file())
            found = replace(found, pretrained=Weights(sha256=checksum(sums)))
        return found

    def blueprint(self, genotype: Choices, given: StageResult) -> Blueprint:
        name, spec = str(genotype["architecture"]), self.space.spec_of(genotype)
        plain = self.plan.blueprints.plain(genotype, self.settings.training(), given).tuned("head")
        augment = plain.augment.model_copy(update=pretrained.normalisation(name, spec.in_channels))
        own = {"spec": spec, "augment": augment, "weights": given.files.get(name)}
        return plain.model_copy(update=own)

    def fitting(self, given: StageResult) -> Fitting:
        control = None if self.search.pick == "best" else self._control
        fields = self._fields("budgets", 1, given)
        return Fitting(**fields, budgets=self.budgets, control=control, narrows=True)

    def _control(self, offers: Sequence[Choices]) -> Choices:
        whole = [each for each in offers if each["exit"] != EARLY] or offers
        if self.search.pick == "random":
            rng = stream(self.settings.seed, "control", *map(str, whole))
            return whole[int(rng.integers(len(whole)))]
        return max(whole, key=self.space.macs) if self.search.pick == "largest" else whole[-1]

    def _halving(self, given: StageResult) -> Stage:
        count = len({each["architecture"] for offers in given.offers for each in offers})
        fields = self._fields("halving", len(self._searched), given)
        summary = f"a search among up to {count} pretrained architecture{'s' * (count > 1)}"
        return Halving(**fields, images=self._searched, summary=summary, chooses=True)

    def _heads(self, given: StageResult) -> OwnHeads:
        fields, searched = self._fields("head", 1, given), max(self._searched, default=0)
        images, networks = self.search.head_images, _checksum_of(given)
        return OwnHeads(**fields, images=images, searched=searched, networks=networks)

    def _tuned(self, given: StageResult) -> Stage:
        settings, plan, tuning = self.settings, self.plan, self.settings.tuning
        training, distinct = settings.training(), {}
        if self.sites.alone:
            training = training.model_copy(update={"keep_local": ("*",)})
        for genotype in dict.fromkeys(given.genotypes):
            own = "lora" if tuning == "auto" else tuning
            if not settings.rounds or (
                tuning == "auto" and self.space.macs(genotype) > DEAREST_TRIAL
            ):
                own = "head"
            changes = {
                "training": training,
                "method": Method() if self.sites.alone else plan.method,
            }
            distinct[genotype] = (
                self.blueprint(genotype, given).model_copy(update=changes).tuned(own)
            )
        blueprints = [distinct[each] for each in given.genotypes]
        trained = [x for x in plan.members if blueprints[x.index].training.tuning != "head"]
        fields = plan.federated("train", given, blueprints, training, tested=True)
        count = min(plan.clients_per_round, len(trained or plan.members))
        fields |= {"rounds": settings.rounds * bool(trained), "tasks_per_round": count}
        fields |= {
            "server": replace(fields["server"], clients_per_round=count),
            "keep_better": None,
        }
        picked = f"by search.pick={self.search.pick}, " * (self.search.pick != "best")
        return Tuned(
            **fields,
            heads=self._heads(given),
            trained=trained,
            on_evidence=tuning == "auto",
            marks={each: checksum(str(each)) for each in distinct} if len(distinct) > 1 else {},
            networks=_checksum_of(given),
            summary=f"a backbone for each budget, {picked}tuning={tuning}",
            rounds_key="rounds",
            stretched=settings.schedules(searching=False, retraining=False),
        )

    def _fields(self, name: str, rounds: int, given: StageResult) -> dict[str, Any]:
        common = {"tasks_per_round": len(self.plan.members), "sites": self.sites}
        return {"name": name, "rounds": rounds, "given": given} | common


def _checksum_of(given: StageResult) -> str:
    return checksum("\n".join(map(str, given.genotypes)))
