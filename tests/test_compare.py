"""The script behind the recorded comparisons gives every method the same effort."""

import math
from pathlib import Path

import pytest

from experiments import compare as script
from fednas.report.comparison import compare
from fednas.report.discovery import find_runs
from tests.report.made_up import make_run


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


def test_the_seeds_repeat_the_setting_that_is_best_by_the_measure_that_selects(
    tmp_path, monkeypatch
):
    def run(*settings, out, report):
        """A higher rate gains plain accuracy and test score, and loses balanced validation."""
        given = {"baseline": "fednas"} | dict(each.split("=") for each in settings)
        lr, seed = float(given["lr"]), int(given["seed"])
        same = {"lr": lr, "adapt_lr": float(given["adapt_lr"]), "select": given["select"]}
        return make_run(
            Path(out), given["baseline"], seed=seed, val=lr, balanced=(1 - lr, lr), **same
        )

    monkeypatch.setattr("fednas.run", run)
    names, starts = ["fednas", "fedavg"], {"lr": 0.3}
    script.compare(tmp_path, ["select=balanced_accuracy"], names, tries=3, starts=starts)
    (comparison,) = compare(find_runs([tmp_path]).runs)
    rows = [(len(row.grid), row.chosen, len(row.scored)) for row in comparison.methods]
    assert rows == [(3, (0.1,), 3)] * 2
