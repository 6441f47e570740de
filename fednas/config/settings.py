"""A run's settings, typed and checked. `conf/` holds their defaults and says what each is for."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, Literal, Self, get_type_hints

import yaml
from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    SerializeAsAny,
    ValidationError,
    create_model,
    field_validator,
    model_validator,
)

from fednas.config.plain import PlainSettings
from fednas.data.partition import Partition
from fednas.data.reader import Reader
from fednas.data.splits import TEST_SHARE, VAL_SHARE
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
    locate,
)
from fednas.spaces.darts import Darts
from fednas.spaces.picking import Control
from fednas.spaces.resnet import ResNets
from fednas.spaces.space import Space
from fednas.tracking.logger import Logger

Channels = Annotated[Count, Field(ge=2, le=1024)]
Cells = Annotated[Count, Field(le=200)]
Share = Annotated[Positive, Field(le=1)]
HeldOut = Annotated[Positive, Field(lt=1)]
SHARED_ROUNDS, TRIAL_EPOCHS = 10, 2  # from random weights
FILLED_IN_BY_THE_RUN = ("network", "settings", "search")
SHAPED_BY_THE_RUN = ("channels", "cells", "candidates", "relaxation", "genotype")


def _by_target(base: type[Component]) -> BeforeValidator:
    def build(given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return locate(str(given.get("_target_", "")), base).model_validate(given)

    return BeforeValidator(build)


def _arguments(code: Any, given: Any, filled_in: Sequence[str]) -> dict[str, Any]:
    """For a function or a class, checked against its annotations."""
    hints = get_type_hints(code.__init__ if inspect.isclass(code) else code, include_extras=True)
    fields: dict[str, Any] = {
        name: (hints.get(name, Any), ... if each.default is each.empty else each.default)
        for name, each in inspect.signature(code).parameters.items()
        if name not in filled_in and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    return dict(create_model("Arguments", __base__=Options, **fields).model_validate(given))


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

    def learner(self) -> Callable[..., Learner]:
        arguments = _arguments(self.learner_class, self.model_extra, FILLED_IN_BY_THE_RUN)
        return partial(self.learner_class, **arguments)

    @model_validator(mode="after")
    def _arguments_fit(self) -> Self:
        self.learner()
        return self


class Model(Component):
    """Its further keys are the arguments of the network, checked against their annotations."""

    model_config = ConfigDict(extra="allow")

    channels: Channels
    cells: Cells

    def network(self) -> Callable[..., Any]:
        """Takes a NetworkSpec, and what the run knows of the cells."""
        code = locate(self.target)
        if not self.model_extra:
            return partial(code)
        spec = list(inspect.signature(code).parameters)[:1]
        checked = _arguments(code, self.model_extra, (*spec, *SHAPED_BY_THE_RUN))
        return partial(code, **{name: checked[name] for name in self.model_extra})

    @model_validator(mode="after")
    def _arguments_fit(self) -> Self:
        self.network()
        return self


class SpaceChoice(Component):
    @property
    def space_class(self) -> type[Space]:
        return locate(self.target, Space)

    @model_validator(mode="after")
    def _is_a_space(self) -> Self:
        if (
            not hasattr(self.space_class, "network")
            or self.space_class.decisions is Space.decisions
        ):
            raise ValueError(f"{self.target} must give `network` and `decisions`")
        return self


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
    budgets: tuple[Share, ...] | dict[str, Share] | None = None
    pick: Literal["best"] | Control = "best"

    @field_validator("budgets", mode="wrap")
    @classmethod
    def _shares(cls, given: Any, check: Callable[[Any], Any]) -> Any:
        """Text is read as YAML, for ids that Hydra's grammar cannot spell."""
        try:
            given = yaml.load(given, yaml.BaseLoader) if isinstance(given, str) else given
            checked = check([given] if isinstance(given, int | float | str) else given) or None
        except (ValidationError, yaml.YAMLError):
            raise ValueError(
                "should be shares above 0 and up to 1, as [1,0.35] or as {clinic:0.15,hospital:1}"
            ) from None
        return dict(sorted(checked.items())) if isinstance(checked, dict) else checked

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
    population: Count
    images: Count
    fill: Annotated[NonNegative, Field(le=1)]
    shared_rounds: CountOrZero | None
    trial_epochs: CountOrZero | None

    def shared_rounds_of(self, settings: "Settings") -> int:
        if self.shared_rounds is None:
            return 0 if settings.pretrained else SHARED_ROUNDS
        return self.shared_rounds

    def trial_epochs_of(self, settings: "Settings") -> int:
        if self.trial_epochs is None:
            return 0 if settings.pretrained else TRIAL_EPOCHS
        return self.trial_epochs


def _of_its_kind(given: Any) -> Any:
    """`_target_` names a relaxation of α, or else the keys of a search without one."""
    evolves = isinstance(given, dict) and locate(str(given.get("_target_", ""))) is Evolving
    return Evolving.model_validate(given) if evolves else given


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


class _Groups(Options):
    dataset: Annotated[SerializeAsAny[Reader], _by_target(Reader)]
    partition: Annotated[SerializeAsAny[Partition], _by_target(Partition)]
    mode: Mode
    baseline: Baseline
    model: Model
    space: SpaceChoice = DARTS
    search: Annotated[SerializeAsAny[Search], BeforeValidator(_of_its_kind)]
    retrain: Retrain
    privacy: Privacy
    server: Annotated[SerializeAsAny[ServerRule], _by_target(ServerRule)] = FEDAVG
    executor: Annotated[SerializeAsAny[Executor], _by_target(Executor)]
    logger: Annotated[SerializeAsAny[Logger], _by_target(Logger)]

    val_share: HeldOut = VAL_SHARE
    test_share: HeldOut = TEST_SHARE
    callbacks: Callbacks = None


class Settings(PlainSettings, _Groups):
    """A key added here needs a default that changes nothing, and a line in `identity.NEUTRAL`."""

    @property
    def picks_networks(self) -> bool:
        """Whether each budget gets a network, from search=evolution or from a control."""
        searches = issubclass(self.baseline.learner_class, SearchLearner) and not self.genotype
        return searches and isinstance(self.search, Evolving)

    @property
    def trains_alpha(self) -> bool:
        return self.model.name == "supernet" and not (self.picks_networks or self.genotype)

    @property
    def uses_space(self) -> bool:
        """False for a fixed network, such as model=resnet18."""
        return self.model.name in ("supernet", "derived") or self.genotype is not None

    @property
    def in_darts(self) -> bool:
        return issubclass(self.space.space_class, Darts)

    @property
    def timm_architecture(self) -> str | None:
        if self.uses_space or locate(self.model.target) is not timm_network:
            return None
        return (self.model.model_extra or {}).get("architecture")

    @property
    def has_known_weights(self) -> bool:
        """Whether pretrained=true can serve this network."""
        if self.uses_space:
            return issubclass(self.space.space_class, ResNets)
        return locate(self.model.target) in (resnet18, timm_network)

    def as_config(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True)

    def training(self, retraining: bool = False) -> Training:
        values = {name: getattr(self, name) for name in Training.model_fields}
        if retraining:
            values |= self.retrain.model_dump(include=set(Training.model_fields))
        return Training(**values)
