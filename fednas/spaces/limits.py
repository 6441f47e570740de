"""Deriving a DARTS genotype that keeps to a budget and to a cap on skip connections.

A genotype is a discrete architecture. It is derived from `strengths`, a search's score for each
cell kind × edge × candidate operation, where `candidates` are those operations' names. `Prices`
gives a genotype's cost, in parameters or in multiply-accumulates.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fednas.models.space import CELL_KINDS, EDGES, IDENTITY
from fednas.spaces.genotype import Genotype, derive
from fednas.spaces.prices import Prices

# The penalty per unit of cost. Strengths lie between 0 and 1 and costs are integers, so at the
# highest penalty cost alone decides.
PENALTY_RANGE = (1e-15, 2.0)
BISECTIONS = 30


@dataclass(frozen=True)
class Limits:
    """A budget and a cap on skip connections, either of which may be absent."""

    prices: Prices | None = None  # in the measure that the budget limits
    max_cost: int = 0  # the budget, in that measure
    identities: int | None = None  # the largest number of skip connections in each cell

    def affords(self, genotype: Genotype) -> bool:
        """Tell whether the genotype's cost is within the budget, if there is one."""
        return self.prices is None or self.prices(genotype) <= self.max_cost

    def derive(self, strengths: np.ndarray, candidates: Sequence[str]) -> Genotype:
        """Derive the strongest genotype that keeps to both limits.

        If need be, bisection finds the lowest penalty on cost that brings it within the budget.
        """
        strongest = self.capped(strengths, candidates)
        if self.prices is None or self.affords(strongest):
            return strongest
        prices = self.prices.prices_of(candidates)
        too_low, enough = PENALTY_RANGE
        for _ in range(BISECTIONS):
            penalty = (too_low * enough) ** 0.5
            if self.affords(self.capped(strengths - penalty * prices, candidates)):
                enough = penalty
            else:
                too_low = penalty
        return self.capped(strengths - enough * prices, candidates)

    def least_cost(self, prices: Prices, candidates: Sequence[str]) -> int:
        """Return the cost, by `prices`, of the cheapest genotype that keeps to the cap."""
        return prices(self.capped(-prices.prices_of(candidates), candidates))

    def capped(self, strengths: np.ndarray, candidates: Sequence[str]) -> Genotype:
        """Derive the strongest genotype, dropping the weakest skip connections above the cap."""
        genotype = derive(strengths, candidates)
        if self.identities is None or IDENTITY not in candidates:
            return genotype
        strengths = strengths.astype(float)
        for index, kind in enumerate(CELL_KINDS):
            identity_strengths = strengths[index, :, candidates.index(IDENTITY)]
            while genotype.identities(kind) > self.identities:
                rows = [
                    EDGES.index((source, node))
                    for name, source, node in genotype.edges(kind)
                    if name == IDENTITY
                ]
                identity_strengths[min(rows, key=identity_strengths.__getitem__)] = -np.inf
                genotype = derive(strengths, candidates)
        return genotype
