"""Turns a run's settings into its list of stages (phases), such as a search and a retraining.

The settings choose a kind of search. That search's `Recipe` has a step for each stage: a function
that makes the stage from the `StageResult` (genotypes and weights) of the stages before it.
"""

from functools import cached_property

from fednas.config.settings import Settings
from fednas.federation.federated import Federated
from fednas.federation.roster import Roster
from fednas.federation.stage import Stage, StageResult
from fednas.planning.given_genotypes import given_genotypes, random_genotype
from fednas.searches.backbones.plan import BackboneRecipe
from fednas.searches.blueprints import Blueprints
from fednas.searches.darts.plan import darts_recipe
from fednas.searches.evolution.plan import evolution_recipe
from fednas.searches.final_training import without_search
from fednas.searches.recipe import Recipe
from fednas.searches.setup import Setup


class Plan(Setup):
    """A run's settings applied to its clients, with the recipe for its stages."""

    def __init__(self, settings: Settings, roster: Roster) -> None:
        """Load any genotypes that the settings name, and choose the recipe.

        Args:
            settings: The run's checked settings.
            roster: The sites' ids and class counts.
        """
        blueprints = Blueprints(settings, roster)
        super().__init__(blueprints, given_genotypes(blueprints))
        self.recipe = self._choose_recipe()

    @cached_property
    def stages(self) -> list[Stage]:
        """A preview of the run's stages, for estimates and checks before they run.

        It has stand-ins for the genotypes that a search will find, and random weights.
        """
        return [step(self.recipe.foreseen()) for step in self.recipe.steps]

    def foresee(self, latest: StageResult) -> None:
        """Update the preview in `stages`, given a stage's result that narrows the later ones."""
        self.stages = [step(self.recipe.foreseen(latest)) for step in self.recipe.steps]

    @property
    def training_stages(self) -> list[Federated]:
        """The previewed stages whose rounds are federated training."""
        return [stage for stage in self.stages if isinstance(stage, Federated)]

    def _choose_recipe(self) -> Recipe:
        """Return the recipe of the search that the settings ask for, or one without a search."""
        if self.settings.among_backbones:
            return BackboneRecipe(self)
        if self.settings.picks_networks:
            return evolution_recipe(self)
        if self.settings.trains_alpha:
            return darts_recipe(self, random_genotype(self.blueprints))
        return without_search(self)
