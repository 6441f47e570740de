"""Runs whose result would be wrong."""

from fednas.errors import FedNASError
from fednas.federation.federated import Federated
from fednas.learners.sharing import matched
from fednas.models import timm_models
from fednas.models.skeleton import FEWEST_WITH_NORMAL_CELL
from fednas.planning import origin
from fednas.planning.plan import Plan
from fednas.planning.simulation import Simulation, own_weights
from fednas.site.origin import Origin


def require_sound(plan: Plan, sites: Simulation, given: dict[str, list[Origin]]) -> None:
    """`given` holds the origins of the given genotype and weights."""
    settings = plan.settings
    for key, origins in given.items():
        for leak in sites.leaking(origins) if origins else ():
            raise FedNASError(
                f"{key}={getattr(settings, key)!s:.200} comes from a run that split these images "
                f"differently, and so saw some of this run's test images or unseen clients. That "
                f"run had {leak.split:.200}. Use its data and its settings for the split, or make "
                "a new one with these."
            )
    _require_searched_cells(plan)
    stage = next(each for each in plan.stages if isinstance(each, Federated))
    if architecture := settings.timm_architecture:
        timm_models.require_size(plan.blueprints.spec, architecture)
    if path := own_weights(settings):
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


def _require_searched_cells(plan: Plan) -> None:
    settings, cells = plan.settings, plan.blueprints.space.cells
    searched = settings.model.cells if settings.trains_alpha and len(plan.makers) > 1 else cells
    if origin.genotype_fields(settings.genotype).get("unsearched_cells"):
        searched = FEWEST_WITH_NORMAL_CELL - 1
    if settings.in_darts and (search := origin.search_behind(settings.genotype)):
        searched = search.config["model"]["cells"]
    if searched < FEWEST_WITH_NORMAL_CELL <= cells:
        raise FedNASError(
            f"A search with model.cells={searched} has only reduction cells, so the normal "
            f"cell of a network of {cells} cells would be a random one. Search with "
            f"model.cells={FEWEST_WITH_NORMAL_CELL} or more, or train a network of 2 cells or 1."
        )


def _refuse_noisy_statistics(stage: Federated, pretrained: bool) -> None:
    """They describe clients' images, and noise would drive a variance below zero."""
    if variances := [
        name for name in stage.learner.travelling.names if name.endswith("running_var")
    ]:
        fix = "Build the network's norms with fednas.models.spec.make_norm, which gives GroupNorm"
        raise FedNASError(
            f"privacy=dp cannot add noise to BatchNorm's statistics, such as {variances[0]}. "
            f"{'Add freeze_backbone=true' if pretrained else fix}, or keep them on the clients "
            "with mode=personalized keep_local=[norms]."
        )
