"""Runs whose result would be wrong. A new one is refused, and one that has begun is warned."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

from fednas.errors import FedNASError
from fednas.models.skeleton import FEWEST_WITH_NORMAL_CELL
from fednas.planning import origin
from fednas.planning.plan import Plan

log = logging.getLogger(__name__)


class Fault(NamedTuple):
    text: str
    certain: bool = True  # one that is not draws a warning alone


def require_sound(plan: Plan, begun: bool) -> None:
    for fault in faults(plan):
        if fault.certain and not begun:
            raise FedNASError(fault.text)
        log.warning("%s", fault.text)


def faults(plan: Plan) -> Iterator[Fault]:
    settings = plan.settings
    searched_cells = settings.model.cells if plan.searches and plan.retrains else None
    if search := origin.search_behind(settings.genotype):
        if leak := origin.leak(search, settings, plan.federation):
            # Only equal checksums prove the same images. Otherwise the settings suggest it.
            yield Fault(leak, search.results["data_sha256"] == plan.federation.images.fingerprint())
        searched_cells = search.config["model"]["cells"] if settings.in_darts else None
    if searched_cells and searched_cells < FEWEST_WITH_NORMAL_CELL <= plan.space.cells:
        yield Fault(
            f"A search with model.cells={searched_cells} has only reduction cells, so the normal "
            f"cell of a network of {plan.space.cells} cells would be a random one. Search with "
            f"model.cells={FEWEST_WITH_NORMAL_CELL} or more, or train a network of 2 cells or 1."
        )
    if settings.privacy.private:
        yield from map(Fault, _noisy_statistics(plan))


def _noisy_statistics(plan: Plan) -> Iterator[str]:
    """They describe clients' images, and noise would drive a variance below zero."""
    phase = plan.first_stage().phase
    sent = set(phase.layout(phase.members[0]).names) - set(phase.roles.frozen)
    if variances := sorted(name for name in sent if name.endswith("running_var")):
        fix = "Build the network's norms with fednas.models.spec.make_norm, which gives GroupNorm"
        if plan.settings.pretrained:
            fix = "Add freeze_backbone=true"
        yield (
            f"privacy=dp cannot add noise to BatchNorm's statistics, such as {variances[0]}. "
            f"{fix}, or keep them on the clients with mode=personalized keep_local=[norms]."
        )
