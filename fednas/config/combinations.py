"""Refuses settings that are each valid, but make no sense together.

Each `_..._problems` function checks one topic of a run's settings, and yields an error message for
every conflict that it finds. The words used here:

- The baseline is the federated method, and its learner is the class with its client's code.
- A space is a family of networks to search, and a genotype describes one network in it.
- The DARTS search trains a supernet's architecture parameters α. Evolution and halving have no α:
  they score candidate networks, and pick one for each budget. Backbones are pretrained networks.
"""

from collections.abc import Iterator

from fednas.config.settings import BackboneChoice, Evolving, Halves, Settings
from fednas.errors import FedNASError
from fednas.federation.server_rules import ServerRule
from fednas.learners.meta import MetaLearner
from fednas.learners.search import SearchLearner
from fednas.learners.supervised import Learner
from fednas.models.architecture import SearchNetwork
from fednas.models.derived import DerivedNetwork
from fednas.models.space import IDENTITY, ZERO
from fednas.options import locate


def refuse_nonsense(settings: Settings) -> None:
    """Raise a `FedNASError` for the first conflict among the settings, if there is any."""
    checks = (
        _backbone_problems,
        _mode_problems,
        _retrain_model_problems if settings.mode.name == "retrain" else _model_problems,
        _space_problems,
        _picking_problems,
        _limit_problems,
        _pretrained_and_head_problems,
        _step_problems,
        _privacy_problems,
        _sharing_problems,
        _secure_aggregation_problems,
    )
    for check in checks:
        for problem in check(settings):
            raise FedNASError(problem)


def _backbone_problems(settings: Settings) -> Iterator[str]:
    """Yield a message for each conflict with the search among backbones, or for its absence."""
    search, pick = settings.search, settings.search.pick
    if isinstance(settings.space, BackboneChoice) and settings.uses_space:
        if settings.genotype or settings.model.model_extra or not settings.among_backbones:
            yield (
                "space=backbones finds its own networks. For one of them, use baseline=fednas "
                "space.architectures=[NAME] space.sizes=[N], and to draw one search.pick=random."
            )
    elif isinstance(settings.space, BackboneChoice) and settings.tuning == "auto":
        yield (
            f"space=backbones finds the network that baseline={settings.baseline.name} trains. To "
            f"train model={settings.model.name} in its place, use space=resnet."
        )
    elif settings.model.name == "backbone":
        yield "model=backbone is the network that space=backbones finds. Add that space."
    elif pick == "imagenet" or (settings.uses_space and isinstance(search, Halves)):
        yield "search=halving and search.pick=imagenet belong to space=backbones. Use that space."
    if not settings.among_backbones:
        return
    if not isinstance(search, Halves):
        yield f"space=backbones is searched by halving. Remove search={search.name}."
    if pick in ("uniform", "shallow"):
        yield f"search.pick={pick} narrows a ResNet. Use imagenet, largest or random."
    if not settings.pretrained:
        yield "space=backbones needs pretrained weights. For random ones, use space=resnet."
    if settings.freeze_backbone:
        yield "Among backbones, tuning=head leaves the body as it is. Remove freeze_backbone."
    learner = settings.baseline.learner_class
    if settings.keep_local and issubclass(learner, SearchLearner):
        yield "Among backbones, heads are sites' own and BN is frozen already. Remove keep_local."
    if getattr(search, "lend", False) and learner.trains_alone():
        yield "Under baseline=local no site shares its sums. Remove search.lend."


def _mode_problems(settings: Settings) -> Iterator[str]:
    """Yield a message for each conflict between the baseline and the mode, or a given genotype."""
    mode, model, baseline = settings.mode.name, settings.model.name, settings.baseline.name
    learner = settings.baseline.learner_class
    searches = issubclass(learner, SearchLearner)
    has_genotype = settings.genotype is not None

    if mode == "transfer" and not searches:
        yield (
            f"mode=transfer trains the clients' searched genotypes. Remove baseline={baseline}. "
            "To train each client alone, add retrain.share_weights=false."
        )
    if mode != "transfer" and not settings.retrain.share_weights:
        yield "retrain.share_weights=false belongs to mode=transfer. Add that, or remove it."
    if learner.only_personalized and mode != "personalized":
        yield f"baseline={baseline} gives each client its own model. Add mode=personalized."
    if baseline == "random" and (has_genotype or mode == "retrain"):
        yield "baseline=random draws its own genotype. Remove it, or genotype= and mode=retrain."
    if baseline == "random" and model != "derived":
        yield f"baseline=random trains a derived network. Remove model={model}."


