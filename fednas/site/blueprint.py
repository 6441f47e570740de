"""Blueprints: JSON recipes from which the coordinator and every site build the same learner.

A learner is the LightningModule of a federated method, wrapped around a network. A `NetworkSpec`
gives that network's input shape and number of classes. A candidate is an operation that an
architecture search may choose.
"""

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

Start = Mapping[str, Tensor]  # weights to start from, by their names in the state_dict

# The arguments of a learner's __init__ that no setting gives.
FILLED_IN_BY_THE_RUN = ("network", "settings", "search")
# What a SearchLearner replaces in order to search. A subclass's versions serve the search too.
SEARCH_HOOKS = {name for name in vars(SearchLearner) if name in dir(Learner) and name[0] != "_"}


class SearchSpec(Options):
    """The settings of a gradient-based search over cells, in a form that JSON can hold.

    Attributes:
        rules: The keyword arguments of `SearchRules`, other than its limits.
        budget: The most multiply-adds or parameters that a derived network may have.
        identities: The most skip connections in one cell, or None for any number.
        size: The channels and cells of the derived network that the budget applies to.
        candidates: The names of the operations that the search chooses among.
    """

    rules: dict[str, bool | int | float] = {}  # noqa: RUF012
    budget: Cost = Cost()
    identities: CountOrZero | None = None
    size: tuple[Count, Count] = (8, 3)
    candidates: tuple[str, ...] = ()

    def limits(self, spec: NetworkSpec) -> Limits:
        """Work out the limits on a derived network's cost and skip connections, for that input."""
        max_cost = self.budget.macs if self.budget.macs else self.budget.parameters
        if not max_cost:
            return Limits(identities=self.identities)
        measure: Measure = "macs" if self.budget.macs else "parameters"
        prices = Prices.of(measure, spec, *self.size, self.candidates)
        return Limits(prices, max_cost, self.identities)


class LearnerSpec(Options):
    """Names the class of a learner, and the arguments with which to build it.

    Attributes:
        target: The class's import path.
        arguments: Its own keyword arguments, from the settings.
        search: The settings of its search, if it is a SearchLearner.
        unsearching: Set where a subclass of SearchLearner is to train a derived network without
            searching: "together" with the other clients, or "alone".
    """

    target: str = f"{Learner.__module__}.Learner"
    arguments: dict[str, Any] = {}  # noqa: RUF012
    search: SearchSpec | None = None
    unsearching: Literal["together", "alone"] | None = None

    def learner(self, network: nn.Module, training: Training, spec: NetworkSpec) -> Learner:
        """Import the learner's class, and build one around a network.

        Args:
            network: The network that it trains.
            training: The settings of local training, such as the optimizer's.
            spec: The network's input shape and number of classes.
        """
        learner_class = locate(self.target, Learner)
        arguments = checked_arguments(learner_class, self.arguments, FILLED_IN_BY_THE_RUN)
        if self.search:
            rules: Any = self.search.rules
            arguments["search"] = SearchRules(**rules, limits=self.search.limits(spec))
        if self.unsearching:
            base = Local if self.unsearching == "alone" else Learner
            plain_hooks = {name: getattr(Learner, name) for name in SEARCH_HOOKS}
            learner_class = type(learner_class.__name__, (learner_class, base), plain_hooks)
        return learner_class(network, training, **arguments)


class Weights(Options):
    """Identifies a file of pretrained weights, which is never sent.

    The coordinator and each site find the file themselves, and check its checksum.
    """

    sha256: str
    architecture: str | None = None  # timm's name, by which the Hub or a folder has them
    revision: Annotated[str, Field(pattern=pretrained.REVISION)] | None = None  # on the Hub

    @classmethod
    def of(cls, path: Path, architecture: str | None, from_hub: bool) -> Self:
        """Identify the file of weights at `path`.

        Args:
            architecture: timm's name for the network, or None for a file that the user named.
            from_hub: Whether the file lies in the Hugging Face Hub's cache, which has its revision.
        """
        revision = pretrained.revision_of(path) if from_hub else None
        return cls(sha256=file_sha256(path), architecture=architecture, revision=revision)

    def find_file(self, user_path: Path | None) -> Path:
        """Return the path of these weights on this machine, after checking their checksum.

        Args:
            user_path: The file or folder that the user gave as `pretrained`. With None, the file
                is fetched from the Hugging Face Hub.
        """
        if user_path is None and self.architecture is None:
            raise FedNASError("This run starts from a file of weights. Give it as pretrained=PATH.")
        name = str(self.architecture)
        revisions = {name: self.revision} if self.revision else {}
        (path,) = pretrained.weight_files([name], user_path, revisions)
        if file_sha256(path) != self.sha256:
            raise FedNASError(
                f"{path} is not the file of weights that this run starts from. Give that one as "
                "pretrained=PATH."
            )
        return path


