"""What every search gives to a run: its stages, in order."""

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
    """A run's stages, and what the first of them starts from.

    Args:
        stand_ins: A genotype for each client, which serves until a search has found one.
        budgets: By client, where networks are picked for them.
    """

    def __init__(
        self,
        setup: Setup,
        steps: Sequence[Step],
        stand_ins: Sequence[Any],
        budgets: Sequence[Cost] = (),
    ) -> None:
        self.setup, self.steps, self.budgets = setup, steps, budgets
        self._stand_ins = stand_ins

    def foreseen(self, latest: StageResult | None = None) -> StageResult:
        """Give what the stages can be expected to meet. It needs no pretrained weights.

        Args:
            latest: The result of a stage that has narrowed the possibilities.
        """
        return StageResult(self._stand_ins)

    @cached_property
    def start(self) -> StageResult:
        """What the first stage really starts from. This may fetch pretrained weights."""
        weights, own_file = pretrained_weights(self.setup.settings, self.setup.revisions)
        return StageResult(self._stand_ins, weights, own_file)

    def rehearse(self, channel: Channel) -> StageResult | None:
        """In a dry run: narrow the possibilities, as far as that needs no weights and no writes."""
        return None

    def fetch_weights(self) -> list[Path]:
        """Fetch the pretrained weights that the run would choose among only once it has begun."""
        return []
