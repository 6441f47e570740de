"""Deriving a genotype that keeps to a budget and to a cap on identities."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fednas.models.space import CELL_KINDS, EDGES, IDENTITY
from fednas.spaces.genotype import Genotype, derive
from fednas.spaces.prices import Prices

# Strengths lie between 0 and 1 and costs are whole, so at the highest toll cost alone decides.
TOLLS = (1e-15, 2.0)
BISECTIONS = 30


@dataclass(frozen=True)
class Limits:
    prices: Prices | None = None  # in the measure that the budget limits
    most: int = 0
    identities: int | None = None  # in each cell

    def affords(self, genotype: Genotype) -> bool:
        return self.prices is None or self.prices(genotype) <= self.most

    def derive(self, strengths: np.ndarray, candidates: Sequence[str]) -> Genotype:
        """The strongest genotype, after the lowest toll on cost that brings it within budget."""
        free = self.capped(strengths, candidates)
        if self.prices is None or self.affords(free):
            return free
        prices = self.prices.prices_of(candidates)
        too_low, enough = TOLLS
        for _ in range(BISECTIONS):
            toll = (too_low * enough) ** 0.5
            if self.affords(self.capped(strengths - toll * prices, candidates)):
                enough = toll
            else:
                too_low = toll
        return self.capped(strengths - enough * prices, candidates)

    def least_cost(self, cost: Prices, candidates: Sequence[str]) -> int:
        return cost(self.capped(-cost.prices_of(candidates), candidates))

    def capped(self, strengths: np.ndarray, candidates: Sequence[str]) -> Genotype:
        """The strongest genotype once each cell's weakest surplus identities are struck out."""
        genotype = derive(strengths, candidates)
        if self.identities is None or IDENTITY not in candidates:
            return genotype
        strengths = strengths.astype(float)
        for index, kind in enumerate(CELL_KINDS):
            of_identity = strengths[index, :, candidates.index(IDENTITY)]
            while genotype.identities(kind) > self.identities:
                edges = genotype.edges(kind)
                rows = [EDGES.index((s, node)) for name, s, node in edges if name == IDENTITY]
                of_identity[min(rows, key=of_identity.__getitem__)] = -np.inf
                genotype = derive(strengths, candidates)
        return genotype
