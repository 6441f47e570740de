"""A run's settings, typed and checked. `conf/` holds their defaults and says what each is for.

Each class checks one group of keys, such as `model.*`. A `Component` is a group that names Python
code by its import path, in `_target_`. The words used here:

- The baseline is the federated method, and its learner is the class with its client's code.
- A space is a family of networks to search, and a genotype describes one network in it.
- The DARTS search trains a supernet's architecture parameters α. The other searches, evolution and
  halving, have no α: they score candidate networks, and pick one for each client's budget.
- A backbone is a pretrained network, and `space=backbones` searches among those.
"""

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
from fednas.models.space import OPERATIONS, is_user_operation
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
# The defaults of search=evolution where it starts from random weights.
SHARED_ROUNDS = 10
TRIAL_EPOCHS = 2
MAX_POPULATION = 1000


def _by_target(base: type[Component]) -> BeforeValidator:
    """Make a validator that builds a group as the subclass of `base` that its `_target_` names."""

    def build(group: Any) -> Any:
        """Build that subclass from a dict of the group's keys. Leave other values to pydantic."""
        if not isinstance(group, dict):
            return group
        return locate(str(group.get("_target_", "")), base).model_validate(group)

    return BeforeValidator(build)


def _locate_target(group: Any) -> Any:
    """Import what a group's `_target_` names. Return None if the group is not a dict of keys."""
    if not isinstance(group, dict):
        return None
    return locate(str(group.get("_target_", "")))


def _as_unique_list(value: Any) -> list[Any]:
    """Return a list's entries without repeats. A single value counts as a list of one."""
    entries = value if isinstance(value, list | tuple) else [value]
    return [entry for index, entry in enumerate(entries) if entry not in entries[:index]]


class Mode(Options):
    """The `mode` group, which says what kind of result a run aims at."""

    name: Literal["global", "personalized", "retrain", "transfer"]

    @property
    def personalized(self) -> bool:
        """Whether each client ends with a model of its own."""
        return self.name in ("personalized", "transfer")


class Baseline(Component):
    """The `baseline` group. `_target_` names the learner, and further keys are its arguments."""

    model_config = ConfigDict(extra="allow")

    @property
    def learner_class(self) -> type[Learner]:
        """The learner's class, imported from `_target_`."""
        return locate(self.target, Learner)

    @model_validator(mode="after")
    def _check_arguments(self) -> Self:
        """Check the group's further keys against the annotations of the learner's constructor."""
        checked_arguments(self.learner_class, self.model_extra, FILLED_IN_BY_THE_RUN)
        return self


class Model(Component):
    """The `model` group. `_target_` builds the network, and further keys are its arguments."""

    model_config = ConfigDict(extra="allow")

    channels: Channels  # these two are the size of a network of DARTS cells
    cells: Cells

    @model_validator(mode="after")
    def _check_arguments(self) -> Self:
        """Check the group's further keys against the annotations of the network's builder."""
        own_arguments(locate(self.target), self.model_extra)
        return self


class SpaceChoice(Component):
    """The `space` group, whose `_target_` names the search space."""

    @property
    def space_class(self) -> type[Space]:
        """The search space's class, imported from `_target_`."""
        return locate(self.target, Space)

    @model_validator(mode="after")
    def _check_space(self) -> Self:
        """Check that the space's class defines how to build a network, and what to search over."""
        space = self.space_class
        if not hasattr(space, "network") or space.decisions is Space.decisions:
            raise ValueError(f"{self.target} must give `network` and `decisions`")
        return self


class BackboneChoice(SpaceChoice):
    """The `space` group under space=backbones: the pretrained networks and image sizes to try."""

    architectures: Annotated[tuple[str, ...], Field(min_length=1), BeforeValidator(_as_unique_list)]
    sizes: Annotated[tuple[Side, ...], Field(min_length=1), BeforeValidator(_as_unique_list)]
    max_macs: Count