class Blueprint(Options):
    """All that is needed to build one learner, with its network and its initial weights.

    Attributes:
        spec: The network's input shape and number of classes.
        network: Which network to build.
        training: The settings of local training.
        method: The learner's class and arguments.
        augment: How training images are augmented.
        seed: The run's seed.
        weights: The pretrained weights to start from, if any.
        for_training: Arguments of the network that only training uses, such as drop path.
    """

    spec: NetworkSpec
    network: Network
    training: Training
    method: LearnerSpec = LearnerSpec()
    augment: Augmentation = Augmentation()
    seed: CountOrZero = 0
    weights: Weights | None = None
    for_training: dict[str, bool | float] = {}  # noqa: RUF012

    @property
    def key(self) -> str:
        """A hash of the whole blueprint, under which what is built from it can be cached."""
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()

    def imports(self) -> Iterator[str]:
        """Yield the import paths of all code that building and training the learner would load."""
        yield self.method.target
        yield from self.network.imports()
        if self.method.search:
            yield from filter(is_code, self.method.search.candidates)
        yield from filter(is_code, self.training.keep_local)
        for callback in (self.training.callbacks or {}).values():
            yield str(callback.get("_target_"))

    def with_tuning(self, tuning: Tuning) -> Self:
        """Return a copy with another `tuning`, which says what part of the network trains."""
        training = self.training.model_copy(update={"tuning": tuning})
        return self.model_copy(update={"training": training})

    def new_network(self) -> nn.Module:
        """Build the network alone, with weights from torch's present random state."""
        return self.network.build(self.spec, **self.for_training)

    def build(
        self, device: torch.device = CPU, own_file: Path | None = None, start: Start | None = None
    ) -> Learner:
        """Build the learner. Its weights come from the seed, the pretrained file, and then `start`.

        Args:
            device: Where to put it.
            own_file: The user's own file or folder of pretrained weights, or None for the Hub's.
            start: Weights that replace the others. Of a larger tensor, the first channels count.
        """
        with seeded_torch(stream(self.seed, "initial weights")):
            network = self.new_network()
            if self.weights:
                _copy_weights(network, self.backbone(self.weights.find_file(own_file)))
            _copy_weights(network, start or {})
            learner = self.method.learner(network.to(device), self.training, self.spec).to(device)
            _ = learner.sharing  # a cached property, which must see the initial tensors
        return learner

    def backbone(self, path: Path, strict: bool = False) -> Start:
        """Load a file's pretrained tensors, without its classifier, under this network's names.

        A network that is a part of a ResNet-18 gets the tensors of the whole one.

        Args:
            path: The safetensors file.
            strict: Whether to refuse a file that holds more than this network and a classifier.
        """
        if self.network.name == "backbone" and self.weights:
            architecture = str(self.weights.architecture)
            tensors = pretrained.load_body_weights(path, self.spec, architecture, strict=strict)
            return {BODY + name: tensor for name, tensor in tensors.items()}
        network_json = None if self.network.name == "resnet" else self.network.model_dump_json()
        return _load_backbone(path, file_sha256(path), self.spec, network_json, strict)


@lru_cache(maxsize=1)
def _load_backbone(
    path: Path, sha256: str, spec: NetworkSpec, network_json: str | None, strict: bool
) -> Start:
    """Load a file's pretrained tensors, without its classifier. The latest result is cached.

    Args:
        path: The safetensors file.
        sha256: Its checksum, which only keeps the cache from serving a file that has changed.
        spec: The network's input shape and number of classes.
        network_json: The network that the tensors must fit. None means a ResNet-18, whose channels
            are then sorted by importance, so that a narrower one can take the first.
        strict: Whether to refuse a file that holds more than the network and a classifier.
    """
    if network_json is None:
        resnet = pretrained.load_body_weights(path, spec, baselines.resnet18, strict=strict)
        return most_important_first(resnet)
    build = Network.model_validate_json(network_json).build
    return pretrained.load_body_weights(path, spec, build, strict=strict)


def file_sha256(path: Path) -> str:
    """Return a file's SHA-256, which is computed again only if the file has changed."""
    return _cached_sha256(path, path.stat().st_size, path.stat().st_mtime_ns)


@lru_cache
def _cached_sha256(path: Path, size: int, modified_ns: int) -> str:
    """Hash a file. Its size and time of modification serve only as keys of the cache."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@torch.no_grad()
def _copy_weights(network: nn.Module, weights: Start) -> None:
    """Copy weights into the network's tensors of the same names, cropped to their shapes."""
    if not weights:
        return
    for name, tensor in network.state_dict().items():
        if name in weights:
            tensor.copy_(leading(weights[name], tensor.shape))
