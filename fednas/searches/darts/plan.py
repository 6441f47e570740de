"""The stages of the paper's method: a DARTS search of a supernet, and then retraining.

A genotype describes the cells of one network that is derived from the supernet.
"""

from functools import partial
from typing import Any

from fednas.federation.stage import Stage, StageResult
from fednas.searches.darts.stage import SupernetSearch
from fednas.searches.final_training import FinalTraining
from fednas.searches.recipe import Recipe, Step
from fednas.searches.setup import Setup


def darts_recipe(setup: Setup, stand_in: Any) -> Recipe:
    """Return the recipe that searches a supernet, and retrains the result unless personalized.

    Args:
        setup: The run's settings, applied to its clients.
        stand_in: A random genotype, from which the retraining's cost is forecast.
    """
    steps: list[Step] = [partial(_search, setup)]
    if setup.retrains:
        steps += FinalTraining(setup, stand_in).steps()
    return Recipe(setup, steps, setup.by_client([stand_in]))


def _search(setup: Setup, previous: StageResult) -> Stage:
    """Make the stage that trains the supernet, starting from the run's initial `previous`."""
    settings, training = setup.settings, setup.settings.training()
    blueprints = setup.by_client([setup.blueprints.supernet(training)])
    tested = settings.mode.personalized
    fields = setup.federated_fields("search", previous, blueprints, training, tested)
    if setup.retrains:
        fields["stores"] = False
    return SupernetSearch(
        **fields,
        summary=f"{settings.model.name} (C={settings.model.channels} L={settings.model.cells})",
        rounds_key="rounds",
        round_schedules=settings.schedules(searching=True, retraining=False),
    )