def _retrain_model_problems(settings: Settings) -> Iterator[str]:
    """Yield a message if mode=retrain lacks its genotype, or is given another network to train."""
    model = settings.model
    searches = issubclass(settings.baseline.learner_class, SearchLearner)
    if settings.genotype is None:
        yield "mode=retrain needs a genotype, such as genotype=FedNAS_V1 or genotype=RUN_DIR."
    if searches and model.name not in ("supernet", "derived"):
        yield f"mode=retrain trains the genotype's network. Remove model={model.name}."
    is_customised = bool(model.model_extra) or locate(model.target) is not SearchNetwork
    if model.name == "supernet" and is_customised:
        yield "mode=retrain builds no supernet. Remove its settings, or use model=derived."


def _model_problems(settings: Settings) -> Iterator[str]:
    """Yield a message for each way in which the model misfits the baseline, genotype or search."""
    mode, model, baseline = settings.mode.name, settings.model.name, settings.baseline.name
    searches = issubclass(settings.baseline.learner_class, SearchLearner)
    has_genotype = settings.genotype is not None

    if searches and model != "supernet":
        yield f"baseline={baseline} searches a supernet. For model={model}, add baseline=fedavg."
    if not searches and model == "supernet":
        yield f"baseline={baseline} has no step for α. Remove model=supernet, or the baseline."
    if has_genotype and model != "derived" and mode != "transfer":
        yield (
            f"A genotype has no use with model={model}. To train it, use mode=retrain, "
            "or model=derived with a baseline such as fedavg."
        )
    if not has_genotype and model == "derived" and baseline != "random":
        yield "model=derived needs a genotype, such as genotype=FedNAS_V1."
    if isinstance(settings.search, Evolving | Halves):
        return  # a baseline that does not search ignores these, as it does α's keys
    groups = locate(settings.search.target).channel_groups
    if not searches and settings.search.name != "dense":
        yield f"baseline={baseline} does not search. Remove search={settings.search.name}."
    if searches and settings.model.channels % groups:
        yield f"search={settings.search.name} needs model.channels to be a multiple of {groups}."


def _space_problems(settings: Settings) -> Iterator[str]:
    """Yield a message if the splits leave too little, or a DARTS key meets another search."""
    search, space, model = settings.search, settings.space.name, settings.model
    if settings.val_share + settings.test_share > 0.9:
        yield "val_share and test_share leave under a tenth of the images to train on. Lower them."
    if not settings.uses_space or (settings.in_darts and not settings.picks_networks):
        return
    if settings.trains_alpha:
        yield f"search={search.name} has an α for space=darts alone. Add search=evolution."
    for key in ("max_parameters", "max_macs", "max_identities"):
        if getattr(search, key) is not None:
            yield f"search.{key} limits an α. Use search=evolution with search.budgets."
    is_built_in = locate(model.target) in (SearchNetwork, DerivedNetwork) and not model.model_extra
    if not is_built_in and not settings.among_backbones:
        yield f"Here space={space} builds the network. Remove the model's own _target_ and keys."
    retrains = not settings.picks_networks and settings.mode.name != "personalized"
    if retrains and (settings.retrain.drop_path or settings.retrain.auxiliary):
        yield (
            f"space={space} has no drop path and no auxiliary head. "
            "Use retrain.drop_path=0 retrain.auxiliary=false."
        )


