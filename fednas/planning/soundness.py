"""Runs whose result would be wrong."""

from fednas.errors import FedNASError
from fednas.federation.federated import Federated
from fednas.learners.sharing import matched
from fednas.models import timm_models
from fednas.models.skeleton import FEWEST_WITH_NORMAL_CELL
from fednas.planning.origin import unsearched_cells
from fednas.planning.plan import Plan
from fednas.planning.simulation import Sites
from fednas.site.origin import Origin


def require_sound(plan: Plan, sites: Sites, given: dict[str, list[Origin]]) -> None:
    """`given` holds the origins of the given genotype and weights."""
    settings, stage = plan.settings, plan.training_stages[0]
    for key, origins in given.items():
        for leak in sites.leaking(origins):
            raise FedNASError(
                f"{key}={getattr(settings, key)!s:.200} comes from a run that split these images "
                "differently, and so may have seen some of this run's test images or unseen "
                f"clients. That run had {leak.split:.200}. Use its data and its settings for the "
                "split, or make a new one with these."
            )
    searches_too_few = stage.chooses and settings.model.cells < FEWEST_WITH_NORMAL_CELL
    unsearched = searches_too_few or unsearched_cells(settings.genotype)
    if unsearched and (cells := plan.blueprints.space.cells) >= FEWEST_WITH_NORMAL_CELL:
        raise FedNASError(
            "A search of one or two cells has only reduction cells, so the normal cell of a "
            f"network of {cells} cells would be a random one. Search with model.cells="
            f"{FEWEST_WITH_NORMAL_CELL} or more, or train a network of 2 cells or 1."
        )
    if architecture := settings.timm_architecture:
        timm_models.require_size(plan.blueprints.spec, architecture)
    if (path := settings.weights_path()) and not settings.among_backbones:
        stage.blueprints[0].backbone(path, strict=True)
    for entry in settings.keep_local:
        if not matched(network := stage.learner.network, entry):
            names = list(network.state_dict())
            raise FedNASError(
                f"keep_local: {entry!r} matches no tensor of this network. Use norms, head, alpha, "
                f"or a pattern for names such as {names[0]} and {names[-1]}."
            )
    if settings.privacy.private:
        _refuse_noisy_statistics(stage, bool(settings.pretrained))
        if any(map(stage.learner.is_increment, stage.learner.travelling.names)):
            raise FedNASError(
                f"privacy=dp does not cover the increments of baseline={settings.baseline.name}. "
                "Use another baseline, or privacy=none."
            )
        if (decoding := plan.roster.decoding) and decoding.scale:
            raise FedNASError(
                "privacy=dp does not cover the scale that these images get, which is measured on "
                "them. Say which values are black and white, such as dataset.window=[0,4095]."
            )


def _refuse_noisy_statistics(stage: Federated, pretrained: bool) -> None:
    """They describe clients' images, and noise would drive a variance below zero."""
    fix = "Build the network's norms with fednas.models.spec.make_norm, which gives GroupNorm"
    for name in stage.part(0).on_client.names:
        if name.endswith("running_var"):
            raise FedNASError(
                f"privacy=dp cannot add noise to BatchNorm's statistics, such as {name}. "
                f"{'Add freeze_backbone=true' if pretrained else fix}, or keep them on the clients "
                "with mode=personalized keep_local=[norms]."
            )
