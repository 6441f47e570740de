"""From settings to a list of stages: this chooses the search, and the search gives the list."""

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
    def __init__(self, settings: Settings, roster: Roster) -> None:
        blueprints = Blueprints(settings, roster)
        super().__init__(blueprints, given_genotypes(blueprints))
        self.recipe = self._recipe()

    @cached_property
    def stages(self) -> list[Stage]:
        """As they can be foreseen: with stand-ins for a search's result, and random weights."""
        return [step(self.recipe.foreseen()) for step in self.recipe.steps]

    def foresee(self, latest: StageResult) -> None:
        """Foresee the stages again, once one has narrowed what the later ones may meet."""
        self.stages = [step(self.recipe.foreseen(latest)) for step in self.recipe.steps]

    @property
    def training_stages(self) -> list[Federated]:
        return [stage for stage in self.stages if isinstance(stage, Federated)]

    def _recipe(self) -> Recipe:
        if self.settings.among_backbones:
            return BackboneRecipe(self)
        if self.settings.picks_networks:
            return evolution_recipe(self)
        if self.settings.trains_alpha:
            return darts_recipe(self, random_genotype(self.blueprints))
        return without_search(self)