def _picking_problems(settings: Settings) -> Iterator[str]:
    """Yield a message for each conflict with evolution or halving, or their keys used alone."""
    search = settings.search
    if not settings.picks_networks:
        for key, is_set in (("budgets", bool(search.budgets)), ("pick", search.pick != "best")):
            if is_set:
                yield (
                    f"search.{key} needs space=backbones, or baseline=fednas with "
                    "search=evolution, and no genotype or model. Use those, or remove it."
                )
        return
    if settings.mode.name == "transfer":
        yield f"search={search.name} gives each client a network already. Use mode=personalized."
    if settings.privacy.private:
        yield (
            f"privacy=dp does not cover the scores and networks of search={search.name}. Use "
            "privacy=none, or train a genotype that was found on public images."
        )
    if search.warmup_rounds or settings.privacy.local_alpha:
        yield f"search={search.name} has no α. Remove search.warmup_rounds and privacy.local_alpha."


def _pretrained_and_head_problems(settings: Settings) -> Iterator[str]:
    """Yield a message for each conflict over how a model starts, and which of its weights train.

    That covers `pretrained`, `tuning`, `freeze_backbone`, `closed_form_head` and `keep_better`.
    """
    if settings.keep_better and not settings.mode.personalized:
        yield (
            "keep_better chooses between a client's own model and the global one. "
            "Use mode=personalized, or keep_better=false."
        )
    if settings.among_backbones:
        return
    baseline = settings.baseline
    if settings.uses_space:
        network = f"space={settings.space.name}"
    else:
        network = f"model={settings.model.name}"
    has_users_weights = isinstance(settings.pretrained, str) and not settings.uses_space
    if settings.pretrained and not (settings.has_known_weights or has_users_weights):
        yield (
            f"There are no pretrained weights for {network}. Use pretrained=false, or "
            "space=resnet, model=resnet18 or model=timm."
        )
    frozen = "freeze_backbone" if settings.freeze_backbone else f"tuning={settings.tuning}"
    if settings.frozen_body and settings.uses_space:
        yield (
            f"A network of {network} has to be trained. For {frozen}, use a whole one: "
            "baseline=fedavg model=resnet18 pretrained=true."
        )
    if settings.tuning == "auto":
        yield "tuning=auto belongs to the search of space=backbones. Use tuning=head, lora or full."
    if settings.tuning != "full" and not settings.pretrained:
        yield f"tuning={settings.tuning} keeps the first weights. Add pretrained=true."
    if settings.tuning == "lora" and settings.freeze_backbone:
        yield "freeze_backbone trains the head alone, and tuning=lora adapters too. Remove one."
    if not (settings.rounds or settings.closed_form_head):
        yield "rounds=0 leaves a random head. Add closed_form_head=true, or raise rounds."
    if settings.closed_form_head and settings.trains_alpha:
        yield "closed_form_head suits fixed networks and search=evolution. Remove it."
    if settings.closed_form_head and settings.privacy.private:
        yield "privacy=dp does not cover the sums of closed_form_head. Use closed_form_head=false."
    for key in ("closed_form_head", "keep_better"):
        if getattr(settings, key) and not baseline.learner_class.has_global_model:
            yield f"baseline={baseline.name} has no global model. Use {key}=false."


def _step_problems(settings: Settings) -> Iterator[str]:
    """Yield a message for each conflict with `compile`, `precision` or `max_seconds`."""
    baseline = settings.baseline
    if settings.compile and issubclass(baseline.learner_class, MetaLearner):
        yield f"baseline={baseline.name} swaps weights in every step. Remove compile=true."
    if settings.compile and settings.search.name == "sampled":
        yield "search=sampled has a new graph in every step. Remove compile=true."
    if getattr(baseline, "hessian_free", False) and settings.precision != "float32":
        yield "baseline.hessian_free needs steps too fine for bfloat16. Use precision=float32."
    if not settings.max_seconds:
        return
    # A run that the clock ends must equal a run of that many rounds.
    planned = settings.schedules(searching=True, retraining=True)
    if settings.privacy.epsilon:
        planned.append("privacy.epsilon")
    for setting in planned:
        yield f"{setting} is planned over all rounds, which max_seconds cuts short. Remove one."


