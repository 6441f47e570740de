"""A recipe is what a search gives to a run: its stages, in order.

A stage is one phase of a run, and a `StageResult` holds what the stages so far have decided, such
as each client's genotype (architecture). A dry run forecasts a run's time without training.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from fednas.federation.channel import Channel
from fednas.federation.stage import Stage, StageResult
from fednas.searches.blueprints import pretrained_weights
from fednas.searches.setup import Setup
from fednas.spaces.budget import Cost

Step = Callable[[StageResult], Stage]  # a stage is made once the one before it has ended


class Recipe:
    """A run's stages, and what the first of them starts from."""

    def __init__(
        self,
        setup: Setup,
        steps: Sequence[Step],
        stand_ins: Sequence[Any],
        budgets: Sequence[Cost] = (),
    ) -> None:
        """Store the steps that will make the stages.

        Args:
            setup: The run's settings, applied to its clients.
            steps: For each stage, a function that makes it from the previous stage's result.
            stand_ins: A placeholder genotype for each client, used until a search has found one.
            budgets: The cost limit of each client's network, if the search has budgets.
        """
        self.setup = setup
        self.steps = steps
        self.budgets = budgets
        self._stand_ins = stand_ins

    def foreseen(self, latest: StageResult | None = None) -> StageResult:
        """Return a placeholder input for the stages, from which their time is forecast.

        It needs no pretrained weights.

        Args:
            latest: The real result of an earlier stage, if one has run that narrows the forecast.
        """
        return StageResult(self._stand_ins)

    @cached_property
    def start(self) -> StageResult:
        """The real input of the first stage. Reading this may download pretrained weights."""
        weights, own_file = pretrained_weights(self.setup.settings, self.setup.revisions)
        return StageResult(self._stand_ins, weights, own_file)

    def rehearse(self, channel: Channel) -> StageResult | None:
        """Run the checks of a dry run that need no weights and write nothing.

        Args:
            channel: Sends tasks to the sites.

        Returns:
            A result that narrows the forecast, or None if this recipe has no such checks.
        """
        return None

    def fetch_weights(self) -> list[Path]:
        """Download the pretrained weights that the search chooses among, and return their files."""
        return []
