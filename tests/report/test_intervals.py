"""How often an interval holds the true difference, which is 0 in every simulated study."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from scipy import stats

from fednas.report.intervals import ClientDifference, SeedDifference, half_width, seed_difference
from fednas.report.score_names import BALANCED, PLAIN
from fednas.report.trial import Trial

STUDIES = 100


class World(NamedTuple):
    """Deviations are on the scale of an image's difficulty, which is 1."""

    seeds: int = 3
    sites: int = 4
    parts: int = 1  # clients of one site
    images: tuple[int, ...] = (20, 20)  # of each class, at a client
    by_seed: float = 0.0
    by_site: float = 0.0
    by_image: float = 0.5  # what a method makes of an image, on every seed alike
    skill: float = 0.5
    mode: str = "personalized"
    partition: str = "split"
    measure: str = PLAIN


WORLDS = {
    "two seeds that vary": World(seeds=2, by_seed=0.5),
    "three seeds that vary": World(by_seed=0.5),
    "ten seeds that vary": World(seeds=10, by_seed=0.5, images=(200, 200), sites=1),
    "alike clients of four sites": World(parts=3, by_site=0.5, images=(100, 100)),
    "alike clients of two sites": World(seeds=5, sites=2, parts=5, by_site=0.5),
    "everything varies": World(parts=3, by_seed=0.2, by_site=0.2),
    "a small shared test set": World(seeds=10, sites=1, mode="global", by_image=2),
    "a few images, nearly all easy": World(seeds=5, sites=1, images=(5, 5), skill=2),
    "a rare class": World(seeds=5, sites=1, images=(200, 4), by_image=2, measure=BALANCED),
    "one model for real sites": World(seeds=5, by_site=0.5, mode="global", images=(100, 100)),
}


def scores_of(right, images):
    """From whether each image was named rightly, class after class."""
    hits = [np.count_nonzero(each) for each in (right[..., : images[0]], right[..., images[0] :])]
    counts = [each * right.size // sum(images) for each in images]
    confusion = [[at, at, each] for at, each in enumerate(hits)]
    confusion += [[at, 1 - at, counts[at] - each] for at, each in enumerate(hits)]
    return {
        "test": right.size,
        "test_accuracy": sum(hits) / right.size,
        "test_balanced_accuracy": (hits[0] / counts[0] + hits[1] / counts[1]) / 2,
        "confusion": confusion,
    }


def study(world, rng):
    """Two equally good methods on each seed, image by image."""
    shape = world.sites, world.parts, sum(world.images)
    difficulty, trials = rng.normal(size=shape), []
    for _ in range(2):
        lasting = world.by_image * rng.normal(size=shape)
        lasting += world.by_site * rng.normal(size=(world.sites, 1, 1))
        trials.append([])
        for _ in range(world.seeds):
            passing = world.by_seed * rng.normal() + 0.2 * rng.normal(size=shape)
            right = world.skill + lasting + passing > difficulty
            clients = [
                {"id": f"site-{site}-{part + 1}"} | scores_of(right[site, part], world.images)
                for site, part in np.ndindex(shape[:2])
            ]
            results = scores_of(right, world.images) | {"clients": clients, "status": "finished"}
            settings = {"mode.name": world.mode, "partition.name": world.partition}
            trials[-1].append(Trial(SimpleNamespace(results=results, metrics=[]), settings, {}))
    return [seed_difference(*pair, world.measure) for pair in zip(*trials, strict=True)]


def misses(world, half=lambda seeds: half_width(seeds, 0.05), studies=STUDIES):
    rng = np.random.default_rng(0)
    drawn = (study(world, rng) for _ in range(studies))
    return sum(abs(np.mean([s.difference for s in seeds])) > half(seeds) for seeds in drawn)


@pytest.mark.parametrize("world", WORLDS)
def test_the_interval_holds_the_truth_19_times_in_20(world):
    assert misses(WORLDS[world]) <= stats.binom.ppf(0.99, STUDIES, 0.05)


def test_taking_a_sites_clients_as_independent_would_not():
    world = WORLDS["alike clients of two sites"]._replace(partition="natural", seeds=3)
    assert misses(world, studies=50) > 10


def test_seeds_alone_would_not_on_a_shared_test_set():
    def over_seeds(seeds):
        return half_width([each._replace(test_variance=0) for each in seeds], 0.05)

    assert misses(WORLDS["a small shared test set"], over_seeds, studies=50) > 10


def test_over_seeds_alone_it_is_students_interval():
    differences = [0.11, 0.1, 0.14]
    low, high = stats.ttest_1samp(differences, 0).confidence_interval()
    seeds = [SeedDifference(each, [], 0) for each in differences]
    assert half_width(seeds, 0.05) == pytest.approx((high - low) / 2)


def test_over_sites_alone_it_is_students_interval_over_their_means():
    clients = [("a", 1, 0.1), ("a", 1, 0.3), ("b", 1, 0), ("b", 1, 0), ("c", 1, 0.4), ("c", 1, 0.6)]
    low, high = stats.ttest_1samp([0.2, 0, 0.5], 0).confidence_interval(0.9)
    assert half_width(
        [SeedDifference(0.7 / 3, [ClientDifference(*each) for each in clients], 0)] * 2, 0.1
    ) == pytest.approx((high - low) / 2)
