"""The script behind the recorded comparisons gives every method the same effort."""

import math

import pytest

from experiments import compare as script
from fednas.report.comparison import compare
from fednas.report.discovery import find_runs
from tests import support


def climbed(start, peak, tries):
    seen = []

    def score(point):
        seen.append(point)
        return -sum(abs(math.log(point[key] / peak[key])) for key in peak)

    script.climb(start, score, tries)
    return seen


def test_a_climb_leaves_the_range_that_it_began_in():
    peak = {"lr": 0.27, "pull": 3.0}
    assert peak in climbed({"lr": 0.01, "pull": 1.0}, peak, tries=7)


@pytest.mark.parametrize("start", [start for _, start in script.METHODS.values()], ids=str)
@pytest.mark.parametrize("away", [1, 0.3, 1.6, 20])
def test_every_method_tries_as_many_different_settings(start, away):
    peak = {key: away * value for key, value in start.items()}
    seen = climbed(start, peak, script.TRIES)
    assert len({str(point) for point in seen}) == len(seen) == script.TRIES


def test_the_seeds_repeat_the_setting_that_the_report_chooses(tmp_path):
    settings = support.tiny("mode=personalized", "rounds=1", "dataset.limit=60")
    without = {*script.METHODS, *script.VARIANTS} - {"fednas", "fedavg"}
    script.compare(tmp_path, settings, without, tries=2)
    (comparison,) = compare(find_runs([tmp_path]).runs)
    equal_steps = [row for row in comparison.methods if row.first.rounds == (1,)]
    assert [(len(row.grid), len(row.scored)) for row in equal_steps] == [(2, 3), (2, 3)]
