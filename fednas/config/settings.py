"""A run's settings, typed and checked. `conf/` holds their defaults and says what each is for."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    SerializeAsAny,
    field_validator,
    model_validator,
)

from fednas.config.plain import PlainSettings
from fednas.data.partition import Partition
from fednas.data.reader import Reader, Side
from fednas.data.splits import TEST_SHARE, VAL_SHARE
from fednas.errors import FedNASError
from fednas.federation.executors.base import Executor
from fednas.federation.privacy import Privacy
from fednas.federation.server_rules import FEDAVG, ServerRule
from fednas.learners.callbacks import Callbacks
from fednas.learners.search import SearchLearner
from fednas.learners.supervised import Learner
from fednas.learners.training import Training
from fednas.models.baselines import resnet18
from fednas.models.space import OPERATIONS, ZERO, is_own
from fednas.models.timm_models import timm_network
from fednas.options import (
    BelowOne,
    Component,
    Count,
    CountOrZero,
    NonNegative,
    Options,
    Positive,
    checked_arguments,
    locate,
)
from fednas.site.blueprint import FILLED_IN_BY_THE_RUN
from fednas.spaces.backbones import Backbones
from fednas.spaces.budget import as_written
from fednas.spaces.darts import Darts
from fednas.spaces.network import own_arguments
from fednas.spaces.picking import Control
from fednas.spaces.resnet import ResNets
from fednas.spaces.space import Space
from fednas.tracking.logger import Logger

Channels = Annotated[Count, Field(ge=2, le=1024)]
Cells = Annotated[Count, Field(le=200)]
HeldOut = Annotated[Positive, Field(lt=1)]
SHARED_ROUNDS, TRIAL_EPOCHS = 10, 2  # from random weights
MOST_CANDIDATES = 1000  # in a generation


def _by_target(base: type[Component]) -> BeforeValidator:
    def build(given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return locate(str(given.get("_target_", "")), base).model_validate(given)

    return BeforeValidator(build)


def _listed(given: Any) -> Any:
    """One entry needs no brackets, and none counts twice."""
    entries = given if isinstance(given, list | tuple) else [given]
    return [each for at, each in enumerate(entries) if each not in entries[:at]]


class Mode(Options):
    name: Literal["global", "personalized", "retrain", "transfer"]

    @property
    def personalized(self) -> bool:
        """Whether each client ends with a model of its own."""
        return self.name in ("personalized", "transfer")


class Baseline(Component):
    """Its further keys are the arguments of the learner, checked against their annotations."""

    model_config = ConfigDict(extra="allow")

    @property
    def learner_class(self) -> type[Learner]:
        return locate(self.target, Learner)

    @model_validator(mode="after")
    def _arguments_fit(self) -> Self:
        checked_arguments(self.learner_class, self.model_extra, FILLED_IN_BY_THE_RUN)
        return self


class Model(Component):
    """Its further keys are the arguments of the network, checked against their annotations."""

    model_config = ConfigDict(extra="allow")

    channels: Channels
    cells: Cells

    @model_validator(mode="after")
    def _arguments_fit(self) -> Self:
        own_arguments(locate(self.target), self.model_extra)
        return self


class SpaceChoice(Component):
    @property
    def space_class(self) -> type[Space]:
        return locate(self.target, Space)

    @model_validator(mode="after")
    def _is_a_space(self) -> Self:
        space = self.space_class
        if not hasattr(space, "network") or space.decisions is Space.decisions:
            raise ValueError(f"{self.target} must give `network` and `decisions`")
        return self


class BackboneChoice(SpaceChoice):
    """The further keys of space=backbones."""

    architectures: Annotated[tuple[str, ...], Field(min_length=1), BeforeValidator(_listed)]
    sizes: Annotated[tuple[Side, ...], Field(min_length=1), BeforeValidator(_listed)]
    max_macs: Count


def _with_its_keys(given: Any) -> Any:
    kind = isinstance(given, dict) and locate(str(given.get("_target_", "")))
    return BackboneChoice.model_validate(given) if kind is Backbones else given


DARTS = SpaceChoice.model_validate({"name": "darts", "_target_": "fednas.spaces.darts.Darts"})


class Search(Component):
    candidates: tuple[str, ...] = OPERATIONS
    alpha_weight_decay: NonNegative = 1e-3
    train_weight: NonNegative = 1.0
    halves: bool = True
    simultaneous: bool = False
    warmup_rounds: CountOrZero = 0
    max_identities: CountOrZero | None = None
    max_parameters: Count | None = None
    max_macs: Count | None = None
    cost_weight: NonNegative = 1.0
    budgets: Any = None
    pick: Literal["best", "imagenet", Control] = "best"

    @field_validator("budgets")
    @classmethod
    def _amounts(cls, given: Any) -> Any:
        """Text is read as YAML, for ids that Hydra's grammar cannot spell."""
        try:
            given = yaml.load(given, yaml.BaseLoader) if isinstance(given, str) else given
            if isinstance(given, dict):
                return {str(key): as_written(given[key]) for key in sorted(given, key=str)} or None
            entries = given if isinstance(given, list | tuple) else [given] * (given is not None)
            return tuple(map(as_written, entries)) or None
        except (ValueError, yaml.YAMLError, RecursionError):
            raise ValueError(
                "should be shares above 0 and up to 1, or amounts such as 50MMAC, 20ms and 5MB. "
                "Write them as [1,0.35], or by client as {clinic:0.15,phone:[20ms,5MB]}"
            ) from None

    @model_validator(mode="after")
    def _target_exists(self) -> Self:
        locate(self.target)
        return self

    @field_validator("candidates")
    @classmethod
    def _known_operations(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        own = sorted(set(filter(is_own, names)))
        if set(names) - {*OPERATIONS, *own} or not set(names) - {ZERO} or len(set(names)) < 2:
            raise ValueError(
                f"should list two or more of {', '.join(OPERATIONS)}, or your own module:function"
            )
        for name in own:
            locate(name)
        return (*(name for name in OPERATIONS if name in names), *own)


class Evolving(Search):
    """The further keys of search=evolution."""

    generations: Count
    population: Annotated[Count, Field(le=MOST_CANDIDATES)]
    images: Count
    fill: Annotated[NonNegative, Field(le=1)]
    shared_rounds: CountOrZero | None
    trial_epochs: CountOrZero | None

    def shared_rounds_of(self, settings: "Settings") -> int:
        default = 0 if settings.pretrained else SHARED_ROUNDS
        return default if self.shared_rounds is None else self.shared_rounds

    def trial_epochs_of(self, settings: "Settings") -> int:
        default = 0 if settings.pretrained else TRIAL_EPOCHS
        return default if self.trial_epochs is None else self.trial_epochs


class Halves(Search):
    """The further keys of search=halving."""

    images: Count
    head_images: Count
    lend: bool


def _of_its_kind(given: Any) -> Any:
    """`_target_` names a relaxation of α, or else the keys of a search without one."""
    kind: Any = isinstance(given, dict) and locate(str(given.get("_target_", "")))
    return kind.model_validate(given) if kind in (Evolving, Halves) else given


class Retrain(Options):
    rounds: Count
    local_epochs: Count
    lr: Positive
    channels: Channels
    cells: Cells
    drop_path: BelowOne = 0.0
    ramp_drop_path: bool = False
    auxiliary: bool = False
    share_weights: bool = True


class Settings(PlainSettings):
    """A key added here needs a default that changes nothing, and a line in `migrate.NEUTRAL`."""

    dataset: Annotated[SerializeAsAny[Reader], _by_target(Reader)]
    partition: Annotated[SerializeAsAny[Partition], _by_target(Partition)]
    mode: Mode
    baseline: Baseline
    model: Model
    space: Annotated[SerializeAsAny[SpaceChoice], BeforeValidator(_with_its_keys)] = DARTS
    search: Annotated[SerializeAsAny[Search], BeforeValidator(_of_its_kind)]
    retrain: Retrain
    privacy: Privacy
    server: Annotated[SerializeAsAny[ServerRule], _by_target(ServerRule)] = FEDAVG
    executor: Annotated[SerializeAsAny[Executor], _by_target(Executor)]
    logger: Annotated[SerializeAsAny[Logger], _by_target(Logger)]

    val_share: HeldOut = VAL_SHARE
    test_share: HeldOut = TEST_SHARE
    callbacks: Callbacks = None

    @property
    def among_backbones(self) -> bool:
        """A baseline that is given a model of its own ignores the space."""
        searches = issubclass(self.baseline.learner_class, SearchLearner)
        return isinstance(self.space, BackboneChoice) and (
            searches or self.model.name == "backbone"
        )

    @property
    def picks_networks(self) -> bool:
        """Whether each budget gets a network, from a search or from a control."""
        searches = issubclass(self.baseline.learner_class, SearchLearner) and not self.genotype
        return self.among_backbones or (searches and isinstance(self.search, Evolving))

    @property
    def trains_alpha(self) -> bool:
        return self.model.name == "supernet" and not (self.picks_networks or self.genotype)

    @property
    def uses_space(self) -> bool:
        """False for a fixed network, such as model=resnet18."""
        derived = (
            self.model.name in ("supernet", "derived", "backbone") or self.genotype is not None
        )
        return derived or self.among_backbones

    @property
    def in_darts(self) -> bool:
        return issubclass(self.space.space_class, Darts)

    @property
    def limited_size(self) -> str:
        """The group whose channels and cells make the network that an α's limits hold for."""
        as_model = self.mode.name == "personalized" and self.model.name == "derived"
        return "model" if as_model else "retrain"

    @property
    def timm_architecture(self) -> str | None:
        if self.uses_space or locate(self.model.target) is not timm_network:
            return None
        return (self.model.model_extra or {}).get("architecture")

    @property
    def has_known_weights(self) -> bool:
        """Whether pretrained=true can serve this network."""
        if self.uses_space:
            return issubclass(self.space.space_class, ResNets | Backbones)
        return locate(self.model.target) in (resnet18, timm_network)

    def schedules(self, searching: bool, retraining: bool) -> list[str]:
        """Those that are stretched over all of such a stage's rounds."""
        ramps = self.retrain.ramp_drop_path and self.retrain.drop_path
        used = {
            "schedule=cosine_rounds": self.schedule == "cosine_rounds",
            "search=sampled's temperature": searching and self.search.name == "sampled",
            "retrain.ramp_drop_path": retraining and ramps,
        }
        return [name for name in used if used[name]]

    def weights_path(self) -> Path | None:
        """Give the user's own file or folder of pretrained weights, if there is one."""
        if not isinstance(self.pretrained, str):
            return None
        path = Path(self.pretrained).expanduser()
        if not path.exists():
            raise FedNASError(f"pretrained: there is no file {path}. Check the path.")
        return path.absolute()

    def as_config(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True)

    def training(self, retraining: bool = False) -> Training:
        values = {name: getattr(self, name) for name in Training.model_fields}
        if retraining:
            values |= self.retrain.model_dump(include=set(Training.model_fields))
        return Training(**values)
