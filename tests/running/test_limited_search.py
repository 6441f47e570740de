"""Searches under a budget, with cheaper relaxations, and with guards against collapse."""

import re

import pytest

from fednas.errors import FedNASError
from fednas.models.space import CELL_KINDS
from fednas.spaces import genotype_text
from tests.runs import SMALL_SEARCH

SHORT = ("rounds=1", "retrain.rounds=1", "dataset.limit=60")
CONVOLUTIONS = "search.candidates=[skip_connect,sep_conv_3x3,dil_conv_5x5]"


def training(run):
    """Its metrics, less the sizes of tasks, which spell the settings out."""
    return [{k: v for k, v in row.items() if "bytes_down" not in k} for row in run.metrics]


@pytest.mark.parametrize(("measure", "search"), [("parameters", "partial"), ("macs", "sampled")])
def test_a_refusal_names_the_smallest_budget_and_that_one_is_met(run, tmp_path, measure, search):
    settings = (*SHORT, f"search={search}", CONVOLUTIONS, "search.max_identities=2")
    with pytest.raises(FedNASError, match="cannot be met") as refusal:
        run(*settings, f"search.max_{measure}=100")
    least = int(re.search(r"=(\d+) or more", str(refusal.value))[1])
    with pytest.raises(FedNASError, match="cannot be met"):
        run(*settings, f"search.max_{measure}={least - 1}")
    assert not (tmp_path / "run").exists()

    results = run(*settings, f"search.max_{measure}={least}").results
    assert results[measure] == least
    genotype = genotype_text.from_json(results)
    assert max(map(genotype.identities, CELL_KINDS)) == 2
    assert {edge.operation for edge in genotype.reduce} == {"skip_connect", "dil_conv_5x5"}


def test_a_budget_steers_alpha_and_a_loose_one_changes_nothing(run):
    settings = ("retrain.rounds=1", "search.candidates=[max_pool_3x3,sep_conv_5x5]")
    free = run(*settings, out="free")
    loose = run(*settings, "search.max_parameters=1e6", out="loose")
    tight = run(*settings, "search.max_parameters=900", out="tight")
    assert training(loose) == training(free)
    assert tight.results["parameters"] <= 900 < free.results["parameters"]
    assert tight.metrics[1]["reduce/sep_conv_5x5"] < free.metrics[1]["reduce/sep_conv_5x5"] - 0.005


def test_a_random_genotype_keeps_the_budget_too(run):
    free = run("baseline=random", *SHORT, out="free").results
    limited = run("baseline=random", *SHORT, "search.max_parameters=900").results
    assert limited["parameters"] <= 900 < free["parameters"]


def test_alpha_waits_for_the_warm_up(run):
    warmed = training(run("rounds=2", "retrain.rounds=1", "search.warmup_rounds=1", *SMALL_SEARCH))
    frozen = training(run(*SHORT, *SMALL_SEARCH, "alpha_lr=0", out="frozen"))
    assert warmed[0] == frozen[0]
    assert warmed[1]["alpha_spread"] > 3 * warmed[0]["alpha_spread"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["search.max_parameters=5000", "search.max_macs=5000"], "one budget"),
        (["baseline=fedavg", "search.max_macs=5000"], "model=cnn has none"),
        (["search.max_identities=2", "search.candidates=[none,skip_connect]"], "besides"),
        (["search.warmup_rounds=2"], "none of the 2 rounds"),
        (["mode=retrain", "genotype=FedNAS_V1", "search.max_parameters=900"], "given genotype"),
        (["mode=retrain", "genotype=DARTS_V2", "search.max_identities=1"], "3 identities"),
    ],
)
def test_limits_that_make_no_sense_are_refused(run, overrides, message):
    with pytest.raises(FedNASError, match=message):
        run(*overrides)
