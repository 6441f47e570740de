"""Refuses runs whose result would be wrong, by checks that need the data or the built network.

A `Plan` holds the run's settings and a preview of its stages, and a `Federated` stage is one that
trains. An `Origin` holds checksums of the data and the split that a given genotype (architecture)
or given weights were made from.
"""

from fednas.errors import FedNASError
from fednas.federation.federated import Federated
from fednas.learners.sharing import match_tensors
from fednas.models import timm_models
from fednas.models.skeleton import FEWEST_WITH_NORMAL_CELL
from fednas.planning.origin import unsearched_cells
from fednas.planning.plan import Plan
from fednas.planning.simulation import Sites
from fednas.site.origin import Origin


def require_sound(plan: Plan, sites: Sites, origins: dict[str, list[Origin]]) -> None:
    """Raise an error that names the cause and the fix, if the planned run would be unsound.

    Args:
        plan: The run's settings and stages.
        sites: Its sites, simulated or real, which can tell whether their test images have leaked.
        origins: The origins of the given genotype and weights, by the key of their setting.
    """
    settings, stage = plan.settings, plan.training_stages[0]
    _refuse_leaked_tests(plan, sites, origins)
    _refuse_random_normal_cell(plan, stage)
    if settings.timm_architecture:
        timm_models.require_size(plan.blueprints.spec, settings.timm_architecture)
    weights_file = settings.weights_path()
    if weights_file and not settings.among_backbones:
        stage.blueprints[0].backbone(weights_file, strict=True)  # raises unless they fit
    for entry in settings.keep_local:
        _require_match(stage, entry)
    if settings.privacy.private:
        _refuse_noisy_statistics(stage, bool(settings.pretrained))
        _refuse_privacy_gaps(plan, stage)


def _refuse_leaked_tests(plan: Plan, sites: Sites, origins: dict[str, list[Origin]]) -> None:
    """Raise an error if a given genotype or given weights may have seen the sites' test images.

    Args:
        origins: Their origins, by the key of their setting: "genotype" or "pretrained".
    """
    for key, origins_of_key in origins.items():
        leaks = sites.leaking(origins_of_key)
        if leaks:
            raise FedNASError(
                f"{key}={getattr(plan.settings, key)!s:.200} comes from a run that split these "
                "images differently, and so may have seen some of this run's test images or unseen "
                f"clients. That run had {leaks[0].split:.200}. Use its data and its settings for "
                "the split, or make a new one with these."
            )


def _refuse_random_normal_cell(plan: Plan, stage: Federated) -> None:
    """Raise an error if the final network needs a normal cell that no search has trained.

    Args:
        stage: The run's first stage that trains, which may be its search.
    """
    settings = plan.settings
    searches_too_few = stage.is_search and settings.model.cells < FEWEST_WITH_NORMAL_CELL
    if not (searches_too_few or unsearched_cells(settings.genotype)):
        return
    cells = plan.blueprints.space.cells
    if cells >= FEWEST_WITH_NORMAL_CELL:
        raise FedNASError(
            "A search of one or two cells has only reduction cells, so the normal cell of a "
            f"network of {cells} cells would be a random one. Search with model.cells="
            f"{FEWEST_WITH_NORMAL_CELL} or more, or train a network of 2 cells or 1."
        )


def _require_match(stage: Federated, keep_local_entry: str) -> None:
    """Raise an error if an entry of `keep_local` matches no tensor of the stage's network."""
    network = stage.learner.network
    if not match_tensors(network, keep_local_entry):
        names = list(network.state_dict())
        raise FedNASError(
            f"keep_local: {keep_local_entry!r} matches no tensor of this network. Use norms, head, "
            f"alpha, or a pattern for names such as {names[0]} and {names[-1]}."
        )


def _refuse_noisy_statistics(stage: Federated, pretrained: bool) -> None:
    """Raise an error if a private stage's clients would send BatchNorm's running statistics.

    Those describe clients' images, so they would need noise, which can make a variance negative.

    Args:
        pretrained: Whether the network is pretrained, which changes the advice.
    """
    if pretrained:
        fix = "Add freeze_backbone=true"
    else:
        fix = "Build the network's norms with fednas.models.spec.make_norm, which gives GroupNorm"
    for name in stage.part(0).on_client.names:
        if name.endswith("running_var"):
            raise FedNASError(
                f"privacy=dp cannot add noise to BatchNorm's statistics, such as {name}. "
                f"{fix}, or keep them on the clients with mode=personalized keep_local=[norms]."
            )


def _refuse_privacy_gaps(plan: Plan, stage: Federated) -> None:
    """Raise an error if a private run would reveal something that its noise does not cover.

    That is a learner's increments (such as SCAFFOLD's control variates) in the training `stage`, or
    a scale of pixel values that was measured on the clients' images.
    """
    if any(map(stage.learner.is_increment, stage.learner.sent_layout.names)):
        raise FedNASError(
            f"privacy=dp does not cover the increments of baseline={plan.settings.baseline.name}. "
            "Use another baseline, or privacy=none."
        )
    decoding = plan.roster.decoding
    if decoding and decoding.scale:
        raise FedNASError(
            "privacy=dp does not cover the scale that these images get, which is measured on "
            "them. Say which values are black and white, such as dataset.window=[0,4095]."
        )