def _limit_problems(settings: Settings) -> Iterator[str]:
    """Yield a message for each limit on the DARTS search that cannot apply, or cannot be met."""
    search = settings.search
    budgets = [name for name in ("max_parameters", "max_macs") if getattr(search, name)]
    if len(budgets) > 1:
        yield "Give one budget: search.max_parameters or search.max_macs."
    limits = list(budgets)
    if search.max_identities is not None:
        limits.append("max_identities")
    if limits and settings.model.name not in ("supernet", "derived") and not settings.genotype:
        yield f"search.{limits[0]} limits a genotype, and model={settings.model.name} has none."
    if search.max_identities is not None and set(search.candidates) <= {ZERO, IDENTITY}:
        yield f"search.max_identities needs a candidate besides {IDENTITY}. Add one."
    if search.warmup_rounds >= max(1, settings.rounds):
        yield (
            f"search.warmup_rounds={search.warmup_rounds} leaves none of the {settings.rounds} "
            "rounds for α. Lower it, or raise rounds."
        )


def _privacy_problems(settings: Settings) -> Iterator[str]:
    """Yield a message for each conflict with differential privacy or `privacy.local_alpha`."""
    privacy, learner = settings.privacy, settings.baseline.learner_class
    if privacy.private and settings.mode.name == "transfer":
        yield (
            "privacy=dp cannot cover mode=transfer: the tensors that a client sends reveal its "
            "genotype. Use mode=personalized, or privacy=none."
        )
    if privacy.private and learner.trains_alone():
        yield f"baseline={settings.baseline.name} sends nothing to protect. Use privacy=none."
    # A private round gives every client's whole update one weight.
    weighs_tensors = learner.images_behind is not Learner.images_behind
    if privacy.private and (weighs_tensors or not learner.allows_privacy):
        yield (
            f"privacy=dp does not cover all that baseline={settings.baseline.name} sends. "
            "Use another baseline, or privacy=none."
        )
    if privacy.private and settings.patience:
        yield "patience decides by clients' scores, which ε does not cover. Remove it."
    if privacy.local_alpha and not settings.trains_alpha:
        yield "privacy.local_alpha belongs to the search of baseline=fednas. Remove it."
    if privacy.local_alpha and not settings.mode.personalized:
        yield "privacy.local_alpha leaves the server no α to derive from. Add mode=personalized."


def _secure_aggregation_problems(settings: Settings) -> Iterator[str]:
    """Yield a message for each setting whose uploads cannot be hidden in a sum over sites."""
    if not settings.secure_aggregation:
        return
    baseline, search = settings.baseline, settings.search
    unmasked = "secure_aggregation=false, which a real site accepts with --allow-plain"
    for hook in ("compress", "decompress"):
        if getattr(baseline.learner_class, hook) is not getattr(Learner, hook):
            yield (
                f"baseline={baseline.name} has a `{hook}` hook, and only whole updates can be "
                f"masked. Remove the hook, or use {unmasked}."
            )
    if baseline.learner_class.sends_features and settings.clients_per_round == 1:
        yield (
            "secure_aggregation hides a site's mean features in a sum of two or more. Raise "
            f"clients_per_round, or use {unmasked}."
        )
    evolves = settings.picks_networks and search.pick == "best"
    if evolves and isinstance(search, Evolving) and search.trial_epochs_of(settings):
        yield (
            "search.trial_epochs passes one site's weights to the next, so they cannot be masked. "
            f"Use search.trial_epochs=0, or {unmasked}."
        )


def _sharing_problems(settings: Settings) -> Iterator[str]:
    """Yield the learner's own objections, and a message for each key that needs a shared model."""
    name, learner = settings.baseline.name, settings.baseline.learner_class
    for objection in learner.objections(settings.training()):
        yield f"baseline={name}: {objection}."
    if settings.keep_local and not settings.mode.personalized:
        yield "keep_local leaves the server no whole model to test. Add mode=personalized."
    keys_of_the_global_model = {
        "server": type(settings.server) is not ServerRule,
        "keep_local": bool(settings.keep_local),
        "proximal": bool(settings.proximal),
    }
    for key, is_set in keys_of_the_global_model.items():
        if is_set and not learner.has_global_model:
            yield f"baseline={name} has no global model, so {key} would do nothing. Remove it."
    serves_unseen = learner.serves_new_clients and settings.retrain.share_weights
    if settings.unseen_clients and not serves_unseen:
        alone = "retrain.share_weights=false" if learner.serves_new_clients else f"baseline={name}"
        yield f"With {alone}, a client that never trains has no model. Remove unseen_clients."
