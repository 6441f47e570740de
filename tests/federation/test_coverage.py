"""Scores that lack a site: they neither select a round nor pass for all sites'."""

import csv
from dataclasses import replace

import pytest

from fednas.federation import coverage
from fednas.report.cautions import cautions
from fednas.report.comparison import compare
from fednas.report.tables import tables_of
from fednas.searches.setup import without_absent_budgets
from tests import support
from tests.federation.bench import SMALL_NETWORK, Bench, crossings

MEASURE = "val_accuracy"


def round_scores(**accuracies):
    """Of the sites `strong` and `weak`, as far as they have answered."""
    by_site = {site: {MEASURE: value, "weight": 1} for site, value in accuracies.items()}
    pooled = (
        {MEASURE: sum(accuracies.values()) / len(accuracies)} if accuracies else {MEASURE: None}
    )
    unscored = sorted({"strong", "weak"} - accuracies.keys())
    return coverage.with_gaps_marked(pooled | {coverage.VALIDATION: by_site}, unscored, pooled)


@pytest.mark.parametrize(
    ("earlier", "later", "later_wins"),
    [
        ({"strong": 0.9, "weak": 0.4}, {"strong": 0.8}, False),
        ({"strong": 0.8}, {"strong": 0.9, "weak": 0.4}, True),
        ({"strong": 0.8, "weak": 0.4}, {"strong": 0.9}, True),  # a site may be gone for good
        ({"strong": 0.8, "weak": 0.4}, {"weak": 0.5}, True),
        ({"strong": 0.8, "weak": 0.4}, {}, False),
        ({}, {"weak": 0.1}, True),
    ],
)
def test_rounds_are_compared_on_the_sites_that_both_have(earlier, later, later_wins):
    is_preferred = coverage.is_preferred(round_scores(**later), round_scores(**earlier), MEASURE)
    assert is_preferred == later_wins


@pytest.mark.parametrize(("large", "small", "later_wins"), [(0.6, 0.2, True), (0.4, 0.8, False)])
def test_shared_sites_count_by_their_weights(large, small, later_wins):
    earlier = round_scores(large=0.5, small=0.5)  # both rounds lack other sites
    later = round_scores(large=large, small=small)
    for scores in earlier, later:
        scores[coverage.VALIDATION]["large"]["weight"] = 9
    assert coverage.is_preferred(later, earlier, MEASURE) == later_wins


def test_patience_counts_only_rounds_with_the_same_sites():
    rows = [{MEASURE: 0.5}, {f"partial_{MEASURE}": 0.9, "unscored": ["weak"]}, {MEASURE: 0.6}]
    assert coverage.comparable_series(rows, MEASURE) == [0.5, 0.6]
    assert coverage.comparable_series(rows[:2], MEASURE) == [0.9]


def misses_scoring(task, answer):
    return None if (task.kind, task.site) == ("score", 1) else answer


@pytest.mark.parametrize("mode", ["global", "personalized"])
def test_a_late_sites_answer_completes_the_scores(tmp_path, mode):
    bench = Bench(tmp_path, *SMALL_NETWORK, f"mode={mode}", "rounds=1")
    (whole,), (partial,) = bench.states(), bench.states(misses_scoring)
    assert partial.selected.scores["val_accuracy"] is None
    bench.crossed.clear()
    completed = bench.stage.with_late_scores(partial, bench.line())
    assert completed.selected.scores == whole.selected.scores
    assert [crossing.task.site for crossing in bench.crossed] == [1]


def test_the_report_has_the_sites_row_and_no_pooled_score(run):
    with crossings(misses_scoring):
        stored = run(*SMALL_NETWORK, "mode=personalized")
    rows = list(csv.DictReader((stored.folder / "metrics.csv").read_text().splitlines()))
    assert "partial_test_accuracy" in rows[-1]
    assert "test_accuracy" not in rows[-1]

    (comparison,) = compare([stored])
    tables = {table.name: table.records for part in tables_of(comparison) for table in part}
    (result,) = tables["comparison"]
    assert (result["test_accuracy"], result["failure"]) == (None, "incomplete")
    assert [row["note"] for row in tables["networks"]] == [None, "missed the scoring", None]
    assert [row["test_accuracy"] is None for row in tables["site-scores"]] == [False, True, False]
    assert any("were not scored: '1'" in caution for caution in cautions(comparison))


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("[1MB,2MB,3MB,4MB]", {"0": "1MB", "1": "3MB", "2": "4MB"}),
        ("{0b:1MB,1:2MB}", {"1": "2MB"}),
        ("[1MB,5ms]", ("1MB", "5ms")),
    ],
)
def test_sites_keep_their_budgets_when_a_study_begins_without_one(backbones, written, expected):
    roster = replace(support.plan(*SMALL_NETWORK).roster, absentees=("0b",))
    settings = support.settings(*backbones, f"search.budgets={written}")
    assert without_absent_budgets(settings, roster).search.budgets == expected
