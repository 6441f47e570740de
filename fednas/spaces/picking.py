"""Picking networks within a budget, in any search space: at random, by mutation, or by a rule.

A space is a list of decisions, and a `Point` is a network, as a dict with a choice for each one.
Costs are multiply-accumulates (MACs) for one image.
"""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from fednas.errors import FedNASError
from fednas.spaces.space import Point, Space

Control = Literal["random", "largest", "uniform", "shallow"]
NEARLY_FULL = 0.9  # the share of its budget that a random pick should use
STEPS_PER_DECISION = 30  # the longest random walk
CLIMBS = 12  # the number of random walks among which a control chooses
CHANGES = 1.5  # the mean number of decisions that a mutation changes


class _Miss(NamedTuple):
    """How far a network is from being acceptable. Earlier fields count first in a comparison."""

    is_disallowed: bool
    macs_over: float
    macs_under: float


def any_network(space: Space, rng: np.random.Generator) -> Point:
    """Draw a random network that the space allows, whatever it costs."""
    point = {
        name: choices[int(rng.integers(len(choices)))] for name, choices in space.decisions.items()
    }
    return _walk_into_range(space, point, 0, math.inf, rng)


def draw_network(space: Space, min_macs: float, max_macs: int, rng: np.random.Generator) -> Point:
    """Draw a random network that costs at most `max_macs`, and if possible `min_macs` or more."""
    return _walk_into_range(space, any_network(space, rng), min_macs, max_macs, rng)


def mutate(
    space: Space, point: Point, min_macs: float, max_macs: int, rng: np.random.Generator
) -> Point:
    """Change a few of the point's choices at random, and bring its cost back into the range."""
    for _ in range(1 + rng.poisson(CHANGES - 1)):
        point = _change_one_choice(space, point, rng)
    return _walk_into_range(space, point, min_macs, max_macs, rng)


def _walk_into_range(
    space: Space, point: Point, min_macs: float, max_macs: float, rng: np.random.Generator
) -> Point:
    """Change the point at random, never for the worse, until it is allowed and its cost in range.

    It may end below `min_macs`. If it ends above `max_macs`, or disallowed, the space's smallest
    network is returned instead.
    """

    def measure_miss(point: Point) -> _Miss:
        """Tell how far the point is from being allowed and in the range."""
        cost = space.cost(point)
        return _Miss(not space.allows(point), max(0, cost - max_macs), max(0, min_macs - cost))

    miss = measure_miss(point)
    for _ in range(STEPS_PER_DECISION * len(space.decisions)):
        if not any(miss):
            break
        neighbour = _change_one_choice(space, point, rng)
        neighbour_miss = measure_miss(neighbour)
        if neighbour_miss <= miss:
            point, miss = neighbour, neighbour_miss
    return space.smallest() if miss.is_disallowed or miss.macs_over else point


def _change_one_choice(space: Space, point: Point, rng: np.random.Generator) -> Point:
    """Return a copy of the point with another choice for one random decision."""
    decisions = [(name, choices) for name, choices in space.decisions.items() if len(choices) > 1]
    if not decisions:
        return point
    name, choices = decisions[rng.integers(len(decisions))]
    current = point[name]
    others = [choice for choice in choices if choice != current]
    if not isinstance(current, str):  # a number moves by one step
        below = [choice for choice in others if float(choice) < current]
        above = [choice for choice in others if float(choice) > current]
        others = below[-1:] + above[:1]
    return point | {name: others[rng.integers(len(others))]}


def pick_by_rule(space: Space, rule: Control, max_macs: int, rng: np.random.Generator) -> Point:
    """Pick a network within `max_macs` by a fixed rule, as a control for a real search.

    Args:
        rule: "random" takes any network that nearly fills the budget. The others take the most
            expensive that fits: "largest" of all, "uniform" of those that are narrowed alike
            everywhere, and "shallow" of those that are cut short.
    """
    if rule == "random":
        draws = [draw_network(space, NEARLY_FULL * max_macs, max_macs, rng) for _ in range(CLIMBS)]
        return max(draws, key=lambda point: min(space.cost(point), NEARLY_FULL * max_macs))
    if max_macs >= space.whole_cost:
        return space.largest()
    points: Iterable[Point]
    if rule == "largest":  # a knapsack problem, so the best of several climbs approximates it
        points = (draw_network(space, max_macs, max_macs, rng) for _ in range(CLIMBS))
    else:
        points = space.uniform() if rule == "uniform" else space.shallow()
    point = space.costliest(points, max_macs)
    if point is None:
        raise FedNASError(
            f"search.pick={rule} has no network within {max_macs / space.whole_cost:.3g} of the "
            "largest one's cost. Raise search.budgets, or use another search.pick."
        )
    return point
