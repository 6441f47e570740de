"""How to build a learner, as checked JSON. The coordinator and every site build the same one."""

import hashlib
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from fednas.data.augment import Augmentation
from fednas.errors import FedNASError
from fednas.learners.ditto import Local
from fednas.learners.search import SearchLearner, SearchRules
from fednas.learners.sharing import is_code
from fednas.learners.supervised import Learner
from fednas.learners.training import Training, Tuning
from fednas.models import baselines, pretrained
from fednas.models.backbone import BODY
from fednas.models.importance import most_important_first
from fednas.models.spec import NetworkSpec
from fednas.options import Count, CountOrZero, Options, checked_arguments, locate
from fednas.seeding import CPU, seeded_torch, stream
from fednas.spaces.budget import Cost
from fednas.spaces.limits import Limits
from fednas.spaces.network import Network
from fednas.spaces.prices import Measure, Prices
from fednas.tensors import leading

Start = Mapping[str, Tensor]  # first weights, by name

FILLED_IN_BY_THE_RUN = ("network", "settings", "search")
# What a SearchLearner replaces in order to search. A subclass's versions serve the search too.
SEARCH_HOOKS = {name for name in vars(SearchLearner) if name in dir(Learner) and name[0] != "_"}


class Searching(Options):
    """`SearchRules`, with its limits still to be worked out."""

    rules: dict[str, bool | int | float] = {}  # noqa: RUF012
    budget: Cost = Cost()
    identities: CountOrZero | None = None
    size: tuple[Count, Count] = (8, 3)  # the channels and cells for which the budget holds
    candidates: tuple[str, ...] = ()

    def limits(self, spec: NetworkSpec) -> Limits:
        if not (most := self.budget.macs or self.budget.parameters):
            return Limits(identities=self.identities)
        measure: Measure = "macs" if self.budget.macs else "parameters"
        return Limits(Prices.of(measure, spec, *self.size, self.candidates), most, self.identities)


class Method(Options):
    target: str = f"{Learner.__module__}.Learner"
    arguments: dict[str, Any] = {}  # noqa: RUF012
    search: Searching | None = None
    # A subclass of SearchLearner trains a derived network too, with other clients or alone.
    unsearching: Literal["together", "alone"] | None = None

    def learner(self, network: nn.Module, training: Training, spec: NetworkSpec) -> Learner:
        kind = locate(self.target, Learner)
        arguments = checked_arguments(kind, self.arguments, FILLED_IN_BY_THE_RUN)
        if self.search:
            rules: Any = self.search.rules
            arguments["search"] = SearchRules(**rules, limits=self.search.limits(spec))
        if self.unsearching:
            bases = kind, Local if self.unsearching == "alone" else Learner
            kind = type(kind.__name__, bases, {x: getattr(Learner, x) for x in SEARCH_HOOKS})
        return kind(network, training, **arguments)


class Weights(Options):
    """Pretrained weights never travel. Each side finds them itself, and checks their checksum."""

    sha256: str
    architecture: str | None = None  # timm's name, by which the Hub or a folder has them
    revision: Annotated[str, Field(pattern=pretrained.REVISION)] | None = None  # on the Hub

    @classmethod
    def of(cls, path: Path, architecture: str | None, from_hub: bool) -> Self:
        revision = pretrained.revision_of(path) if from_hub else None
        return cls(sha256=file_sha256(path), architecture=architecture, revision=revision)

    def file(self, own: Path | None) -> Path:
        if own is None and self.architecture is None:
            raise FedNASError("This run starts from a file of weights. Give it as pretrained=PATH.")
        name = str(self.architecture)
        (path,) = pretrained.files_of([name], own, {name: self.revision} if self.revision else {})
        if file_sha256(path) != self.sha256:
            raise FedNASError(
                f"{path} is not the file of weights that this run starts from. Give that one as "
                "pretrained=PATH."
            )
        return path


class Blueprint(Options):
    spec: NetworkSpec
    network: Network
    training: Training
    method: Method = Method()
    augment: Augmentation = Augmentation()
    seed: CountOrZero = 0
    weights: Weights | None = None
    for_training: dict[str, bool | float] = {}  # noqa: RUF012  # such as drop path

    @property
    def key(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()

    def imports(self) -> Iterator[str]:
        """All that building and training it would import."""
        yield self.method.target
        yield from self.network.imports()
        yield from filter(is_code, self.method.search.candidates if self.method.search else ())
        yield from filter(is_code, self.training.keep_local)
        yield from (str(each.get("_target_")) for each in (self.training.callbacks or {}).values())

    def tuned(self, tuning: Tuning) -> Self:
        training = self.training.model_copy(update={"tuning": tuning})
        return self.model_copy(update={"training": training})

    def new_network(self) -> nn.Module:
        return self.network.build(self.spec, **self.for_training)

    def build(
        self, device: torch.device = CPU, own_file: Path | None = None, start: Start | None = None
    ) -> Learner:
        """From the seed's weights, then the pretrained ones, and then any in `start`."""
        with seeded_torch(stream(self.seed, "initial weights")):
            network = self.new_network()
            if self.weights:
                _inherit(network, self.backbone(self.weights.file(own_file)))
            _inherit(network, start or {})
            learner = self.method.learner(network.to(device), self.training, self.spec).to(device)
            _ = learner.sharing  # now, while its tensors are the initial ones
        return learner

    def backbone(self, path: Path, strict: bool = False) -> Start:
        """That file's tensors for this network. A part of a ResNet-18 takes them from the whole."""
        if self.network.name == "backbone" and self.weights:
            name = str(self.weights.architecture)
            whole = pretrained.backbone(path, self.spec, name, strict=strict)
            return {BODY + each: whole[each] for each in whole}
        network = "" if self.network.name == "resnet" else self.network.model_dump_json()
        return _backbone(path, file_sha256(path), self.spec, network, strict)


@lru_cache(maxsize=1)
def _backbone(path: Path, sha256: str, spec: NetworkSpec, network: str, strict: bool) -> Start:
    build = Network.model_validate_json(network).build if network else baselines.resnet18
    found = pretrained.backbone(path, spec, build, strict=strict)
    return found if network else most_important_first(found)


def file_sha256(path: Path) -> str:
    return _sha256(path, path.stat().st_size, path.stat().st_mtime_ns)


@lru_cache
def _sha256(path: Path, *version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@torch.no_grad()
def _inherit(network: nn.Module, weights: Start) -> None:
    for name, tensor in network.state_dict().items() if weights else ():
        if name in weights:
            tensor.copy_(leading(weights[name], tensor.shape))
