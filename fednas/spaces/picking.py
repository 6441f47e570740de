"""Networks within a budget, in any space: drawn, mutated, or picked by a control's rule."""

import math
from collections.abc import Iterable
from typing import Literal

import numpy as np

from fednas.errors import FedNASError
from fednas.spaces.space import Point, Space

Control = Literal["random", "largest", "uniform", "shallow"]
NEARLY_FULL = 0.9
STEPS_PER_DECISION = 30
CLIMBS = 12
CHANGES = 1.5  # the mean number in a mutation


def any_network(space: Space, rng: np.random.Generator) -> Point:
    point = {name: each[int(rng.integers(len(each)))] for name, each in space.decisions.items()}
    return fitted(space, point, 0, math.inf, rng)


def drawn(space: Space, least: float, most: int, rng: np.random.Generator) -> Point:
    return fitted(space, any_network(space, rng), least, most, rng)


def mutated(space: Space, point: Point, least: float, most: int, rng: np.random.Generator) -> Point:
    for _ in range(1 + rng.poisson(CHANGES - 1)):
        point = _changed(space, point, rng)
    return fitted(space, point, least, most, rng)


def fitted(
    space: Space, point: Point, least: float, most: float, rng: np.random.Generator
) -> Point:
    """A random walk from the point towards that range of cost. It never ends above `most`."""

    def miss(point: Point) -> tuple[bool, float, float]:
        cost = space.cost(point)
        return not space.allows(point), max(0, cost - most), max(0, least - cost)

    present = miss(point)
    for _ in range(STEPS_PER_DECISION * len(space.decisions)):
        if not any(present):
            break
        if (its := miss(other := _changed(space, point, rng))) <= present:
            point, present = other, its
    return space.smallest() if any(present[:2]) else point


def _changed(space: Space, point: Point, rng: np.random.Generator) -> Point:
    decisions = [(name, each) for name, each in space.decisions.items() if len(each) > 1]
    if not decisions:
        return point
    name, choices = decisions[rng.integers(len(decisions))]
    now = point[name]
    others = [choice for choice in choices if choice != now]
    if not isinstance(now, str):  # a number moves by one step
        below = [choice for choice in others if float(choice) < now]
        others = below[-1:] + [choice for choice in others if float(choice) > now][:1]
    return point | {name: others[rng.integers(len(others))]}


def control(space: Space, rule: Control, most: int, rng: np.random.Generator) -> Point:
    if rule == "random":
        draws = [drawn(space, NEARLY_FULL * most, most, rng) for _ in range(CLIMBS)]
        return max(draws, key=lambda point: min(space.cost(point), NEARLY_FULL * most))
    if most >= space.whole_cost:
        return space.largest()
    points: Iterable[Point]
    if rule == "largest":  # a knapsack problem, so the best of several climbs stands in
        points = (drawn(space, most, most, rng) for _ in range(CLIMBS))
    else:
        points = space.uniform() if rule == "uniform" else space.shallow()
    if (point := space.costliest(points, most)) is None:
        raise FedNASError(
            f"search.pick={rule} has no network within {most / space.whole_cost:.3g} of the "
            "largest one's cost. Raise search.budgets, or use another search.pick."
        )
    return point
