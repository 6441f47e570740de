"""The stages of the paper's method."""

from functools import partial
from typing import Any

from fednas.federation.stage import Stage, StageResult
from fednas.searches.darts.stage import SupernetSearch
from fednas.searches.final_training import FinalTraining
from fednas.searches.recipe import Recipe, Step
from fednas.searches.setup import Setup


def darts_recipe(setup: Setup, stand_in: Any) -> Recipe:
    """Search a supernet, and then retrain what it found, unless the mode is personalized.

    Args:
        stand_in: A random genotype, by which the retraining's cost can be foreseen.
    """
    steps: list[Step] = [partial(_search, setup)]
    if setup.retrains:
        steps += FinalTraining(setup, stand_in).steps()
    return Recipe(setup, steps, setup.by_client([stand_in]))


def _search(setup: Setup, previous: StageResult) -> Stage:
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
        stretched=settings.schedules(searching=True, retraining=False),
    )