def _build_space_group(group: Any) -> Any:
    """Build the `space` group as a `BackboneChoice` if it is that space. Pass any other on."""
    if _locate_target(group) is Backbones:
        return BackboneChoice.model_validate(group)
    return group


DARTS = SpaceChoice.model_validate({"name": "darts", "_target_": "fednas.spaces.darts.Darts"})


class SearchSettings(Component):
    """The keys of the `search` group that every kind of search has."""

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
    def _check_budgets(cls, budgets: Any) -> Any:
        """Check `search.budgets`, and return it as a tuple, a dict by client, or None if empty.

        A budget limits a client's network, as a share of the largest or an amount such as 20ms.
        Text is read as YAML, since Hydra's grammar cannot spell every client's name.
        """
        try:
            if isinstance(budgets, str):
                budgets = yaml.load(budgets, yaml.BaseLoader)
            if budgets is None:
                return None
            if isinstance(budgets, dict):
                clients = sorted(budgets, key=str)
                return {str(client): as_written(budgets[client]) for client in clients} or None
            entries = budgets if isinstance(budgets, list | tuple) else [budgets]
            return tuple(map(as_written, entries)) or None
        except (ValueError, yaml.YAMLError, RecursionError):
            raise ValueError(
                "should be shares above 0 and up to 1, or amounts such as 50MMAC, 20ms and 5MB. "
                "Write them as [1,0.35], or by client as {clinic:0.15,phone:[20ms,5MB]}"
            ) from None

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        """Check that `_target_` can be imported."""
        locate(self.target)
        return self

    @field_validator("candidates")
    @classmethod
    def _check_candidates(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        """Check the names of the operations that an edge may choose, and put them in one order.

        The built-in ones come first, and then the user's, which are named as `module:function`.
        """
        users_operations = sorted(set(filter(is_user_operation, names)))
        unknown = set(names) - {*OPERATIONS, *users_operations}
        if unknown or len(set(names)) < 2:
            raise ValueError(
                f"should list two or more of {', '.join(OPERATIONS)}, or your own module:function"
            )
        for name in users_operations:
            locate(name)
        return (*(name for name in OPERATIONS if name in names), *users_operations)


class Evolving(SearchSettings):
    """The `search` group under search=evolution. conf/search/evolution.yaml explains its keys."""

    generations: Count
    population: Annotated[Count, Field(le=MAX_POPULATION)]
    images: Count
    fill: Annotated[NonNegative, Field(le=1)]
    shared_rounds: CountOrZero | None
    trial_epochs: CountOrZero | None

    def shared_rounds_of(self, settings: "Settings") -> int:
        """Return the rounds that train the weights which all candidates share, before the search.

        If the key is unset, the run's `settings` decide: pretrained weights need no such rounds.
        """
        default = 0 if settings.pretrained else SHARED_ROUNDS
        return default if self.shared_rounds is None else self.shared_rounds

    def trial_epochs_of(self, settings: "Settings") -> int:
        """Return the epochs for which each candidate network trains before it is scored.

        If the key is unset, the run's `settings` decide: pretrained weights need no such epochs.
        """
        default = 0 if settings.pretrained else TRIAL_EPOCHS
        return default if self.trial_epochs is None else self.trial_epochs


class Halves(SearchSettings):
    """The `search` group under search=halving. conf/search/halving.yaml explains its keys."""

    images: Count
    head_images: Count
    lend: bool


def _build_search_group(group: Any) -> Any:
    """Build the `search` group as `Evolving` or `Halves` if its `_target_` names one of those.

    Any other is passed on, to become plain `SearchSettings`. Its `_target_` then names the way in
    which α mixes an edge's operations.
    """
    target = _locate_target(group)
    return target.model_validate(group) if target in (Evolving, Halves) else group


class Retrain(Options):
    """The `retrain` group: the size and the training of the network of a found genotype."""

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
    """All the settings of one run.

    A key added here needs a default that changes nothing, and a line in `migrate.NEUTRAL`, so that
    stored runs still open.
    """

    dataset: Annotated[SerializeAsAny[Reader], _by_target(Reader)]
    partition: Annotated[SerializeAsAny[Partition], _by_target(Partition)]
    mode: Mode
    baseline: Baseline
    model: Model
    space: Annotated[SerializeAsAny[SpaceChoice], BeforeValidator(_build_space_group)] = DARTS
    search: Annotated[SerializeAsAny[SearchSettings], BeforeValidator(_build_search_group)]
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
        """Whether the run searches among pretrained backbones.

        A baseline that is given a model of its own does not, even under space=backbones.
        """
        searches = issubclass(self.baseline.learner_class, SearchLearner)
        return isinstance(self.space, BackboneChoice) and (
            searches or self.model.name == "backbone"
        )

    @property
    def picks_networks(self) -> bool:
        """Whether the run picks a network for each budget, among backbones or by evolution."""
        searches = issubclass(self.baseline.learner_class, SearchLearner) and not self.genotype
        return self.among_backbones or (searches and isinstance(self.search, Evolving))

    @property
    def trains_alpha(self) -> bool:
        """Whether the run is a DARTS search, which trains a supernet's α."""
        return self.model.name == "supernet" and not (self.picks_networks or self.genotype)

    @property
    def uses_space(self) -> bool:
        """Whether the network comes from the search space, unlike a fixed one such as resnet18."""
        built_by_space = self.model.name in ("supernet", "derived", "backbone")
        return built_by_space or self.genotype is not None or self.among_backbones

    @property
    def in_darts(self) -> bool:
        """Whether the search space is that of DARTS cells."""
        return issubclass(self.space.space_class, Darts)

    @property
    def limited_size(self) -> str:
        """The name of the group, "model" or "retrain", that sizes the network under a budget.

        `search.max_parameters` and `search.max_macs` hold for that group's channels and cells.
        """
        as_model = self.mode.name == "personalized" and self.model.name == "derived"
        return "model" if as_model else "retrain"

    @property
    def timm_architecture(self) -> str | None:
        """The name that timm gives the network under model=timm, or None for any other model."""
        if self.uses_space or locate(self.model.target) is not timm_network:
            return None
        return (self.model.model_extra or {}).get("architecture")

    @property
    def has_known_weights(self) -> bool:
        """Whether we know where to download this network's weights, as pretrained=true needs."""
        if self.uses_space:
            return issubclass(self.space.space_class, ResNets | Backbones)
        return locate(self.model.target) in (resnet18, timm_network)

    def schedules(self, searching: bool, retraining: bool) -> list[str]:
        """Name the settings in use whose value in a round depends on the total number of rounds.

        Args:
            searching: Whether to include those that apply only during a search.
            retraining: Whether to include those that apply only while a found network retrains.
        """
        ramps = self.retrain.ramp_drop_path and self.retrain.drop_path > 0
        used = {
            "schedule=cosine_rounds": self.schedule == "cosine_rounds",
            "search=sampled's temperature": searching and self.search.name == "sampled",
            "retrain.ramp_drop_path": retraining and ramps,
        }
        return [name for name in used if used[name]]

    def weights_path(self) -> Path | None:
        """Return the user's own file or folder of pretrained weights, if there is one."""
        if not isinstance(self.pretrained, str):
            return None
        path = Path(self.pretrained).expanduser()
        if not path.exists():
            raise FedNASError(f"pretrained: there is no file {path}. Check the path.")
        return path.absolute()

    def as_config(self) -> dict[str, Any]:
        """Return the settings as plain JSON values, which `Settings.checked` reads back."""
        return self.model_dump(mode="json", by_alias=True)

    def training(self, retraining: bool = False) -> Training:
        """Return the clients' training settings. With `retraining`, `retrain.*` keys override."""
        values = {name: getattr(self, name) for name in Training.model_fields}
        if retraining:
            values |= self.retrain.model_dump(include=set(Training.model_fields))
        return Training(**values)
